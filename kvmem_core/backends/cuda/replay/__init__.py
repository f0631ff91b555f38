"""Recording a model's short pass once, and replaying it as a CUDA graph."""
