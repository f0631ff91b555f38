"""mlx-lm: loading a model, owning its attention, and sampling from it."""
