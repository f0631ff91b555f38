"""Attention over pages, once for each kind of device."""
