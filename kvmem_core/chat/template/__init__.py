"""What is learnt at load from a tokenizer and its chat template."""
