"""Slots in device memory: one array a layer, which only kernels touch.

MLX moves a buffer to managed memory once the host looks at it. So bytes travel through pinned
host memory instead, and a pool keeps its address, which lets one launch serve all layers.
"""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from kvmem_core.backends.cuda import driver, pinned
from kvmem_core.backends.cuda.jit import Kernel
from kvmem_core.backends.cuda.ordering import LaunchOrder
from kvmem_core.cache.storage import Rows

Addresses = NDArray[np.int64]

_BLOCK_BYTES = 1 << 14
_STAGE_BYTES = 1 << 24
_ROUNDS = 8  # of a resize
_COPIERS = 4  # one thread copies far less than the bus carries
_copiers = ThreadPoolExecutor(_COPIERS, "kvmem-upload")
_staging_lock = threading.Lock()


@cache
def _staging(size: int) -> NDArray[np.uint8]:
    """Two buffers for bytes in ordinary memory: the host fills one while the device reads one."""
    return driver.pinned_bytes(2 * size).reshape(2, size)


def _starts(rows: Rows) -> Addresses:
    return rows.ctypes.data + np.arange(len(rows)) * rows.shape[1]


def jobs(sources: Addresses, targets: Addresses, size: int = 0) -> Addresses:
    table = np.empty(1 + 2 * len(sources), np.int64)
    table[0], table[1::2], table[2::2] = size, sources, targets
    return table


@cache
def _kernel(device: driver.Device, file: str, threads: int) -> Kernel:
    return Kernel(device, file, {}, threads=threads)


def locate(device: driver.Device, arrays: Sequence[mx.array]) -> list[int]:
    """Evaluate contiguous arrays, and return their addresses. One that the host reads moves."""
    mx.eval(arrays)
    found = [_kernel(device, "locate", 1)([x], (1, 1, 1), [(1,)], mx.int64)[0] for x in arrays]
    mx.eval(found)
    return [address.item() for address in found]


class DeviceStorage:
    def __init__(
        self, device: driver.Device, chain: LaunchOrder, layers: int, row_bytes: int
    ) -> None:
        self.row_bytes = row_bytes
        self._device, self._chain, self._mover = device, chain, _kernel(device, "move", 256)
        self._layer_bytes = row_bytes // layers
        self._capacity = 0
        self.bases = np.zeros(layers, np.int64)
        self.arrays = [self._allocate(0)] * layers

    def addresses(self, slots: Sequence[int]) -> Addresses:
        """Where each layer of each slot is, in the order of a row's bytes."""
        index = np.asarray(slots, np.int64)
        # Nothing checks an address on the device.
        if len(index) and not 0 <= index.min() <= index.max() < self._capacity:
            raise IndexError(f"a slot is outside the pool's {self._capacity}")
        return (index[:, None] * self._layer_bytes + self.bases).ravel()

    def resize(self, capacity: int) -> None:
        self._chain.wait()
        # Should memory run out half way, every layer still has this many slots.
        self._capacity = kept = min(capacity, self._capacity)
        offsets = np.arange(kept) * self._layer_bytes
        # Each round waits for the device several times, and holds its layers twice.
        for layers in np.array_split(range(len(self.arrays)), min(_ROUNDS, len(self.arrays))):
            arrays = [self._allocate(capacity) for _ in layers]
            bases = np.array(locate(self._device, arrays))
            self._move(*((at[:, None] + offsets).ravel() for at in (self.bases[layers], bases)))
            self._chain.wait()
            self.arrays[layers[0] : layers[-1] + 1], self.bases[layers] = arrays, bases
            mx.synchronize()  # or MLX may still hold the old arrays during the next round
        self._capacity = capacity

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._move(self.addresses(sources), self.addresses(targets))

    def read(self, slots: Sequence[int]) -> Rows:
        sources = self.addresses(slots)
        parts = pinned.arena().rows(len(sources), self._layer_bytes)
        if pinned.arena().holds(parts):
            self._move(sources, _starts(parts))
            self._chain.wait()
            return parts.reshape(len(slots), self.row_bytes)
        with _staging_lock:
            for piece, stage, staged in self._pieces(len(sources)):
                self._move(sources[piece], staged)
                self._chain.wait()
                parts[piece] = stage
        return parts.reshape(len(slots), self.row_bytes)

    def write(self, slots: Sequence[int], rows: Rows) -> None:
        targets = self.addresses(slots)
        parts = rows.reshape(len(targets), self._layer_bytes)
        if pinned.arena().holds(parts):
            self._move(_starts(parts), targets)
            self._chain.wait()
            return
        with _staging_lock:
            for piece, stage, staged in self._pieces(len(targets)):
                shares = (np.array_split(array, _COPIERS) for array in (stage, parts[piece]))
                try:
                    list(_copiers.map(np.copyto, *shares))
                except RuntimeError:  # the interpreter is exiting, and takes no more jobs
                    stage[:] = parts[piece]
                self._chain.wait()  # for the piece before, whose buffer is filled next
                self._move(staged, targets[piece])
            self._chain.wait()

    def _allocate(self, capacity: int) -> mx.array:
        return mx.zeros((capacity, self._layer_bytes // 4) if capacity else (1, 4), mx.uint32)

    def _pieces(self, parts: int) -> Iterator[tuple[slice, NDArray[np.uint8], Addresses]]:
        size = self._layer_bytes
        buffers = _staging(max(_STAGE_BYTES, size))
        step = buffers.shape[1] // size
        for index, start in enumerate(range(0, parts, step)):
            count = min(step, parts - start)
            stage = buffers[index % 2, : count * size].reshape(count, size)
            yield slice(start, start + count), stage, _starts(stage)

    def _move(self, sources: Addresses, targets: Addresses) -> None:
        if len(sources):
            blocks = len(sources), -(-self._layer_bytes // _BLOCK_BYTES), 1
            table = jobs(sources, targets, self._layer_bytes)
            self._chain.start(self._mover, table, blocks, self.arrays)
