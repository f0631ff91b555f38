"""Weight products for a few tokens (`src/linear.cu`).

In a short pass the GPU waits for the host. One launch here stands for up to three of MLX's
products, each of them several nodes of its graph and a call to cuBLAS.
"""

import math
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import NamedTuple

import mlx.core as mx

from kvmem_core.backends.cuda.driver import Device
from kvmem_core.backends.cuda.jit import Kernel, Launch

Shape = tuple[int, ...]

MAX_TOKENS = 64  # beyond it, reading the inputs again for each block costs more than it saves


class Format(NamedTuple):
    dtype: mx.Dtype
    inputs: int
    group: int  # inputs with one scale, or 0 for plain weights

    @property
    def supported(self) -> bool:
        whole = self.group % 32 == 0 and self.inputs % 8 == 0  # in pieces of 16 bytes
        return self.dtype in (mx.bfloat16, mx.float16) and whole and self.inputs > 0


class _Tuning(NamedTuple):
    rows: int  # outputs of a block
    resident: int  # blocks on a processor, which bounds their registers


# By whether the weights are quantized, and the tiles of eight tokens. The fastest on an H200.
_TUNINGS = {
    (False, 1): _Tuning(16, 4),
    (False, 2): _Tuning(16, 3),
    (False, 4): _Tuning(16, 2),
    (False, 8): _Tuning(16, 2),
    (True, 1): _Tuning(16, 4),
    (True, 2): _Tuning(32, 2),
    (True, 4): _Tuning(32, 2),
    (True, 8): _Tuning(32, 1),
}


@cache
def linear_kernel(device: Device, dtype: mx.Dtype, group: int, count: int, tiles: int) -> Kernel:
    rows, resident = _TUNINGS[group > 0, tiles]
    constants = {"GROUP": group or 1, "TOKEN_TILES": tiles, "ROWS": rows}
    each = " ".join(f"f({number})" for number in range(count))
    macros = {"QUANTIZED": str(int(group > 0)), "EACH(f)": each}
    return Kernel(device, "linear", {"T": dtype, **constants}, resident=resident, macros=macros)


@lru_cache(maxsize=1024)  # every layer asks for the same few
def _launch(device: Device, form: Format, outputs: Shape, shape: Shape) -> Launch | None:
    tokens = math.prod(shape[:-1])
    if shape[-1] != form.inputs or not 0 < tokens <= MAX_TOKENS:
        return None
    tiles = 1 << ((tokens - 1) // 8).bit_length()  # few sizes, since each is compiled
    rows = _TUNINGS[form.group > 0, tiles].rows
    return linear_kernel(device, form.dtype, form.group, len(outputs), tiles).prepared(
        (sum(-(-count // rows) for count in outputs), 1, 1),
        [(*shape[:-1], count) for count in outputs],
        form.dtype,
        [*outputs, tokens, form.inputs],
    )


class Products:
    """Matrices that take the same input. Each is its weight, then any scales and biases."""

    def __init__(
        self, device: Device, form: Format, matrices: Sequence[Sequence[mx.array]]
    ) -> None:
        self._dtype = form.dtype
        self._arrays = [array for matrix in matrices for array in matrix]
        outputs = tuple(matrix[0].shape[0] for matrix in matrices)
        self._launch = lru_cache(maxsize=8)(partial(_launch, device, form, outputs))

    def __call__(self, x: mx.array) -> list[mx.array] | None:
        """`x @ weights.T` for each matrix, or None if `x` is too long or of another dtype.

        A token's result does not depend on the others.
        """
        launch = self._launch(x.shape)
        return launch(x, *self._arrays) if launch and x.dtype == self._dtype else None
