"""The checker and the emulator themselves: right on MLX's own kernel, and not on planted faults."""

import re
import shutil
import subprocess

import mlx.core as mx
import numpy as np
import pytest

from kvmem_core.backends.interface import to_numpy
from kvmem_core.backends.metal import attention
from kvmem_core.backends.portable.tuning import decodes
from tests.kernels.cases import LLAMA
from tests.metal import emulator, on_cuda
from tests.metal.checker import KERNELS, KernelError, check, generated_source
from tests.metal.test_attention import fused

TYPES = {"float": mx.float32, "float16_t": mx.float16, "bfloat16_t": mx.bfloat16}
BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
# A kernel's body, with anything for its header after the `|`, and what the refusal says.
MISTAKES = {
    "const device float* p = small;": "cannot initialize",
    "const constant float* p = large;": "cannot initialize",
    "helper(large);": "no matching function",
    "threadgroup float s[4]; device float* p = s;": "cannot initialize",
    "float x = *(thread const float*)large;": "cast between address spaces",
    "float a[2]; float* p = a;": "without an address space",
    "large[0] = 1;": "not assignable|read-only",
    "out[0] = large[0];": "implicit conversion to bfloat",
    "out[0] += large[0];": "implicit conversion to bfloat",
    "out[0] = simd_shuffle(out[0], 1);": "no matching function",
    "int x = max(1, thread_position_in_grid.x);": "no matching function",
    "double x = 1;": "double",
    "auto f = [](int x) { return x; };": "lambda",
    "float x = expf(1.0f);": "undeclared",
    "float a[thread_position_in_grid.x];": "variable length",
    "static int x = 0;": "static variable",
    "int half = 1;": "reserved word",
    "// \u00d7": "ASCII",
    "threadgroup_barrier(mem_flags::mem_none);": "does not order",
    "|constexpr int N = 4;": "program-scope",
    "|void f() { threadgroup float s[4]; }": "outside the kernel",
    "|template <typename T> T ceildiv(T a, T b) { return a; }": "utils.h",
}


def source_of(text):
    body, _, header = text.partition("|")
    header = f"void helper(const thread float* p) {{}}\n{header}\n"
    kernel = mx.fast.metal_kernel("t", ["small", "large"], ["out"], body, header)
    launch = {"grid": (32, 1, 1), "threadgroup": (32, 1, 1), "template": [("T", mx.bfloat16)]}
    launch |= {"output_shapes": [(8,)], "output_dtypes": [mx.bfloat16]}
    return generated_source(kernel, [mx.zeros(7), mx.zeros(8)], **launch)[0]


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_checker_refuses(clang, mistake):
    with pytest.raises(KernelError, match=MISTAKES[mistake]):
        check(source_of(mistake))


def test_the_checker_accepts_right_address_spaces(clang):
    body = "auto p = small + 1; const device float4* v = (const device float4*)large; float a[2];"
    check(source_of(f"{body} helper(a); out[0] = T(p[0] + v[0].x + N);|constant int N = 4;"))


def shipped():
    return (KERNELS / "sdpa_vector.h").read_text()


def shipped_error(source, kind="float", tokens=70, heads=2, width=64):
    """Run MLX's own decode kernel, and return its distance from NumPy."""
    random = np.random.default_rng(0)
    shapes = (heads, width), (tokens, width), (tokens, width)
    q, k, v = (mx.array(random.normal(size=shape)).astype(TYPES[kind]) for shape in shapes)
    strides = np.uint64([tokens * width, width] * 2)
    numbers = [np.int32(heads), np.int32(tokens), *strides, np.float32(width**-0.5)]
    buffers = [*map(emulator.to_bytes, (q, k, v)), b"\xff" * q.nbytes]
    buffers += [*(number.tobytes() for number in numbers), *[bytes(8)] * 7]
    program = emulator.build(source, f"sdpa_vector<{kind}, {width}>")
    out = emulator.launch(program, buffers, (heads * 1024, 1, 1), (1024, 1, 1))[3]
    q, k, v, out = map(to_numpy, (q, k, v, emulator.from_bytes(out, q.shape, q.dtype)))
    weights = np.exp(q @ k.T * width**-0.5)
    expected = weights / weights.sum(1, keepdims=True) @ v
    return np.linalg.norm(out - expected) / np.linalg.norm(expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind, limit", [("float", 1e-6), ("bfloat16_t", 4e-3)])
def test_mlxs_own_kernel_is_accepted_and_right(clang, kind, limit):
    constants = re.sub(r" \[\[function_constant\(\d+\)\]\];", " = 0;", shipped())
    instance = f"template decltype(sdpa_vector<{kind}, 64>) sdpa_vector<{kind}, 64>;"
    check(constants.encode("ascii", "ignore").decode() + instance)
    assert shipped_error(shipped(), kind) < limit


@pytest.mark.slow
@pytest.mark.parametrize(
    "old, new, found",
    [
        ("i < hi; i += BN", "i <= hi; i += BN", "AddressSanitizer"),
        ("U max_scores[BN]", "U max_scores[BN - 1]", "out of bounds"),
        (BARRIER, "", "race|unwritten"),
        (BARRIER, f"if (simd_gid) {BARRIER}", "barrier|unwritten"),
        ("U outputs[BN * BD]", "U outputs[BN * BD * 9]", "32 KB"),
    ],
)
def test_the_emulator_finds_faults_planted_in_mlxs_kernel(clang, old, new, found):
    assert old in shipped()
    with pytest.raises(KernelError, match=found):
        shipped_error(shipped().replace(old, new, 1))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_text_compiles_as_cuda_without_spilling(monkeypatch, tmp_path):
    reports = []

    def compiling(kernel):
        def call(*, inputs, **options):
            source, _ = on_cuda.translate(*generated_source(kernel, inputs, **options))
            (tmp_path / "kernel.cu").write_text(source)
            command = ["nvcc", "-cubin", "-arch=sm_90", "-Xptxas=-v", "kernel.cu"]
            reports.append(subprocess.run(command, cwd=tmp_path, capture_output=True, text=True))
            return [mx.zeros(options["output_shapes"][0], options["output_dtypes"][0])]

        return call

    real = attention._kernels(attention.sources())
    monkeypatch.setattr(attention, "_kernels", lambda _: map(compiling, real))
    kernels = fused(LLAMA)
    kernels.begin(decodes(kernels, [200])).attend(0, mx.zeros((1, 32, 128), mx.bfloat16), 1.0)
    assert len(reports) == 2
    for report in reports:
        assert report.returncode == 0 and " 0 bytes spill stores" in report.stderr, report.stderr
