"""The engine's calls, against `kvmem serve`."""
