"""The backend that needs nothing but MLX's own operations."""

from kvmem_core.backends.backend import Backend
from kvmem_core.backends.base import GroupKernels
from kvmem_core.backends.portable.group import PortableKernels
from kvmem_core.cache.spec import GroupSpec


class PortableBackend(Backend):
    name = "portable"

    def kernels(self, spec: GroupSpec) -> GroupKernels:
        return PortableKernels(spec)
