"""One backend for each device: its kernels, its weight products, its memory and its pacing."""
