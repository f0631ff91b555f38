"""The processor that kernels are compiled for, and how much of it this process may use."""

import os
import platform
from pathlib import Path

from numba.core import codegen, config

from kvmem_core.backends.memory.cgroup import cpu_quota

MACHINE = platform.machine()
FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_ENABLED = {name[1:] for name in FEATURES.split(",") if name.startswith("+")}

AVX512 = "avx512f" in _ENABLED
NATIVE_HALF = MACHINE == "aarch64" or "f16c" in _ENABLED
# Processors with AMX run the vector bfloat16 product no faster than float32 arithmetic.
BFLOAT_DOT = AVX512 and "avx512bf16" in _ENABLED and "amx-bf16" not in _ENABLED
INTEGER_DOT = AVX512 and "avx512vnni" in _ENABLED

MAX_THREADS = 32


def thread_count() -> int:
    """One thread for each physical core within the affinity mask and the cgroup's quota."""
    asked = os.environ.get("KVMEM_CPU_THREADS", "")
    if asked.isdecimal() and int(asked) > 0:
        return min(int(asked), MAX_THREADS)
    cores = {_siblings(cpu) for cpu in os.sched_getaffinity(0)}
    return max(1, int(min(len(cores), cpu_quota(), MAX_THREADS)))


def _siblings(cpu: int) -> str:
    try:
        return Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)
