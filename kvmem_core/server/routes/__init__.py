"""The routes that belong to no chat protocol."""
