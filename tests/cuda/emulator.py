"""Runs the CUDA backend with no GPU: its kernels are compiled for the host, and run at once.

It checks arithmetic, indexing and the host's side. It says nothing of concurrency or of speed.
"""

import ctypes
import functools
import hashlib
import os
import re
import tempfile
import threading
from pathlib import Path

import mlx.core as mx
import numpy as np

from kvmem_core.backends.cuda import driver, nvrtc, stream
from kvmem_core.backends.cuda.jit import Kernel
from kvmem_core.backends.cuda.replay.replayer import GraphReplayer
from tests.metal.checker import CLANG, run

HERE = Path(__file__).parent
BUILDS = Path(tempfile.gettempdir(), f"kvmem-cuda-emulator-{os.getuid()}")
DEVICE = driver.Device((8, 6), 4, 100 * 1024, mma=True, wgmma=False)

_ASM = re.compile(r'asm(?: volatile)?\(\s*"([\w.]+)(.*?)\);(?=\s*(?:\}|//|$))', re.S | re.M)
_MMA = "ptx::mma<BF16>(c[0], c[1], c[2], c[3], a.x, a.y, a.z, a.w, b0, b1);"
_ENTRY = """
extern "C" void launch(const int64_t* words, const unsigned* sizes) {{
  emu::run([](const int64_t* words) {{ unpack_and_call({}, words); }}, words, sizes);
}}
"""
_one_at_a_time = threading.Lock()


def _as_call(statement):
    operands = re.findall(r'"[=+]?[rfhl]"\(((?:[^()]|\([^()]*\))*)\)', statement[2])
    return f"ptx::{statement[1].replace('.', '_')}({', '.join(operands)});"


@functools.cache
def _library(source, name):
    source = re.sub(r'#define MMA.*?else MMA\("f16"\);', _MMA, source, flags=re.S)
    source = re.sub(r"extern __shared__ .* memory\[\];", "u8* memory = emu::dynamic;", source)
    source = source.replace("u64(x) % 16", "u64(x) % 8")  # as far as the host's arrays are aligned
    text = f'#include "runtime.cpp"\n{_ASM.sub(_as_call, source)}{_ENTRY.format(name)}'
    support = b"".join(
        (HERE / file).read_bytes() for file in ("runtime.cpp", "cuda.h", "emulator.py")
    )
    path = BUILDS / f"{hashlib.sha256(text.encode() + support).hexdigest()[:32]}.so"
    if not path.exists():
        BUILDS.mkdir(exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        options = "-std=c++17 -O1 -w -fPIC -mf16c -mfma -fno-strict-aliasing -fno-unroll-loops"
        options += " -Wno-c++11-narrowing -fno-threadsafe-statics -S -o - -xc++ -"
        code = run([CLANG, f"-I{HERE}", *options.split()], text.replace('_Pragma("unroll")', ""))
        # MLX's arrays on the host are aligned to eight bytes only.
        code = code.replace("vmovap", "vmovup").replace("vmovdqa", "vmovdqu")
        run([CLANG, "-shared", "-Wl,-Bsymbolic", "-xassembler", "-", "-o", partial], code)
        partial.rename(path)
    return ctypes.CDLL(str(path))


def _launch(kernel, blocks, arguments):
    words = [np.float32(x).view(np.uint32) if isinstance(x, float) else x for x in arguments]
    words, sizes = (
        np.array(words, np.int64),
        np.array([*blocks, kernel.threads, kernel.shared], "u4"),
    )
    with _one_at_a_time:
        _library(kernel.source, kernel.name).launch(words.ctypes, sizes.ctypes)


def _call(kernel, inputs, blocks, shapes, dtype, scalars=()):
    outputs = [mx.full((int(np.prod(shape)) * dtype.size,), 255, mx.uint8) for shape in shapes]
    arrays = [mx.contiguous(x.reshape(-1)).view(mx.uint8) for x in inputs] + outputs
    mx.eval(arrays)
    _launch(kernel, blocks, [*(np.asarray(x).ctypes.data for x in arrays), *scalars])
    return [x.view(dtype).reshape(shape) for x, shape in zip(outputs, shapes, strict=True)]


def _prepared(kernel, *launch):
    return lambda *inputs: _call(kernel, inputs, *launch)


class _Stream:
    def __init__(self, device):
        self.mark = self.wait_for_mark = self.synchronize = lambda: None
        self.capture = list

    def launch(self, launch):
        _launch(*launch)

    def replay(self, graph):
        for launch in graph:
            _launch(*launch)

    def upload(self, address, array):
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def download(self, address, array):
        ctypes.memmove(array.ctypes.data, address, array.nbytes)


def _gather_mm(x, weights, *indices, stock=mx.gather_mm, **options):
    """MLX's CPU build has it in float32 only."""
    return stock(x.astype(mx.float32), weights, *indices, **options).astype(x.dtype)


def install(monkeypatch):
    monkeypatch.setattr(mx, "gather_mm", _gather_mm)
    monkeypatch.setattr(Kernel, "__call__", _call)
    monkeypatch.setattr(Kernel, "prepared", _prepared)
    monkeypatch.setattr(nvrtc, "version", lambda: "none")
    monkeypatch.setattr(GraphReplayer, "takes_chunks", False)  # that probe takes seconds here
    monkeypatch.setattr(stream, "Stream", _Stream)
    monkeypatch.setattr(driver, "current_device", lambda: DEVICE)
    monkeypatch.setattr(driver, "pinned_bytes", lambda size: np.zeros(size, np.uint8))
