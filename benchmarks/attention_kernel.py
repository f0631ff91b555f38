"""The fused attention kernels alone, with Llama 3.1 8B's shapes, against a device copy.

    python -m benchmarks.attention_kernel [--bits 4] [--metal] [--json FILE]

A time is the wall time of a pass over all layers, launches included, divided by the layers.
`--metal` times the Metal text: on a Mac's GPU, or compiled as CUDA.
"""

import argparse
import functools
import json
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import mlx.core as mx
import numpy as np

from kvmem_core.backends.cuda.group import CudaKernels
from kvmem_core.backends.interface import GroupKernels, Span
from kvmem_core.backends.metal.attention import FusedAttention
from kvmem_core.backends.portable.group import FEW_TOKENS, PortableKernels
from kvmem_core.cache.spec import PAGE, GroupSpec

LAYERS, HEADS, KV_HEADS, WIDTH = 32, 32, 8, 128

# The cached tokens of each sequence, and the new tokens of each.
CASES = {
    "decode 16 x 8K": ([8192] * 16, 1),
    "decode 16 of 1K to 16K": ([1024 * n for n in range(1, 17)], 1),
    "decode 1 x 4K": ([4096], 1),
    "decode 1 x 32K": ([32768], 1),
    "8 tokens on 32K": ([32768], 8),
    "32 tokens on 32K": ([32768], 32),
    "128 tokens on 32K": ([32768], 128),
    "256 tokens on 32K": ([32768], 256),
    "2048 tokens on none": ([0], 2048),
    "2048 tokens on 30K": ([30720], 2048),
}


def measure(build: Callable[[], object], repeats: int = 9) -> list[float]:
    """Seconds to evaluate what `build` returns, after two warm-ups."""
    seconds = []
    for _ in range(2 + repeats):
        arrays = build()
        start = time.perf_counter()
        mx.eval(arrays)
        seconds.append(time.perf_counter() - start)
    return seconds[2:]


def copy_bandwidth() -> float:
    """Bytes read and written in a second."""
    source = mx.random.normal((1 << 28,))

    def copies() -> mx.array:
        array = source
        for _ in range(16):
            array = -array
        return array

    return 32 * source.nbytes / statistics.median(measure(copies))


def random(tokens: int, heads: int) -> mx.array:
    return mx.random.normal((tokens, heads, WIDTH), mx.bfloat16)


def fill(kernels: GroupKernels, lengths: Sequence[int], count: int) -> list[Span]:
    """Give each sequence pages of random keys and values, in slots of its own."""
    spec, spans, used = kernels.spec, [], [1, 1]  # slot 0 of each pool is copied to the others
    for length in lengths:
        slots = []
        for page in range(-(-(length + count) // PAGE)):
            packed = page < length // PAGE and spec.is_packed(page)
            slots.append(used[1] if packed else ~used[0])
            used[packed] += 1
        spans.append(Span(length, count, np.array(slots, np.int32)))
    kernels.exact.resize(used[0])
    step = kernels.begin([Span(0, PAGE, np.array([~0], np.int32))])
    for layer in range(LAYERS):
        step.append(layer, random(PAGE, KV_HEADS), random(PAGE, KV_HEADS))
    kernels.exact.copy([0] * (used[0] - 1), range(1, used[0]))
    if spec.bits < 16:
        kernels.packed.resize(used[1])
        kernels.seal([0], [0])
        kernels.packed.copy([0] * (used[1] - 1), range(1, used[1]))
    return spans


def time_case(bits: int, metal: bool, lengths: Sequence[int], count: int) -> dict[str, float]:
    spec = GroupSpec(LAYERS, KV_HEADS, WIDTH, WIDTH, "bfloat16", bits)
    fused = functools.partial(FusedAttention, rows=HEADS // KV_HEADS)
    kernels = PortableKernels(spec, lambda _: fused) if metal else CudaKernels(spec)
    spans = fill(kernels, lengths, count)
    queries, keys, values = (random(count * len(spans), n) for n in (HEADS, KV_HEADS, KV_HEADS))

    def one_pass() -> list[mx.array]:
        step, x = kernels.begin(spans), queries
        for layer in range(LAYERS):
            step.append(layer, keys, values)
            # The CUDA kernels order their own launches.
            x = step.attend(layer, x if metal else queries, WIDTH**-0.5)
        return step.pending()

    seconds = measure(one_pass)
    median = statistics.median(seconds)
    # Of the open page, only the tokens in it are read.
    read = sum(spec.bytes_at(n) + count * spec.exact_bytes // PAGE for n in lengths)
    scores = sum(count * (length + (count + 1) / 2) for length in lengths)
    return {
        "layer_us": 1e6 * median / LAYERS,
        "fastest_us": 1e6 * min(seconds) / LAYERS,
        "slowest_us": 1e6 * max(seconds) / LAYERS,
        "bytes_per_second": read / median,
        "flops": 4 * scores * HEADS * WIDTH * LAYERS / median,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, choices=[4, 8, 16], default=4)
    parser.add_argument("--metal", action="store_true")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    if not (mx.cuda.is_available() or (options.metal and mx.metal.is_available())):
        parser.error("this needs an NVIDIA GPU and MLX's CUDA build, or a Mac and --metal")
    if options.metal and not mx.metal.is_available():
        from tests.metal import on_cuda

        mx.fast.metal_kernel = on_cuda.metal_kernel
    mx.set_cache_limit(4 << 30)

    device, copy = mx.device_info()["device_name"], copy_bandwidth()
    print(f"{device}, {options.bits} bits. A copy moves {copy / 1e9:.0f} GB/s.")
    print(f"{'':24}{'us a layer (range)':>26}{'GB/s':>7}{'of copy':>9}{'TFLOP/s':>9}")
    cases = {}
    for name, (lengths, count) in CASES.items():
        if options.metal and count > FEW_TOKENS:
            continue
        case = cases[name] = time_case(options.bits, options.metal, lengths, count)
        timing = f"{case['layer_us']:.1f} ({case['fastest_us']:.1f} to {case['slowest_us']:.1f})"
        rate, flops = case["bytes_per_second"], case["flops"]
        print(f"{name:24}{timing:>26}{rate / 1e9:7.0f}{rate / copy:9.2f}{flops / 1e12:9.0f}")
    if options.json:
        result = {"device": device, "bits": options.bits, "copy_bytes_per_second": copy}
        options.json.write_text(json.dumps({**result, "cases": cases}, indent=2))


if __name__ == "__main__":
    main()
