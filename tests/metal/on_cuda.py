"""Running the same Metal text on an NVIDIA GPU, for real concurrency and large pools.

It says nothing of Apple's compiler, or of a Mac's speed.
"""

import hashlib
import re

import mlx.core as mx

from kvmem_core.backends.cuda import driver, nvrtc
from tests.metal.checker import HERE, THREADGROUP_ARRAY, generated_source

_real_metal_kernel = mx.fast.metal_kernel


def translate(source, name):
    """Turn MLX's generated text into CUDA. Returns it, and the name of its entry point."""
    entry = f"metal_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    source = re.sub(r"//.*|template \[\[host_name.*", "", source)
    source = re.sub(r",\n  uint3? (\w+) \[\[\1\]\]| \[\[buffer\(\d+\)\]\]", "", source)
    source = re.sub(r"\b(device|constant|thread) ", "", source)
    source = THREADGROUP_ARRAY.sub(r"__shared__ __align__(16) \1 \2\3;", source)
    source = source.replace("clang loop unroll(full)", "unroll")
    parameters = re.search(r"\[\[kernel\]\] void \w+\((.*?)\) \{", source, re.S)[1]
    arguments = ", ".join(re.findall(r"\* (\w+)", parameters))
    source = source.replace("[[kernel]]", "METAL_FUNC")
    parameters = parameters.replace("* ", "* __restrict__ ")
    wrapper = f'extern "C" __global__ void {entry}({parameters}) {{ {name}({arguments}); }}'
    return "\n".join([(HERE / "prelude.cuh").read_text(), source, wrapper]), entry


def metal_kernel(**definition):
    """Stand in for `mx.fast.metal_kernel`."""
    kernel, binaries = _real_metal_kernel(**definition), {}

    def call(*, inputs, template, **options):
        key = repr(template), *((x.dtype, x.size < 8) for x in inputs)
        if key not in binaries:
            source, entry = translate(
                *generated_source(kernel, inputs, template=template, **options)
            )
            binaries[key] = entry, nvrtc.compiled(entry, source, driver.current_device().capability)
        entry, binary = binaries[key]
        return mx.fast.precompiled_cuda_kernel(
            name=entry,
            compiled_source=binary,
            inputs=inputs,
            scalars=[],
            ensure_row_contiguous=True,
            **options,
        )

    return call
