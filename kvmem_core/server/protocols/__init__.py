"""Other vendors' APIs, each translated to and from the engine's messages, options and chunks."""
