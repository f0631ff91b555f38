"""The shared tier: agents in a bucket or a shared folder, below each machine's own disk."""
