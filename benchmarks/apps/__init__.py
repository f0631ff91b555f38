"""Apps as the frameworks' tutorials write them, and how much of their prompts kvmem reuses."""
