"""Pictures: decoding them, cutting them up as a model expects, and its vision tower."""
