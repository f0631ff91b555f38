"""The cache folder, behind `Store`. docs/internals/storage.md gives its format."""
