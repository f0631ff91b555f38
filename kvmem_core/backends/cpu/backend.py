"""The backend for Linux CPUs, where MLX's own build is too slow to serve a model."""

from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np

from kvmem_core.backends.cpu import target
from kvmem_core.backends.cpu.group import CpuKernels
from kvmem_core.backends.cpu.layers import accelerate
from kvmem_core.backends.cpu.memory import Arena
from kvmem_core.backends.cpu.replay.replayer import TapeReplayer
from kvmem_core.backends.cpu.saved import SavedPanels
from kvmem_core.backends.cpu.states import CpuStates
from kvmem_core.backends.interface import Array, Backend, Source, Span, Switch
from kvmem_core.backends.shared.weights import left_to_mlx
from kvmem_core.cache.spec import PAGE, Field, GroupSpec


class CpuBackend(Backend):
    """Its shortcut keeps activations in `HostArray`s, so that most never reach MLX."""

    name = "cpu"
    shortcuts = "any recurrent layers, and the operations between products"
    prefill_chunk = 256
    long_context = 4096
    replays = True
    absorbs_chunks = True  # a chunk is too short to repay expanding the whole context

    def identity(self) -> str:
        return f"{super().identity()}, {target.FEATURES}, Numba {numba.__version__}"

    def kernels(self, spec: GroupSpec) -> CpuKernels:
        return CpuKernels(spec)

    def adopt(self, module: Any, source: Source | None, wait: Callable[[], object]) -> Switch:
        """Weights are read a matrix at a time, or the model would be in memory twice."""
        saved = SavedPanels(*source) if source else None
        arena = Arena(saved.load() if saved else None)
        wait()
        switch = accelerate(module, arena)
        if saved and not arena.filled:
            saved.save(arena.parts)
        return switch

    def adopt_tower(self, module: Any) -> None:
        accelerate(module).shortcuts = True

    def attend_all(self, queries: Array, keys: Array, values: Array, scale: float) -> Array:
        tokens, kv_heads, dim = keys.shape
        kernels = CpuKernels(GroupSpec(1, kv_heads, dim, dim, "float32", 16))
        kernels.exact.resize(-(-tokens // PAGE))
        slots = ~np.arange(kernels.exact.capacity, dtype=np.int32)
        step = kernels.begin([Span(0, tokens, slots, both_ways=True)])
        step.append(0, keys, values)
        return step.attend(0, queries, scale)

    def has_shortcuts(self, mixed: bool) -> bool:
        return mixed

    def states(self, fields: Sequence[Field]) -> CpuStates:
        return CpuStates(fields)

    def slow_weights(self, module: Any) -> list[str]:
        return left_to_mlx(module, "_weights")

    def replayer(self, kernels: Sequence[Any]) -> TapeReplayer:
        return TapeReplayer(kernels)
