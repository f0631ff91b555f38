"""Several servers behind one front. Whatever runs them, such as Ray Serve, carries the calls."""
