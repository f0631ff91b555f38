"""The backend for NVIDIA GPUs."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mlx.core as mx

from kvmem_core.backends.cuda import driver, layers, linear, nvrtc, paged, pinned
from kvmem_core.backends.cuda.group import CudaKernels
from kvmem_core.backends.cuda.replay.replayer import GraphReplayer
from kvmem_core.backends.cuda.states import CudaStates
from kvmem_core.backends.interface import Backend, Source, Switch
from kvmem_core.backends.memory import usable
from kvmem_core.backends.shared.weights import left_to_mlx
from kvmem_core.cache.spec import CacheSpec, Field, GroupSpec
from kvmem_core.cache.storage import Allocate

log = logging.getLogger("kvmem")


class CudaBackend(Backend):
    name = "cuda"
    shortcuts = "weight products, and any experts or recurrent layers"
    prefill_chunk = 2048
    paced_tokens = linear.MAX_TOKENS + 1  # such a pass dequantizes each matrix
    lookahead = starts_early = replays = True

    def identity(self) -> str:
        return f"{super().identity()}, {driver.current_device()}, NVRTC {nvrtc.version()}"

    def usable_memory(self) -> usable.UsableMemory:
        integrated = driver.current_device().integrated
        usable.limit_mlx(integrated)
        return usable.usable_memory(integrated)

    def spare_share(self, spec: CacheSpec, budget: int) -> float:
        return 1 / 256  # a resize takes as long as ten steps

    def allocator(self) -> Allocate:
        return pinned.arena().rows

    def kernels(self, spec: GroupSpec) -> CudaKernels:
        return CudaKernels(spec)

    def adopt(self, module: Any, source: Source | None, wait: Callable[[], object]) -> Switch:
        mx.eval(module)
        switch = layers.accelerate(module, driver.current_device())
        if layers.leaves_quantized_weights(module):
            log.warning(
                "kvmem has no kernel for some of these quantized weights. MLX compiles its own on "
                "first use, which takes over a minute for each shape, and keeps them for later."
            )
        return switch

    def has_shortcuts(self, mixed: bool) -> bool:
        return True

    def states(self, fields: Sequence[Field]) -> CudaStates:
        return CudaStates(driver.current_device(), fields)

    def replayer(self, kernels: Sequence[Any]) -> GraphReplayer:
        return GraphReplayer(driver.current_device(), kernels)

    def discard_pass(self, kernels: Sequence[Any]) -> None:
        mx.synchronize()  # the launches before the refused one may still write to the pools
        for each in kernels:
            if isinstance(each, CudaKernels | CudaStates):
                each.chain.discard()

    @contextlib.contextmanager
    def plain_attention(self, kernels: Sequence[CudaKernels]) -> Iterator[None]:
        fused = [each for each in kernels if each.fused]
        for each in fused:
            each.fused = False
        try:
            yield
        finally:
            for each in fused:
                each.fused = True

    def slow_attention(self, spec: GroupSpec) -> str | None:
        device = driver.current_device()
        if paged.supports(spec, device):
            return None
        if not device.mma:
            return "the CUDA kernels need an Ampere GPU (RTX 30) or later"
        return "the CUDA kernels need plain 16-bit heads, of a multiple of 16 up to 256"

    def slow_weights(self, module: Any) -> list[str]:
        return left_to_mlx(module, "_ours")
