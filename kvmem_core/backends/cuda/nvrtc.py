"""Compiles with the NVRTC that MLX has loaded, and keeps the results on disk.

`mx.fast.cuda_kernel` would compile each kernel again in every process, for seconds apiece.
"""

import contextlib
import ctypes
import hashlib
import os
import threading
import uuid
from functools import cache
from pathlib import Path

import platformdirs

_DIGEST_BYTES = 32

_Key = tuple[str, tuple[int, int]]
_binaries: dict[_Key, bytes] = {}
_locks: dict[_Key, threading.Lock] = {}  # one for each kernel, so that others compile meanwhile


@cache
def _library() -> ctypes.CDLL:
    for major in (13, 12):
        with contextlib.suppress(OSError):
            return ctypes.CDLL(f"libnvrtc.so.{major}", os.RTLD_NOLOAD)
    raise RuntimeError("MLX has not loaded NVRTC 12 or 13; set KVMEM_KERNELS=portable")


def version() -> str:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


def compiled(name: str, source: str, capability: tuple[int, int]) -> bytes:
    """Return a kernel's binary, which is compiled only once. `name` must change with `source`."""
    key = name, capability
    with _locks.setdefault(key, threading.Lock()):
        if key not in _binaries:
            _binaries[key] = _from_disk_or_compiled(name, source, capability)
        return _binaries[key]


def _from_disk_or_compiled(name: str, source: str, capability: tuple[int, int]) -> bytes:
    architecture = "sm_90a" if capability == (9, 0) else "sm_{}{}".format(*capability)
    folder = os.environ.get("MLX_PTX_CACHE_DIR") or platformdirs.user_cache_path("kvmem-kernels")
    path = Path(folder, f"{name}.{architecture}.nvrtc{version()}")
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    binary = _compile(name, source, architecture)
    with contextlib.suppress(OSError):  # without a folder to write in, only the next start suffers
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(uuid.uuid4().hex)
        partial.write_bytes(hashlib.sha256(binary).digest() + binary)
        partial.replace(path)
    return binary


def _compile(name: str, source: str, architecture: str) -> bytes:
    library, program = _library(), ctypes.c_void_p()

    def result(kind: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(library, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(library, f"nvrtcGet{kind}")(program, buffer)
        return buffer.raw

    library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), None, 0, None, None)
    try:
        options = (ctypes.c_char_p * 2)(b"-std=c++17", f"-arch={architecture}".encode())
        if library.nvrtcCompileProgram(program, len(options), options):
            log = result("ProgramLog").decode(errors="replace")
            raise RuntimeError(f"{name} does not compile for {architecture}:\n{log}")
        return result("CUBIN")
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))
