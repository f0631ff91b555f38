"""A weight matrix, rearranged once into panels of 64 outputs that a product reads in order.

A panel holds the same 32-bit words as MLX's array, transposed. Nothing is widened.
"""

import itertools
from typing import cast

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from kvmem_core.backends.cpu import product
from kvmem_core.backends.cpu.formats import FLOAT4, PANEL, Dense, Grouped, Microscaled
from kvmem_core.backends.cpu.host import HostArray, blank, to_floats
from kvmem_core.backends.cpu.memory import Arena
from kvmem_core.backends.cpu.rearrange import fill_panels
from kvmem_core.backends.cpu.replay.symbols import Symbol
from kvmem_core.backends.interface import Array

Words = NDArray[np.unsignedinteger]


class Matrix:
    """`[outputs, inputs]` weights: plain, affine if there are biases, or else mxfp4."""

    def __init__(
        self,
        arena: Arena,
        weight: mx.array,
        scales: mx.array | None = None,
        biases: mx.array | None = None,
        *,
        bits: int = 0,
    ) -> None:
        self._dtype = (weight if scales is None else scales).dtype
        name = str(self._dtype).rpartition(".")[2]
        self._bits = bits or 8 * self._dtype.size
        self.outputs = weight.shape[0]
        self.inputs = weight.shape[1] * 8 * weight.dtype.size // self._bits
        panels, groups = -(-self.outputs // PANEL), 1 if scales is None else scales.shape[1]
        arrays = [array for array in (scales, biases, weight) if array is not None]
        sizes = [PANEL * array.nbytes // self.outputs // groups for array in arrays]
        memory = arena.take(panels, groups, sum(sizes))
        self.nbytes, self.address = memory.nbytes, np.array([memory.ctypes.data], np.int64)
        self._fields = []  # each as [panels, 64, groups, words], which is MLX's order
        for array, size, end in zip(arrays, sizes, itertools.accumulate(sizes), strict=True):
            unit = np.dtype(f"u{4 if array is weight else array.dtype.size}")
            field = memory[..., end - size : end].view(unit).reshape(panels, groups, -1, PANEL)
            self._fields.append(field.transpose(0, 3, 1, 2))
            if not arena.filled:  # else a lazy array is never read
                rows = np.ascontiguousarray(array.view(mx.uint8)).view(unit)
                fill_panels(memory, end - size, rows.reshape(self.outputs, groups, -1))
        form: Dense | Grouped | Microscaled = Dense(name) if scales is None else Grouped(bits, name)
        if scales is not None and biases is None:
            form = Microscaled()
        group = 2 if scales is None else self.inputs // groups
        self.shape = product.Shape(form, self.inputs, panels, self.nbytes // panels, group)
        self._plan: product.ProductPlan | None = None

    def __call__(self, x: Array) -> HostArray:
        """`x @ weights.T`."""
        source, shape, plan = to_floats(x), x.shape, self._plan
        if shape[-1] != self.inputs:
            raise ValueError(f"an input of shape {shape} does not fit {self.inputs} channels")
        rows = source.size // self.inputs
        if plan is None or plan.rows != rows:
            plan = self._plan = product.plan(self.shape, rows)
        out = blank((*shape[:-1], self.shape.panels * PANEL), x)
        plan.run(self.address, source, out)
        if self.outputs % PANEL:
            part = out[..., : self.outputs]
            return cast(HostArray, to_floats(part) if isinstance(x, Symbol) else part.copy())
        return out

    def arrays(self, rows: NDArray[np.integer]) -> list[mx.array]:
        """Some rows as MLX had them: the weight, then any scales and biases."""
        *factors, words = (mx.array(field) for field in self._take(rows))
        return [
            words if factors else words.view(self._dtype),
            *(f.view(self._dtype) for f in factors),
        ]

    def look_up(self, rows: NDArray[np.integer]) -> HostArray:
        """Some rows' values, as an embedding gives them."""
        *factors, words = self._take(rows.ravel())
        if factors:
            digits = np.unpackbits(words.view(np.uint8), bitorder="little").reshape(-1, self._bits)
            codes = np.packbits(digits, -1, "little").reshape(*factors[0].shape, self.shape.group)
        if len(factors) == 2:
            scales, biases = (self._widen(factor)[..., None] for factor in factors)
            values = codes.astype(np.float32) * scales + biases
        elif factors:
            values = np.ldexp(
                np.array(FLOAT4, np.float32)[codes], factors[0][..., None] - np.int32(127)
            )
        else:
            values = self._widen(words)
        return values.reshape(*rows.shape, self.inputs).view(HostArray)

    def _take(self, rows: NDArray[np.integer]) -> list[Words]:
        if rows.size and not -self.outputs <= rows.min() <= rows.max() < self.outputs:
            raise IndexError(f"a row lies outside the matrix's {self.outputs}")
        index = np.divmod(rows.astype(np.intp) % self.outputs, PANEL)
        return [
            np.ascontiguousarray(f[index]).reshape(len(rows), f[0, 0].size) for f in self._fields
        ]

    def _widen(self, bits: Words) -> NDArray[np.float32]:
        if self._dtype == mx.bfloat16:
            return (bits.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        return bits.view(f"f{self._dtype.size}").astype(np.float32)
