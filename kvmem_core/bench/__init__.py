"""Timing kvmem beside stock mlx-lm. `kvmem bench` and the benchmarks share this."""
