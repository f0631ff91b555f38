"""Running Metal kernels on x86-64 Linux, with clang's sanitizers and a race detector.

`metal_stdlib` stands in for Apple's header, and `runtime.cpp` runs each thread as a fiber.
"""

import functools
import hashlib
import math
import os
import platform
import re
import shutil
import tempfile
from pathlib import Path

import mlx.core as mx
import numpy as np

from tests.metal.checker import (
    CLANG,
    FLAGS,
    HERE,
    THREADGROUP_ARRAY,
    KernelError,
    check,
    generated_source,
    run,
    translation_unit,
)

BUILDS = HERE / "__pycache__" / "emulator"
_SANITIZE = [
    "-O1",
    "-fsanitize=address,bounds,alignment,shift,signed-integer-overflow,integer-divide-by-zero",
    "-fsanitize-coverage=func,trace-loads,trace-stores",  # feeds the race detector
    "-fno-sanitize-recover=all",
]
_XYZ = "uint3{{i.{0}[0], i.{0}[1], i.{0}[2]}}".format
_ATTRIBUTES = {
    "threadgroup_position_in_grid": _XYZ("group"),
    "threadgroups_per_grid": _XYZ("groups"),
    "thread_position_in_threadgroup": _XYZ("local"),
    "threads_per_threadgroup": _XYZ("size"),
    "thread_position_in_grid": f"{_XYZ('group')} * {_XYZ('size')} + {_XYZ('local')}",
    "thread_index_in_threadgroup": "i.index",
    "thread_index_in_simdgroup": "i.index % 32",
    "simdgroup_index_in_threadgroup": "i.index / 32",
}
_ENTRY = """
struct Pointer {{ void* p; template <class T> operator T*() {{ return (T*)p; }} }};
struct Reference {{ void* p; template <class T> operator const T&() {{ return *(T*)p; }} }};
void emu_entry() {{ using namespace msl; auto& i = *emu::ids; {}({}); }}
"""
_real_metal_kernel = mx.fast.metal_kernel


@functools.cache
def missing():
    """Say what this machine lacks to run the emulator, or return None."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "the emulator needs x86-64 Linux"
    if not shutil.which(CLANG) or int(run([CLANG, "-dumpversion"]).split(".")[0]) < 17:
        return "the emulator needs clang++ 17 or later, on PATH or in CLANGXX"
    return None


def build(source, name, sanitize=True):
    """Compile the kernel `name`, which may have template arguments, into an executable."""
    parameters = re.search(rf"void {name.split('<')[0]}\((.*?\]\])\) {{", source, re.S)[1]
    arguments = []
    for kind, what, index in re.findall(r"(.*?)\[\[(\w+)(?:\((\d+)\))?.*?\]\]", parameters, re.S):
        buffer = f"{'Reference' if '&' in kind else 'Pointer'}{{emu::buffer({index})}}"
        arguments.append(buffer if what == "buffer" else _ATTRIBUTES[what])
    watched = THREADGROUP_ARRAY.sub(r"static \1 \2\3; emu::shared(&\2, sizeof \2);", source)
    if not sanitize:  # unrolling is most of a build's time
        watched = re.sub(r'_Pragma\("clang loop.*?"\)', "", watched)
    runtime = _compiled((HERE / "runtime.cpp").read_text(), "-O2", "-w", "-c")
    unit = translation_unit(watched) + _ENTRY.format(name, ", ".join(arguments))
    options = _SANITIZE if sanitize else ["-O1"]
    return _compiled(unit, *FLAGS, *options, "-mf16c", "-ftrivial-auto-var-init=pattern", runtime)


def _compiled(text, *options):
    key = repr((text, options, (HERE / "metal_stdlib").read_text(), shutil.which(CLANG)))
    path = BUILDS / hashlib.sha256(key.encode()).hexdigest()[:32]
    if not path.exists():
        BUILDS.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        run([CLANG, *options, "-xc++", "-", "-o", partial], text)
        partial.rename(path)
    return path


def launch(program, buffers, grid, group, orders=(0, 1)):
    """Run the threads forward and in reverse, and return each buffer's bytes afterwards."""
    groups = [threads // size for threads, size in zip(grid, group, strict=True)]
    if math.prod(group) % 32 or math.prod(groups) * math.prod(group) != math.prod(grid):
        raise KernelError("only whole threadgroups of whole simdgroups are emulated")
    results = []
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(index)) for index in range(len(buffers))]
        for order in orders:
            for file, data in zip(files, buffers, strict=True):
                file.write_bytes(data)
            run([program, *map(str, (order, *groups, *group)), *files])
            results.append([file.read_bytes() for file in files])
    if results[0] != results[-1]:
        raise KernelError("race: the result depends on the order of the threads")
    return results[0]


def to_bytes(array):
    return np.array(array.reshape(-1).view(mx.uint8)).tobytes()


def from_bytes(data, shape, dtype):
    return mx.array(np.frombuffer(data, np.uint8)).view(dtype).reshape(shape)


def metal_kernel(sanitize=False, **definition):
    """Stand in for `mx.fast.metal_kernel`. It is eager, and has no atomics or `x_shape`."""
    kernel = _real_metal_kernel(**definition)

    def call(*, inputs, **options):
        source, name = generated_source(kernel, inputs, **options)
        check(source)
        outputs = list(zip(options["output_shapes"], options["output_dtypes"], strict=True))
        before = [to_bytes(array) for array in inputs]
        nans = [b"\xff" * (math.prod(shape) * dtype.size) for shape, dtype in outputs]
        shape = options["grid"], options["threadgroup"], (0, 1) if sanitize else (0,)
        after = launch(build(source, name, sanitize), before + nans, *shape)
        if after[: len(inputs)] != before:
            raise KernelError("an input was written")
        written = zip(after[len(inputs) :], outputs, strict=True)
        return [from_bytes(data, *output) for data, output in written]

    return call
