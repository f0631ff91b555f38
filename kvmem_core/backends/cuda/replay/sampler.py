"""Sampling a replayed pass's logits where they lie (`src/sample.cu`)."""

import functools
import math
import struct
from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from kvmem_core.backends.cuda import driver
from kvmem_core.backends.cuda.jit import Kernel, compile_ahead
from kvmem_core.backends.cuda.replay.program import Program
from kvmem_core.backends.cuda.replay.recording import MAX_ROWS
from kvmem_core.backends.cuda.replay.table import Table
from kvmem_core.backends.cuda.stream import RawLaunch, Stream
from kvmem_core.backends.interface import Choice, DeviceLogits

_HEAD = struct.Struct("i2I4i3f")  # `Choice` in the source


@functools.cache
def sample_kernel(device: driver.Device, dtype: mx.Dtype, vocabulary: int) -> Kernel:
    return Kernel(device, "sample", {"T": dtype, "VOCABULARY": vocabulary}, threads=1024)


class Sampler:
    """A draw also leaves its tokens as the program's next input."""

    def __init__(self, device: driver.Device, stream: Stream, program: Program) -> None:
        self._stream, self._program, self._table = stream, program, Table(device, stream)
        self._kernel = sample_kernel(device, program.dtype, program.vocabulary)
        compile_ahead([self._kernel])
        self._results = driver.pinned_bytes(8 * MAX_ROWS).view(np.int32).reshape(-1, 2)

    def read(self, row: int) -> NDArray[np.float32]:
        program = self._program
        raw = np.empty(program.vocabulary, f"u{program.dtype.size}")
        self._stream.download(program.logits + row * raw.nbytes, raw)
        if program.dtype == mx.bfloat16:
            return (raw.astype(np.uint32) << 16).view(np.float32)
        return raw.view(f"f{raw.itemsize}").astype(np.float32)

    def choose(self, choices: Sequence[Choice]) -> Callable[[], list[tuple[int, bool]]]:
        table, program = self._table.upload(self._describe(choices)), self._program
        arguments = program.logits, table, program.tokens, self._results.ctypes.data
        self._stream.launch(RawLaunch(self._kernel, (len(choices), 1, 1), arguments))
        self._stream.mark()

        def wait() -> list[tuple[int, bool]]:
            self._stream.wait_for_mark()
            return [(token, bool(ok)) for token, ok in self._results[: len(choices)].tolist()]

        return wait

    def _describe(self, choices: Sequence[Choice]) -> NDArray[np.uint8]:
        """Lay out a head for each choice, and then the masks and edits that they point to."""
        vocabulary = self._program.vocabulary
        table = bytearray(_HEAD.size * len(choices))
        masks: dict[int, int] = {}  # where each is, by its id

        def add(array: np.ndarray) -> int:
            start = len(table) // 4
            table.extend(array.tobytes())
            return start

        for number, choice in enumerate(choices):
            mask = choice.mask
            places = 0, 0, 0  # of the mask and of the edits, and the number of edits
            if choice.edits is not None:  # an edited token is read from its edit, and else masked
                tokens = choice.edits[:, 0].astype(np.intp)
                rest = np.ones(vocabulary, bool) if mask is None else mask.copy()
                edits = choice.edits[rest[tokens]]
                rest[tokens] = False
                places = add(_packed(rest)), add(edits), len(edits)
            elif mask is not None:
                if id(mask) not in masks:
                    masks[id(mask)] = add(_packed(mask))
                places = masks[id(mask)], 0, 0
            coldness = choice.temperature and 1 / choice.temperature
            deepest = -math.log(choice.min_p) if choice.min_p else math.inf
            head = choice.row, *choice.key.tolist(), *places, min(choice.top_k, vocabulary)
            _HEAD.pack_into(table, number * _HEAD.size, *head, coldness, choice.top_p, deepest)
        return np.frombuffer(table, np.uint8)


def _packed(mask: NDArray[np.bool_]) -> NDArray[np.uint8]:
    bits = np.packbits(mask, bitorder="little")
    return np.pad(bits, (0, -len(bits) % 4)) if len(bits) % 4 else bits


class Logits(DeviceLogits):
    """Some rows of a replayed pass's logits."""

    def __init__(self, sampler: Sampler, rows: Sequence[int]) -> None:
        self._sampler, self._rows = sampler, rows

    def __getitem__(self, row: int) -> NDArray[np.float32]:
        return self._sampler.read(self._rows[row])

    def __len__(self) -> int:
        return len(self._rows)

    def choose(self, choices: Sequence[Choice]) -> Callable[[], list[tuple[int, bool]]]:
        return self._sampler.choose([c._replace(row=self._rows[c.row]) for c in choices])
