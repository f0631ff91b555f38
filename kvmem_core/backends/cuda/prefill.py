"""Attention for long chunks: a layer is dequantized into tiles, for a flash attention kernel.

Hopper runs `src/prefill.cu`, which uses `wgmma`. Other GPUs from Ampere on run `src/flash.cu`.
MLX's fused attention plans every new shape for longer than this takes to run, and lengths
here are only numbers in a table.
"""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from kvmem_core.backends.cuda.driver import Device
from kvmem_core.backends.cuda.jit import Kernel, page_constants
from kvmem_core.backends.cuda.ordering import LaunchOrder
from kvmem_core.backends.shared.tables import SpanTable
from kvmem_core.cache.spec import PAGE, GroupSpec

_HOPPER_STAGES = 3


class _Tiling(NamedTuple):
    kernel: Kernel
    rows: int  # query rows of a block
    step: int = 1  # pages that a block reads at a time
    slices: int = 1  # blocks that share a row's value channels


def supports(spec: GroupSpec) -> bool:
    """Whether these kernels cover a group that the paged kernel covers."""
    return spec.key_dim % 64 == 0 and spec.value_dim % 64 == 0


def _hopper_tiling(spec: GroupSpec, device: Device, group: int) -> _Tiling:
    # Registers bound the step and the width: a thread holds its queries, scores, weights and sums.
    step = 2 if spec.key_dim <= 128 else 1
    width = 128 if spec.value_dim % 128 == 0 else 64
    stage_bytes = step * (spec.key_dim + width) * PAGE * 2
    constants = {**page_constants(spec), "GROUP": group, "STEP_PAGES": step, "SLICE": width}
    shared = 1024 + _HOPPER_STAGES * (stage_bytes + 8)
    kernel = Kernel(device, "prefill", constants, shared=shared)
    return _Tiling(kernel, 128, step, spec.value_dim // width)


def _ampere_tiling(spec: GroupSpec, device: Device, group: int) -> _Tiling:
    # With two tiles of rows, a warp loads each key half as often. Wide heads lack the registers.
    row_tiles = 2 if max(spec.key_dim, spec.value_dim) <= 128 else 1
    rows = 64 * row_tiles
    shared = 2 * (rows * spec.key_dim + PAGE * (spec.key_dim + spec.value_dim))  # 96 KiB at most
    constants = {**page_constants(spec), "GROUP": group, "ROW_TILES": row_tiles}
    return _Tiling(Kernel(device, "flash", constants, threads=128, resident=2, shared=shared), rows)


class PrefillAttention:
    """For `group` query heads to each key head."""

    def __init__(self, spec: GroupSpec, device: Device, group: int) -> None:
        self._spec = spec
        self._group = group
        self._processors = device.processors
        self._tiling = (_hopper_tiling if device.wgmma else _ampere_tiling)(spec, device, group)
        self.kernel = self._tiling.kernel
        self.unpack = Kernel(device, "tiles", page_constants(spec), resident=2)

    def pays_for(self, table: SpanTable) -> bool:
        """Contexts are not split here, so a chunk must keep enough of the device busy."""
        blocks = self._row_blocks(table) * self._spec.kv_heads
        return table.count > PAGE and 3 * blocks >= self._processors

    def workspace(self, tables: Sequence[SpanTable]) -> mx.array:
        """Room for one layer of the longest span, in sizes that MLX's buffer cache can reuse."""
        pages = -(-max(table.pages for table in tables) // 32) * 32
        spec = self._spec
        return mx.zeros((spec.kv_heads, pages, (spec.key_dim + spec.value_dim) * 32), mx.uint32)

    def attend(
        self,
        chain: LaunchOrder,
        table: SpanTable,
        pools: Sequence[mx.array],
        tiles: mx.array,
        operands: Sequence[mx.array],
        scalars: Sequence[int | float],
    ) -> mx.array:
        """`operands` are the whole pass's queries, and the sinks."""
        spec = self._spec
        pages = -(-table.pages // self._tiling.step) * self._tiling.step
        chain.launch(self.unpack, [table.array, *pools, tiles], (pages, spec.kv_heads, 1))
        blocks = self._row_blocks(table), spec.kv_heads, self._tiling.slices
        shape = table.count, spec.kv_heads * self._group, spec.value_dim
        inputs = [*operands, table.array, tiles]
        return chain.launch(self.kernel, inputs, blocks, [shape], operands[0].dtype, scalars)[0]

    def _row_blocks(self, table: SpanTable) -> int:
        return -(-table.count * self._group // self._tiling.rows)
