"""Where it is stored: page files, the catalog, and the agents that own them."""
