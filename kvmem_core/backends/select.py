"""Choosing the backend for this machine."""

import pkgutil
import sys

from kvmem_core.backends import device
from kvmem_core.backends.interface import Backend
from kvmem_core.errors import InvalidRequestError


def backend_name(requested: str | None) -> str:
    """Check the `kernels` option against this machine, or pick the best backend for it."""
    best = device.kind()
    if best == "cpu" and sys.platform != "linux":
        best = "portable"
    if requested not in (None, "portable", best):
        raise InvalidRequestError(
            f"the {requested} kernels cannot run here, where MLX uses its {device.kind()} device"
        )
    return requested or best


def select_backend(requested: str | None) -> Backend:
    """Set MLX up, and import only the backend that will run: Numba, for one, may be absent."""
    name = backend_name(requested)
    device.prepare()
    backend = pkgutil.resolve_name(f"kvmem_core.backends.{name}.backend:{name.title()}Backend")
    return backend(requested=requested is not None)
