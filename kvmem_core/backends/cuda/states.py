"""Recurrent layers on the GPU (`src/convolve.cu` and `src/scan.cu`), for a ragged batch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from kvmem_core.backends.cuda.driver import Device
from kvmem_core.backends.cuda.jit import Kernel
from kvmem_core.backends.cuda.ordering import LaunchOrder
from kvmem_core.backends.cuda.replay.recording import Command, Frame, Recorder, padded_rows
from kvmem_core.backends.cuda.storage import DeviceStorage
from kvmem_core.backends.interface import Rule, StateSpan, filter_table, is_convolution
from kvmem_core.backends.shared.buffers import BufferStates, Lease
from kvmem_core.cache.spec import Field
from kvmem_core.cache.storage import Rows

_PIECE_BYTES = 1 << 16  # a state moves in pieces, so that it needs no staging buffer of its size
_SCAN_ROWS = 16  # of a head's state, for each block


@functools.cache
def _kernel(device: Device, file: str, threads: int, **constants: int | mx.Dtype) -> Kernel:
    return Kernel(device, file, constants, threads=threads)


class _Memory:
    def __init__(self, device: Device, chain: LaunchOrder, size: int) -> None:
        self._size, self._pieces = size, range(-(-size // _PIECE_BYTES))
        self._storage = DeviceStorage(device, chain, 1, _PIECE_BYTES)
        self._storage.resize(len(self._pieces))
        self.address = int(self._storage.addresses([0])[0])

    def read(self) -> Rows:
        return self._storage.read(self._pieces).reshape(1, -1)[:, : self._size]

    def write(self, row: Rows) -> None:
        whole = self._size // _PIECE_BYTES
        self._storage.write(range(whole), row[0, : whole * _PIECE_BYTES])
        if rest := self._size % _PIECE_BYTES:
            self._storage.write([whole], np.resize(row[0, -rest:], _PIECE_BYTES))


def _fits(field: Field) -> bool:
    if is_convolution(field):
        return field.nbytes % 16 == 0
    *_, values, keys = field.shape
    return field.dtype == "float32" and not values % _SCAN_ROWS and not keys % 32 and keys <= 256


class CudaStates(BufferStates[_Memory]):
    def __init__(self, device: Device, fields: Sequence[Field]) -> None:
        if not all(map(_fits, fields)):
            raise TypeError("the CUDA kernels do not cover the shape of this recurrent state")
        super().__init__(fields)
        self.device, self.chain = device, LaunchOrder()
        self.constants: dict[int, mx.array] = {}  # of each field's layer, in the kernels' layout

    def allocate(self) -> _Memory:
        return _Memory(self.device, self.chain, self.row_bytes)

    def settle(self) -> None:
        self.chain.wait()

    def begin(self, spans: Sequence[StateSpan], before: dict[int, Lease[_Memory]]) -> "_Pass":
        self.chain.submit()
        return _Pass(self, len(spans), *self.table(spans, before))

    def recorded(self, recorder: Recorder, place: int) -> "_RecordedPass":
        return _RecordedPass(self, recorder, place)


class _Launches:
    """Each launch takes its operands, the layer's constants, the table and an `After`."""

    states: CudaStates

    def convolve(
        self, field: int, x: mx.array, weight: mx.array, bias: mx.array | None
    ) -> mx.array:
        states, (channels, taps, _) = self.states, weight.shape
        if field not in states.constants:
            states.constants[field] = filter_table(weight, bias)
        sizes = {"CHANNELS": channels, "TAPS": taps}
        kept = getattr(mx, states.fields[field].dtype)
        kernel = _kernel(states.device, "convolve", 256, T=x.dtype, Kept=kept, **sizes)
        return self._launch(kernel, lambda rows, _: (-(-channels // 256), rows, 1), field, [x])

    def scan(
        self,
        field: int,
        q: mx.array,
        k: mx.array,
        v: mx.array,
        rate: mx.array,
        gate: mx.array | None,
        rule: Rule,
    ) -> mx.array:
        states, (_, heads, values), (_, groups, keys) = self.states, v.shape, k.shape
        if field not in states.constants:
            states.constants[field] = rule.table()
        sizes = {"HEADS": heads, "GROUPS": groups, "VALUES": values, "KEYS": keys}
        kernel = _kernel(
            states.device, "scan", 128, T=v.dtype, DELTA=int(gate is not None), **sizes
        )
        operands = [x.astype(v.dtype) for x in (v, q, k, rate, rate if gate is None else gate)]
        limits = [float(np.float32(limit)) for limit in rule.limits]
        width = heads * values // _SCAN_ROWS
        return self._launch(kernel, lambda _, spans: (width, spans, 1), field, operands, limits)

    def _launch(
        self,
        kernel: Kernel,
        blocks: Callable[[int, int], Any],
        field: int,
        operands: list[mx.array],
        scalars: Sequence[float] = (),
    ) -> mx.array:
        """`blocks` takes the numbers of tokens and spans. The result is like the first operand."""
        raise NotImplementedError


class _Pass(_Launches):
    def __init__(self, states: CudaStates, spans: int, table: np.ndarray, results: Any) -> None:
        self.states, self._spans, self.table, self._results = states, spans, table, results

    def pending(self) -> list[mx.array]:
        return [self.states.chain.end()]

    def results(self) -> dict[int, Any]:
        return self._results

    @functools.cached_property
    def _uploaded(self) -> mx.array:
        return mx.array(self.table)

    def _launch(
        self, kernel: Kernel, blocks: Any, field: int, operands: list[mx.array], scalars: Any = ()
    ) -> mx.array:
        states, like = self.states, operands[0]
        inputs = [*operands, states.constants[field], self._uploaded]
        grid, scalars = blocks(len(like), self._spans), [states.offsets[field], *scalars]
        return states.chain.launch(kernel, inputs, grid, [like.shape], like.dtype, scalars)[0]


def _padded(table: np.ndarray) -> np.ndarray:
    """Add a row of zeros for each spare row of a replay. Such a row reads and writes no state."""
    spare = padded_rows(len(table)) - len(table)
    return np.pad(table, [(0, spare), (0, 0)]) if spare else table


class _RecordedPass(_Launches):
    def __init__(self, states: CudaStates, recorder: Recorder, place: int) -> None:
        self.states, self._recorder = states, recorder
        self._source = recorder.source(place, lambda passes: (_padded(passes[place].table), None))

    def pending(self) -> None: ...

    def _launch(
        self, kernel: Kernel, blocks: Any, field: int, operands: list[mx.array], scalars: Any = ()
    ) -> mx.array:
        constants, offset, like = (
            self.states.constants[field],
            self.states.offsets[field],
            operands[0],
        )

        def build(frame: Frame, *addresses: int) -> Command:
            inputs = *addresses, constants, frame.tables[self._source][0], 0
            return Command(kernel, blocks(frame.rows, frame.rows), inputs, [offset, *scalars])

        return self._recorder.call(operands, [like.shape], like.dtype, build)[0]
