"""The constraint: which tokens may come next in a reply."""
