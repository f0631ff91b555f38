"""The CPU kernels among threads and processes, and on processors other than this one."""

import math
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

pytest.importorskip("numba")
if sys.platform != "linux":
    pytest.skip("the CPU kernels are for Linux", allow_module_level=True)

from kvmem_core.backends.cpu import elementwise
from kvmem_core.backends.cpu.matrix import Matrix
from kvmem_core.backends.cpu.memory import Arena
from kvmem_core.backends.memory.cgroup import cpu_quota

HERE = Path(__file__).parent


def python(*args, **environment):
    result = subprocess.run(
        [sys.executable, *args],
        env=os.environ | environment,
        cwd=HERE.parents[1],
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_callers_on_several_threads_get_their_own_results():
    rng = np.random.default_rng(0)
    matrix = Matrix(Arena(), mx.array(rng.standard_normal((640, 512))).astype(mx.bfloat16))
    inputs = [rng.standard_normal((rows, 512), np.float32) for rows in (1, 8, 20, 130)]
    expected = [np.asarray(matrix(x)) for x in inputs]

    def repeat(x, result):
        return all(np.array_equal(np.asarray(matrix(x)), result) for _ in range(300))

    with ThreadPoolExecutor(len(inputs)) as pool:
        assert all(pool.map(repeat, inputs, expected))


SCRIPT = """
import os, threading, numpy as np
from kvmem_core.backends.cpu import elementwise

def work():
    return elementwise.silu(np.full(500_000, 40, np.float32)).min()

thread = threading.Thread(target=work)
thread.start()
thread.join()
if not (child := os.fork()):
    os._exit(int(work()))
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), int(work()))
print(elementwise._gate.compiled.cache_hits)
"""


def test_a_process_with_more_threads_than_cores_forks_and_exits():
    elementwise.silu(np.ones(1, np.float32))  # so that the other process need not compile it
    assert python("-c", SCRIPT, KVMEM_CPU_THREADS="7").split() == ["40", "40", "1"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 processor")
def test_a_processor_with_no_vector_extensions():
    chosen = "(ragged and spec3) or (sealed and spec1) or (products and 4-128-65-896)"
    files = [str(HERE / f"test_cpu_{name}.py") for name in ("attention", "operations")]
    output = python("-m", "pytest", "-q", "-k", chosen, *files, NUMBA_CPU_NAME="generic")
    assert "3 passed" in output


@pytest.mark.parametrize(
    "files, expected",
    [
        ({}, math.inf),
        ({"cpu.max": "max 100000\n"}, math.inf),
        ({"a/cpu.max": "250000 100000\n", "a/b/cpu.max": "800000 100000\n"}, 2.5),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, math.inf),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
    ],
)
def test_the_tightest_quota_counts(tmp_path, files, expected):
    for name, text in {**files, "membership": "0::/a/b\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path, tmp_path / "membership") == expected
