"""Long chunks on Hopper: dequantize a layer into tiles, then multiply with `wgmma`.

MLX's fused attention plans every new shape for longer than this takes to run, and lengths
here are only numbers in a table.
"""

from collections.abc import Sequence

import mlx.core as mx

from kvmem_core.backends.cuda.driver import Device
from kvmem_core.backends.cuda.jit import Kernel, page_constants
from kvmem_core.backends.cuda.ordering import LaunchOrder
from kvmem_core.backends.shared.tables import SpanTable
from kvmem_core.cache.spec import PAGE, GroupSpec

_ROWS = 128
_STAGES = 3


def supports(spec: GroupSpec, device: Device) -> bool:
    """Of the groups that the paged kernel supports."""
    return device.wgmma and spec.key_dim % 64 == 0 and spec.value_dim % 64 == 0


class PrefillAttention:
    """For `group` query heads to each key head."""

    def __init__(self, spec: GroupSpec, device: Device, group: int) -> None:
        self._spec, self._group, self._processors = spec, group, device.processors
        # Registers bound both: a thread holds its queries, scores, weights and sums.
        self._step = 2 if spec.key_dim <= 128 else 1
        width = 128 if spec.value_dim % 128 == 0 else 64
        self._slices = spec.value_dim // width
        stage_bytes = self._step * (spec.key_dim + width) * PAGE * 2
        constants = page_constants(spec)
        self.unpack = Kernel(device, "tiles", constants, resident=2)
        self.kernel = Kernel(
            device,
            "prefill",
            {**constants, "GROUP": group, "STEP_PAGES": self._step, "SLICE": width},
            shared=1024 + _STAGES * (stage_bytes + 8),
        )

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
        pages = -(-table.pages // self._step) * self._step
        chain.launch(self.unpack, [table.array, *pools, tiles], (pages, spec.kv_heads, 1))
        blocks = self._row_blocks(table), spec.kv_heads, self._slices
        shape = table.count, spec.kv_heads * self._group, spec.value_dim
        inputs = [*operands, table.array, tiles]
        return chain.launch(self.kernel, inputs, blocks, [shape], operands[0].dtype, scalars)[0]

    def _row_blocks(self, table: SpanTable) -> int:
        return -(-table.count * self._group // _ROWS)
