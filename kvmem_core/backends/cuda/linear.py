"""A layer's weight products, in a short pass or a replayed one.

In a short pass the GPU waits for the host. One launch here stands for up to three of MLX's
products, each of them several nodes of its graph and a call to cuBLAS.
"""

import math
from collections.abc import Sequence
from functools import cache, lru_cache, partial

import mlx.core as mx

from kvmem_core.backends.cuda import matmul
from kvmem_core.backends.cuda.driver import Device
from kvmem_core.backends.cuda.formats import Format, format_kernel
from kvmem_core.backends.cuda.jit import Kernel, Launch
from kvmem_core.backends.cuda.replay import recording
from kvmem_core.backends.cuda.replay.recording import Command, Frame

Shape = tuple[int, ...]

MAX_TOKENS = 64  # of a pass that is not replayed


@cache
def embed_kernel(device: Device, form: Format) -> Kernel:
    return format_kernel(device, "embed", form, {}, {})


@lru_cache(maxsize=1024)  # every layer asks for the same few
def _launch(device: Device, form: Format, outputs: Shape, shape: Shape) -> Launch | None:
    tokens = math.prod(shape[:-1])
    if shape[-1] != form.inputs or not 0 < tokens <= MAX_TOKENS:
        return None
    kernel, blocks, _, scalars, _ = matmul.command(device, form, outputs, tokens, scratch=0)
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
        """Return `x @ weights.T` for each matrix, or None for a long `x` or another dtype."""
        if x.dtype != self._form.dtype:
            return None
        recorder = recording.current.get()
        if not recorder:
            launch = self._launch(x.shape)
            return launch(x, x, *self._arrays) if launch else None  # the first is for no scratch
        if x.size != recording.ROWS * self._form.inputs:
            return None

        def build(frame: Frame, address: int) -> Command:
            product = self._device, self._form, self._outputs
            command = matmul.command(*product, frame.rows, frame.scratch)
            return command._replace(inputs=[*command.inputs, address, *self._arrays])

        shapes = [(*x.shape[:-1], count) for count in self._outputs]
        return recorder.call([x], shapes, x.dtype, build)

    def kernels(self) -> list[Kernel]:
        """List the kernel of each size."""
        product = self._device, self._form, self._outputs
        kernels = {matmul.command(*product, rows, 0).kernel for rows in recording.SIZES}
        return [*kernels, matmul.shares_kernel(self._device, self._form, len(self._outputs))]

    def look_up(self, tokens: mx.array) -> mx.array:
        """Return the only matrix's rows for `[rows, 1]` tokens, as an embedding does."""
        form, each = self._form, tokens.size // len(tokens)

        def build(frame: Frame, address: int) -> Command:
            kernel, blocks = embed_kernel(self._device, form), (frame.rows * each, 1, 1)
            return Command(kernel, blocks, [address, *self._arrays], [*self._outputs, form.inputs])

        shape = *tokens.shape, form.inputs
        return recording.launch([tokens.astype(mx.int32)], [shape], form.dtype, build)[0]
