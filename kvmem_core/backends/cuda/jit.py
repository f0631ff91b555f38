"""Kernels from the sources in `src/`, each compiled when it is first needed."""

import hashlib
import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import resources

import mlx.core as mx

from kvmem_core.backends.cuda import nvrtc
from kvmem_core.backends.cuda.driver import Device
from kvmem_core.backends.shared.compiled import traced
from kvmem_core.cache.spec import GroupSpec

Constants = Mapping[str, int | mx.Dtype]
Blocks = tuple[int, int, int]
Launch = Callable[..., list[mx.array]]  # takes the input arrays

_C_TYPES = {mx.bfloat16: "struct BFloat16", mx.float16: "struct Float16", mx.float32: "float"}


def page_constants(spec: GroupSpec) -> Constants:
    return {
        "T": getattr(mx, spec.dtype),
        "KV_HEADS": spec.kv_heads,
        "KEY_DIM": spec.key_dim,
        "VALUE_DIM": spec.value_dim,
        "BITS": spec.bits,
        "WINDOW": spec.window or 0,
        "LATENT": int(spec.latent),
        "EXACT_BYTES": spec.exact_bytes // spec.layers,
        "PACKED_BYTES": spec.packed_bytes // spec.layers,
    }


@cache
def _read(name: str) -> str:
    return _with_includes((resources.files(__package__) / "src" / name).read_text())


def _with_includes(text: str) -> str:
    return re.sub(r'^#include "(.+)"$', lambda match: _read(match[1]), text, flags=re.MULTILINE)


class Kernel:
    """`src/<file>.cu`, or `text`. Its parameters are the inputs, the outputs and the scalars."""

    def __init__(
        self,
        device: Device,
        file: str,
        constants: Constants,
        *,
        threads: int = 256,
        resident: int = 1,
        shared: int = 0,
        macros: Mapping[str, str] | None = None,
        text: str | None = None,
    ) -> None:
        self._device, self.threads, self.shared = device, threads, shared
        lines = [
            f"constexpr int {key} = {value};"
            if isinstance(value, int)
            else f"using {key} = {_C_TYPES[value]};"
            for key, value in {**constants, "SHARED_BYTES": shared}.items()
        ]
        lines += [f"#define {key} {value}" for key, value in (macros or {}).items()]
        body = "\n".join([*lines, _with_includes(text) if text else _read(f"{file}.cu")])
        entry = f'extern "C" __global__ void __launch_bounds__({threads}, {resident})'
        # The name is also the key of the compiled file.
        self.name = f"kvmem_{file}_{hashlib.sha256((entry + body).encode()).hexdigest()[:16]}"
        self.source = f"#define KERNEL {entry} {self.name}\n{body}"

    @property
    def binary(self) -> bytes:
        return nvrtc.compiled(self.name, self.source, self._device.capability)

    def prepared(
        self,
        blocks: Blocks,
        shapes: Sequence[Sequence[int]],
        dtype: mx.Dtype,
        scalars: Sequence[int | float],
    ) -> Launch:
        """For launches that differ only in their arrays, and seldom in those arrays' shapes.

        MLX copies and hashes the binary for each call, but a compiled function does so once.
        """
        return traced(lambda *inputs: self(inputs, blocks, shapes, dtype, scalars))

    def __call__(
        self,
        inputs: Sequence[mx.array],
        blocks: Blocks,
        shapes: Sequence[Sequence[int]],
        dtype: mx.Dtype,
        scalars: Sequence[int | float] = (),
    ) -> list[mx.array]:
        return mx.fast.precompiled_cuda_kernel(
            name=self.name,
            compiled_source=self.binary,
            inputs=inputs,
            output_shapes=shapes,
            output_dtypes=[dtype] * len(shapes),
            scalars=scalars,
            grid=(blocks[0] * self.threads, blocks[1], blocks[2]),
            threadgroup=(self.threads, 1, 1),
            shared_memory=self.shared,
            ensure_row_contiguous=True,
        )


def compile_ahead(kernels: Iterable[Kernel]) -> None:
    """Start compiling on other threads, so that no request waits for each kernel in turn."""
    threads = ThreadPoolExecutor(os.cpu_count(), "kvmem-compile")
    for kernel in dict.fromkeys(kernels):
        threads.submit(operator.attrgetter("binary"), kernel)  # an error shows again at its launch
    threads.shutdown(wait=False)
