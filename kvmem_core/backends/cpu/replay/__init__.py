"""Recording a decode step once, and replaying it with no Python between its kernels."""
