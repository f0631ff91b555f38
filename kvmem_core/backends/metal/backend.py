"""The backend for Apple GPUs."""

import functools

from kvmem_core.backends.metal import attention
from kvmem_core.backends.portable.backend import PortableBackend
from kvmem_core.backends.portable.pools import Method, Queries
from kvmem_core.backends.portable.tuning import Candidates
from kvmem_core.cache.spec import GroupSpec


class MetalBackend(PortableBackend):
    """The portable backend, with fused kernels for decodes wherever they win the trial."""

    name = "metal"

    def slow_attention(self, spec: GroupSpec) -> str | None:
        if attention.supports(spec):
            return None
        return "the Metal kernels need plain 16-bit heads, of a multiple of 16 up to 256"

    def candidates(self, spec: GroupSpec, form: Queries) -> Candidates:
        portable = super().candidates(spec, form)
        if not attention.supports(spec):
            return portable
        # More rows share each load among more heads, but may spill out of the registers.
        tiles = {attention.tile_rows(spec, form.heads, most) for most in (4, 8)}
        fused: dict[str, Method] = {
            f"metal, {rows} rows a load": functools.partial(attention.FusedAttention, rows=rows)
            for rows in sorted(tiles)
        }
        return portable._replace(fused=fused, source="".join(attention.sources()))
