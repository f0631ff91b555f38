"""The backend for NVIDIA GPUs."""

import logging
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from kvmem_core.backends.backend import Backend, Switch
from kvmem_core.backends.cuda import driver, layers, pinned
from kvmem_core.backends.cuda.group import CudaKernels
from kvmem_core.backends.cuda.replay.replayer import GraphReplayer
from kvmem_core.backends.cuda.states import CudaStates
from kvmem_core.backends.weights import left_to_mlx
from kvmem_core.cache.spec import Field, GroupSpec
from kvmem_core.cache.storage import Allocate

log = logging.getLogger("kvmem")


class CudaBackend(Backend):
    name = "cuda"
    shortcuts = "weight products, and any experts or recurrent layers"
    lookahead = starts_early = replays = True
    spare_share = 1 / 256  # a resize takes as long as ten steps

    def allocator(self) -> Allocate:
        return pinned.arena().rows

    def kernels(self, spec: GroupSpec) -> CudaKernels:
        return CudaKernels(spec)

    def adopt(self, module: Any) -> Switch:
        switch = layers.accelerate(module, driver.current_device())
        if shapes := layers.leaves_quantized_weights(module):
            self.memo(f"first start {mx.__version__} {sorted(shapes)}", _explain_first_start)
        return switch

    def has_shortcuts(self, mixed: bool) -> bool:
        return True

    def states(self, fields: Sequence[Field]) -> CudaStates:
        return CudaStates(driver.current_device(), fields)

    def replayer(self, kernels: Sequence[Any]) -> GraphReplayer:
        return GraphReplayer(driver.current_device(), kernels)

    def slow_weights(self, module: Any) -> list[str]:
        return left_to_mlx(module, "_ours")


def _explain_first_start() -> str:
    log.warning(
        "MLX compiles its kernels for these quantized weights on first use, over a minute for "
        "each shape. They are kept, so later starts are quick."
    )
    return "explained"
