"""The backend for NVIDIA GPUs."""

import logging
from typing import Any

import mlx.core as mx

from kvmem_core.backends.backend import Backend, Switch
from kvmem_core.backends.cuda import driver, layers
from kvmem_core.backends.cuda.group import CudaKernels
from kvmem_core.cache.spec import GroupSpec

log = logging.getLogger("kvmem")


class CudaBackend(Backend):
    """Its shortcut is our own weight product for short passes."""

    name = "cuda"
    lookahead = starts_early = True

    def kernels(self, spec: GroupSpec) -> CudaKernels:
        return CudaKernels(spec)

    def adopt(self, module: Any) -> Switch:
        switch = layers.accelerate(module, driver.current_device())
        if shapes := layers.leaves_quantized_weights(module):
            self.memo(f"first start {mx.__version__} {sorted(shapes)}", _explain_first_start)
        return switch

    def has_shortcuts(self, mixed: bool) -> bool:
        return True


def _explain_first_start() -> str:
    log.warning(
        "MLX compiles its kernels for these quantized weights on first use, over a minute for "
        "each shape. They are kept, so later starts are quick."
    )
    return "explained"
