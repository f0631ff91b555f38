"""kvmem's server as an ASGI app, to run in another ASGI server. See docs/server.md."""

from kvmem._adapter import needs_extra

with needs_extra("server"):
    from kvmem_core.server.access import Access
    from kvmem_core.server.app import create_app

__all__ = ["Access", "create_app"]
