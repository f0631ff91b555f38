"""Device memory for a table that the host writes at each step."""

import mlx.core as mx
import numpy as np

from kvmem_core.backends.cuda.driver import Device
from kvmem_core.backends.cuda.jit import Blocks, Kernel
from kvmem_core.backends.cuda.storage import locate
from kvmem_core.backends.cuda.stream import RawLaunch, Stream

_LEAST_BYTES = 1 << 18  # it seldom has to move, which would outdate every graph


class Table:
    def __init__(self, device: Device, stream: Stream) -> None:
        self._device, self._stream = device, stream
        self._memory, self._address = mx.zeros(0, mx.uint8), 0

    def upload(self, array: np.ndarray) -> int:
        """Queue a copy, and return its address."""
        if array.nbytes > self._memory.size:
            self._stream.synchronize()
            memory = mx.zeros(max(_LEAST_BYTES, 2 * array.nbytes), mx.uint8)
            (self._address,), self._memory = locate(self._device, [memory]), memory
        self._stream.upload(self._address, array)
        return self._address


class JobQueue:
    """Runs the kernels that copy and seal pages, in their turn between replays."""

    def __init__(self, device: Device, stream: Stream) -> None:
        self._stream = stream
        self._table = Table(device, stream)

    def start(self, kernel: Kernel, jobs: np.ndarray, blocks: Blocks) -> None:
        self._stream.launch(RawLaunch(kernel, blocks, [self._table.upload(jobs), 0, 0]))

    def synchronize(self) -> None:
        self._stream.synchronize()
