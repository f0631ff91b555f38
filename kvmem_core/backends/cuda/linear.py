"""Weight products for a few tokens (`src/linear.cu`).

In a short pass the GPU waits for the host. One launch here stands for up to three of MLX's
products, each of them several nodes of its graph and a call to cuBLAS.
"""

import math
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import NamedTuple

import mlx.core as mx

from kvmem_core.backends.cuda import matmul
from kvmem_core.backends.cuda.driver import Device
from kvmem_core.backends.cuda.formats import Format, each_matrix, format_kernel
from kvmem_core.backends.cuda.jit import Kernel, Launch
from kvmem_core.backends.cuda.replay import recording
from kvmem_core.backends.cuda.replay.recording import Command, Frame

Shape = tuple[int, ...]

MAX_TOKENS = 64  # beyond it, reading the inputs again for each block costs more than it saves
SIZES = (4, 8, 16, 32, 64)  # of tokens, each with a kernel of its own


class _Tuning(NamedTuple):
    rows: int  # outputs of a block
    warps: int  # of a block, at most
    resident: int  # warps on a processor, which bounds their registers


# By whether the weights are quantized, and the tokens to expect. The fastest on Hopper.
_TUNINGS = {
    (False, 4): _Tuning(16, 8, 32),
    (False, 8): _Tuning(16, 8, 32),
    (False, 16): _Tuning(16, 8, 24),
    (False, 32): _Tuning(16, 8, 16),
    (False, 64): _Tuning(16, 8, 16),
    (True, 4): _Tuning(16, 16, 32),
    (True, 8): _Tuning(32, 16, 20),
    (True, 16): _Tuning(32, 16, 20),
    (True, 32): _Tuning(32, 16, 16),
    (True, 64): _Tuning(32, 8, 8),
}


@cache
def linear_kernel(
    device: Device, form: Format, count: int, size: int, experts: bool = False
) -> Kernel:
    """Make the kernel for `count` matrices and `size` tokens. It has room for at least eight."""
    rows, most, resident = _TUNINGS[form.group > 0, size]
    # Each turn of a warp waits for memory. So there are as few as can be, and no warp is idle.
    turns = -(-form.inputs // (256 if form.group else 128))
    warps = -(-turns // -(-turns // most))
    resident = min(resident, 16) if form.group and form.bits > 4 else resident
    constants = {"TOKEN_TILES": -(-size // 8), "ROWS": rows, "WARPS": warps}
    macros = {"EXPERTS": str(int(experts)), **each_matrix(count)}
    sizes = {"threads": 32 * warps, "resident": min(16, max(1, resident // warps))}
    return format_kernel(device, "linear", form, constants, macros, **sizes)


@cache
def embed_kernel(device: Device, form: Format) -> Kernel:
    return format_kernel(device, "embed", form, {}, {})


def blocks_for(form: Format, outputs: Shape, size: int) -> int:
    return sum(-(-count // _TUNINGS[form.group > 0, size].rows) for count in outputs)


def _command(device: Device, form: Format, outputs: Shape, tokens: int) -> Command:
    size = next(size for size in SIZES if size >= tokens)
    kernel = linear_kernel(device, form, len(outputs), size)
    blocks = blocks_for(form, outputs, size)
    return Command(kernel, (blocks, 1, 1), (), [*outputs, tokens, form.inputs])


@lru_cache(maxsize=1024)  # every layer asks for the same few
def _launch(device: Device, form: Format, outputs: Shape, shape: Shape) -> Launch | None:
    tokens = math.prod(shape[:-1])
    if shape[-1] != form.inputs or not 0 < tokens <= MAX_TOKENS:
        return None
    kernel, blocks, _, scalars = _command(device, form, outputs, tokens)
    return kernel.prepared(blocks, [(*shape[:-1], count) for count in outputs], form.dtype, scalars)


class Products:
    """Matrices that take the same input. Each is its weight, then any scales and biases."""

    def __init__(
        self, device: Device, form: Format, matrices: Sequence[Sequence[mx.array]]
    ) -> None:
        self._device, self._form = device, form
        self._arrays = [array for matrix in matrices for array in matrix]
        self._outputs = tuple(matrix[0].shape[0] for matrix in matrices)
        self._launch = lru_cache(maxsize=8)(partial(_launch, device, form, self._outputs))

    def __call__(self, x: mx.array) -> list[mx.array] | None:
        """Return `x @ weights.T` for each matrix, or None if `x` is too long or of another dtype.

        A token's result depends on the others only by whether there are more than 32.
        """
        if x.dtype != self._form.dtype:
            return None
        if not (recorder := recording.current.get()):
            return launch(x, *self._arrays) if (launch := self._launch(x.shape)) else None
        if x.size != recording.ROWS * self._form.inputs:
            return None

        def build(frame: Frame, address: int) -> Command:
            product = self._device, self._form, self._outputs
            if frame.rows >= matmul.MIN_TOKENS:
                command = matmul.command(*product, frame)
            else:
                command = _command(*product, frame.rows)
            return command._replace(inputs=[*command.inputs, address, *self._arrays])

        shapes = [(*x.shape[:-1], count) for count in self._outputs]
        return recorder.call([x], shapes, x.dtype, build)

    def kernels(self) -> list[Kernel]:
        """List the kernel of each size."""
        product = self._device, self._form, len(self._outputs)
        kernels = [linear_kernel(*product, size) for size in SIZES]
        return [*kernels, matmul.matmul_kernel(*product)]

    def look_up(self, tokens: mx.array) -> mx.array:
        """Return the only matrix's rows for `[rows, 1]` tokens, as an embedding does."""
        form, each = self._form, tokens.size // len(tokens)

        def build(frame: Frame, address: int) -> Command:
            kernel, blocks = embed_kernel(self._device, form), (frame.rows * each, 1, 1)
            return Command(kernel, blocks, [address, *self._arrays], [*self._outputs, form.inputs])

        shape = *tokens.shape, form.inputs
        return recording.launch([tokens.astype(mx.int32)], [shape], form.dtype, build)[0]
