"""Products with the experts that each token chose (`src/route.cu`, and `src/matmul.cu`).

A pair is a token and one of its experts. The routing sorts the pairs by expert and cuts them into
tiles, all on the device. A block of the product then reads one expert's weights for one tile.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from kvmem_core.backends.cuda import matmul
from kvmem_core.backends.cuda.driver import Device
from kvmem_core.backends.cuda.formats import Format
from kvmem_core.backends.cuda.jit import Kernel
from kvmem_core.backends.cuda.replay import recording
from kvmem_core.backends.cuda.replay.recording import Command, Frame

MAX_EXPERTS = 1024
_ROOMS = (8, 16, 32, 64)  # the pairs that a tile may hold


class Routing(NamedTuple):
    order: mx.array  # the pairs, by expert
    tiles: mx.array  # for each: its expert, its first place in the order, and its length
    experts: int

    def cut(self, tokens: int) -> tuple[int, int]:
        """Return the pairs that a tile holds, and the most tiles that there can be."""
        pairs = tokens * self.order.shape[-1]
        room = min(_ROOMS[-1], 8 << (pairs // self.experts // 8).bit_length())
        return room, min(pairs, self.experts + pairs // room)


@functools.cache
def route_kernel(device: Device, experts: int) -> Kernel:
    return Kernel(device, "route", {"EXPERTS": experts}, threads=MAX_EXPERTS)


def route(device: Device, indices: mx.array, experts: int) -> Routing:
    """Sort the pairs of `[..., chosen]` indices."""
    plan = Routing(indices, indices, experts)

    def build(frame: Frame, chosen: mx.array | int) -> Command:
        scalars = frame.rows * indices.shape[-1], *plan.cut(frame.rows)
        return Command(route_kernel(device, experts), (1, 1, 1), [chosen], scalars)

    shapes = [indices.shape, (*indices.shape, 4)]
    order, tiles = recording.launch([indices.astype(mx.uint32)], shapes, mx.int32, build)
    return Routing(order, tiles, experts)


class ExpertProducts:
    """Stacks of matrices with one input. Each is its weight, then any scales and biases."""

    def __init__(
        self, device: Device, form: Format, matrices: Sequence[Sequence[mx.array]]
    ) -> None:
        self._device, self.form = device, form
        self._arrays = [array for matrix in matrices for array in matrix]
        self._outputs = tuple(matrix[0].shape[1] for matrix in matrices)

    def kernels(self) -> list[Kernel]:
        """List the kernel for each size of tile."""
        return [self._tiled(room)[0] for room in _ROOMS]

    def _tiled(self, room: int) -> tuple[Kernel, int]:
        """Return the kernel, and its blocks for each tile. There are always enough to go round."""
        device = self._device
        tiling = matmul.tiling_for(device, self.form, self._outputs, room, tiles=MAX_EXPERTS)
        kernel = matmul.matmul_kernel(device, self.form, len(self._outputs), tiling, experts=True)
        return kernel, tiling.blocks(self._outputs)

    def __call__(self, x: mx.array, routing: Routing) -> list[mx.array]:
        """Multiply `x`, which has a row for each token or for each pair. Results are by pair."""
        sharing = routing.order.size // (x.size // x.shape[-1])

        def build(frame: Frame, *operands: mx.array | int) -> Command:
            room, tiles = routing.cut(frame.rows)
            kernel, across = self._tiled(room)
            scalars = *self._outputs, sharing, self.form.inputs
            return Command(kernel, (across, tiles, 1), [*operands, *self._arrays], scalars)

        shapes = [(*routing.order.shape, count) for count in self._outputs]
        return recording.launch([routing.order, routing.tiles, x], shapes, self.form.dtype, build)
