"""The former name of `kvmem_core.backends`, until its importers have moved."""

from kvmem_core.backends import device

__all__ = ["device"]
