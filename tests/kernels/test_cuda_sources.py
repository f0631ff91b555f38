"""The CUDA sources compile, which needs no GPU."""

import shutil
import subprocess

import mlx.core as mx
import pytest

from kvmem_core.backends.cuda.driver import Device
from kvmem_core.backends.cuda.formats import Format
from kvmem_core.backends.cuda.group import page_kernel
from kvmem_core.backends.cuda.jit import Kernel
from kvmem_core.backends.cuda.matmul import command, matmul_kernel, shares_kernel, tiling_for
from kvmem_core.backends.cuda.paged import PagedAttention
from kvmem_core.backends.cuda.prefill import PrefillAttention
from kvmem_core.cache.spec import GroupSpec

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")

SPEC = GroupSpec(1, 2, 64, 64, "bfloat16", 4, window=128)


def compile_together(kernels, architecture, folder):
    """One unit with a namespace for each kernel: most of nvcc's time goes into CUDA's headers."""
    source = folder / "kernels.cu"
    units = [f"namespace in_{k.name} {{\n{k.source}}}\n#undef KERNEL\n" for k in kernels]
    source.write_text("".join(units))
    command = ["nvcc", "-std=c++17", "-cubin", f"-arch={architecture}", "-Xptxas=-v", source]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Compiling entry function") == len(kernels)
    return result.stderr


def test_hopper_kernels_compile_and_keep_their_products_asynchronous(tmp_path):
    prefill = PrefillAttention(SPEC, Device((9, 0), 132, 228 * 1024, mma=True, wgmma=True), 4)
    report = compile_together([prefill.unpack, prefill.kernel], "sm_90a", tmp_path)
    assert "serialized" not in report


def test_the_other_kernels_compile_for_ampere(tmp_path):
    device = Device((8, 6), 82, 100 * 1024, mma=True, wgmma=False)
    prefill = PrefillAttention(SPEC, device, 4)
    paged = PagedAttention(SPEC, device, 4)
    kernels = [paged.kernel, paged.merge, prefill.kernel, prefill.unpack]
    kernels += [page_kernel(device, f, SPEC, mx.float32) for f in ("append", "seal", "gather")]
    kernels += [Kernel(device, file, {}) for file in ("locate", "move")]
    compile_together(kernels, "sm_86", tmp_path)


@pytest.mark.parametrize("dtype, group, count", [(mx.bfloat16, 64, 3), (mx.float16, 0, 1)])
def test_the_weight_products_compile_for_ampere(tmp_path, dtype, group, count):
    device = Device((8, 6), 82, 100 * 1024, mma=True, wgmma=False)
    form, outputs = Format(dtype, 4096, group), (4096,) * count
    kernels = [command(device, form, outputs, tokens, 0).kernel for tokens in (1, 256)]
    experts = matmul_kernel(device, form, count, tiling_for(device, form, outputs, 8, 8), True)
    compile_together([*kernels, experts, shares_kernel(device, form, count)], "sm_86", tmp_path)
