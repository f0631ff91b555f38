from kvmem_core.backends.base import Array, Span

__all__ = ["Array", "Span"]
