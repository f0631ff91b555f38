"""What is in memory, on disk or in the shared tier. The engine uses it through `Tiers`."""
