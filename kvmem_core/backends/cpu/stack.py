"""Products with a stack of equal matrices: a layer's experts, or one matrix for each head."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvmem_core.backends.cpu import product
from kvmem_core.backends.cpu.formats import PANEL
from kvmem_core.backends.cpu.host import FLOAT32, HostArray, to_floats
from kvmem_core.backends.cpu.matrix import Matrix
from kvmem_core.backends.interface import Array

# Matrices that get the same number of rows, and so share a launch.
Run = tuple[int, NDArray[np.intp]]


class Routing:
    """Sorts rows by the matrix that each has `chosen`, into runs."""

    def __init__(self, chosen: Array) -> None:
        self._shape, flat = chosen.shape, np.asarray(chosen, np.intp).ravel()
        counts = np.bincount(flat)
        self._order = np.lexsort((flat, counts[flat]))
        self.runs = [(n, np.flatnonzero(counts == n)) for n in sorted({*counts.tolist()} - {0})]

    def sort(self, x: Array) -> HostArray:
        """Give each choice its row of `x`, whose other axes broadcast to those of the choices."""
        rows = to_floats(x).reshape(-1, x.shape[-1])
        sources = np.broadcast_to(np.arange(len(rows)).reshape(x.shape[:-1]), self._shape)
        return rows[sources.ravel()[self._order]].view(HostArray)

    def unsort(self, rows: Array) -> HostArray:
        return to_floats(rows)[self._order.argsort()].reshape(*self._shape, -1).view(HostArray)


class Stack:
    def __init__(self, matrices: Sequence[Matrix], bias: np.ndarray | None = None) -> None:
        self._matrices, self._bias = matrices, bias
        self._addresses = np.concatenate([matrix.address for matrix in matrices])

    def __call__(self, x: Array, runs: Sequence[Run]) -> HostArray:
        """Multiply `[rows, inputs]`, which are in the order of the runs and of their matrices."""
        source, shape, outputs = to_floats(x), self._matrices[0].shape, self._matrices[0].outputs
        sizes = [rows * len(members) for rows, members in runs]
        if source.shape != (sum(sizes), shape.inputs):  # the kernels check no bounds
            raise ValueError(f"an input of shape {x.shape} does not fit {shape.inputs} channels")
        out, end = np.empty((len(source), shape.panels * PANEL), FLOAT32), 0
        for (rows, members), size in zip(runs, sizes, strict=True):
            part = slice(end, end := end + size)
            product.plan(shape, rows).run(self._addresses[members], source[part], out[part])
            if self._bias is not None:
                out[part, :outputs] += self._bias[members.repeat(rows)]
        return out[:, :outputs].view(HostArray)
