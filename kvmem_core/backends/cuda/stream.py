"""A CUDA stream of our own, with graphs. MLX knows nothing of what runs on it."""

import contextlib
import ctypes
import functools
import struct
import weakref
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_uint, c_uint64, c_void_p
from typing import NamedTuple

import numpy as np

from kvmem_core.backends.cuda import driver
from kvmem_core.backends.cuda.jit import Blocks, Kernel, compile_ahead

# Values of CUDA's enumerations.
_NON_BLOCKING, _NO_TIMING, _RELAXED_CAPTURE = 1, 2, 2
_MAX_DYNAMIC_SHARED, _PROGRAMMATIC_SERIALIZATION = 8, 6
_QUEUED_BYTES = 64 << 10  # a longer copy from ordinary memory may wait for the stream
_MOST_ARGUMENTS = 512  # CUDA allows them 4 KiB


class RawLaunch(NamedTuple):
    kernel: Kernel
    blocks: Blocks
    arguments: Sequence[int | float]  # addresses, 32-bit integers and floats


class _Config(ctypes.Structure):
    _fields_ = (
        ("sizes", c_uint * 7),  # of the grid, of a block, and of its shared memory
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("count", c_uint),
    )


_MAY_START_EARLY = (c_uint64 * 9)(_PROGRAMMATIC_SERIALIZATION, 1)


@functools.cache
def _function(name: str, binary: bytes, shared: int) -> c_void_p:
    driver.call("cuModuleLoadData", byref(module := c_void_p()), binary)
    driver.call("cuModuleGetFunction", byref(function := c_void_p()), module, name.encode())
    if shared:
        driver.call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED, shared)
    return function


@functools.lru_cache(1024)
def _setup(stream: int, kernel: Kernel, blocks: Blocks, early: bool) -> tuple[object, c_void_p]:
    sizes = *blocks, kernel.threads, 1, 1, kernel.shared
    config = _Config(sizes, stream, ctypes.addressof(_MAY_START_EARLY), int(early))
    return byref(config), _function(kernel.name, kernel.binary, kernel.shared)


def _release(name: str, handle: c_void_p) -> None:
    with contextlib.suppress(RuntimeError):  # the device may be gone
        driver.call(name, handle)


class _Owned:
    def __init__(self, destroy: str) -> None:
        self.handle = c_void_p()
        weakref.finalize(self, _release, destroy, self.handle).atexit = False


class Stream:
    def __init__(self, device: driver.Device) -> None:
        self._overlaps = device.capability >= (9, 0)
        self._loaded: set[Kernel] = set()
        self._owned = _Owned("cuStreamDestroy_v2"), _Owned("cuEventDestroy_v2")
        self._stream, self._event = (owned.handle for owned in self._owned)
        # The driver copies a launch's arguments, so all launches pass them in the same place.
        self._arguments = (c_uint64 * _MOST_ARGUMENTS)()
        start = ctypes.addressof(self._arguments)
        self._pointers = (c_void_p * _MOST_ARGUMENTS)(*range(start, start + 8 * _MOST_ARGUMENTS, 8))
        driver.call("cuStreamCreate", byref(self._stream), _NON_BLOCKING)
        driver.call("cuEventCreate", byref(self._event), _NO_TIMING)

    def launch(self, launch: RawLaunch, early: bool = False) -> None:
        """With `early`, the kernel may start during the one before, up to its `await_inputs`."""
        layout = "".join(["f4x" if isinstance(x, float) else "q" for x in launch.arguments])
        struct.pack_into(layout, self._arguments, 0, *launch.arguments)
        config, function = _setup(self._stream.value, launch.kernel, launch.blocks, early)
        driver.queue("cuLaunchKernelEx", config, function, self._pointers, None)

    def capture(self, launches: Sequence[RawLaunch]) -> object:
        """Make a graph of launches that run in order."""
        kernels = {launch.kernel for launch in launches}
        compile_ahead(kernel for kernel in kernels if kernel not in self._loaded)
        self._loaded |= kernels
        for kernel in kernels:
            _function(kernel.name, kernel.binary, kernel.shared)
        graph, ready = _Owned("cuGraphDestroy"), _Owned("cuGraphExecDestroy")
        driver.call("cuStreamBeginCapture_v2", self._stream, _RELAXED_CAPTURE)
        try:
            for launch in launches:
                self.launch(launch, self._overlaps)
        finally:
            driver.call("cuStreamEndCapture", self._stream, byref(graph.handle))
        driver.call("cuGraphInstantiateWithFlags", byref(ready.handle), graph.handle, c_uint64(0))
        return ready

    def replay(self, graph: object) -> None:
        assert isinstance(graph, _Owned)
        driver.queue("cuGraphLaunch", graph.handle, self._stream)

    def upload(self, address: int, array: np.ndarray) -> None:
        """Queue a copy. The driver takes the bytes of an ordinary array before it returns."""
        source, size = array.tobytes(), c_size_t(array.nbytes)  # quicker than asking its address
        call = driver.queue if array.nbytes <= _QUEUED_BYTES else driver.call
        call("cuMemcpyHtoDAsync_v2", c_uint64(address), source, size, self._stream)

    def download(self, address: int, array: np.ndarray) -> None:
        """Wait for all that is queued, and fill `array`."""
        target, size = c_void_p(array.ctypes.data), c_size_t(array.nbytes)
        driver.call("cuMemcpyDtoHAsync_v2", target, c_uint64(address), size, self._stream)
        self.synchronize()

    def mark(self) -> None:
        driver.queue("cuEventRecord", self._event, self._stream)

    def wait_for_mark(self) -> None:
        driver.call("cuEventSynchronize", self._event)

    def synchronize(self) -> None:
        driver.call("cuStreamSynchronize", self._stream)
