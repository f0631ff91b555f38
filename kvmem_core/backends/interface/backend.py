"""What the model and the engine ask of a device."""

import abc
import platform
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Protocol

from kvmem_core.backends import device
from kvmem_core.backends.interface.attention import Array, GroupKernels, Verdict
from kvmem_core.backends.interface.recurrence import States
from kvmem_core.backends.memory import usable
from kvmem_core.backends.memory.allowance import Resident
from kvmem_core.cache.spec import CacheSpec, Field, GroupSpec
from kvmem_core.cache.storage import Allocate, new_rows

# Runs the model on tokens at positions, through each group's pass and then any `StatePass`.
Run = Callable[[Array, Any, Sequence[Any]], Array]


class Switch:
    """Turns an adopted module's shortcuts on. They do not suit all model code, so probe them."""

    shortcuts = False


class Replayer(Protocol):
    takes_chunks: bool  # whether it replays longer passes too, with kernels of their own

    @property
    def problem(self) -> str | None:
        """Why some pass could not be recorded."""

    def replay(
        self, run: Run, tokens: Array, positions: Array, passes: Sequence[Any], rows: list[int]
    ) -> Any:
        """Return some rows' logits from a recording of `run`, or None if there can be none.

        `positions` is a NumPy array of int32, which a device may take as it is.
        """


class Backend(abc.ABC):
    """One engine's kernels and device policy. The defaults leave the model's arithmetic to MLX."""

    name: ClassVar[str]
    prefill_chunk: int  # tokens: enough to keep the device busy
    chunk_beside_decodes: int | None = None  # a shorter one, if that would stall running replies
    shortcuts = ""  # what its switch takes over from MLX, for `kvmem doctor`
    lookahead = False  # whether to queue the next decode before this one's tokens are read
    starts_early = False  # whether a short pass goes to the device before it is fully built
    replays = False  # whether it has a `replayer`
    overlaps_passes = True  # whether a step's second pass may be built on an unevaluated first
    paced_tokens = 256  # from this length on, the host waits for a pass layer by layer
    takes_rows = False  # whether a pass also takes a decode's own `[T, heads, 1, dim]`
    absorbs_chunks = False  # whether a latent prefill is faster absorbed, as a decode is

    def __init__(self, requested: bool = False) -> None:
        self.requested = requested  # whether the user named this backend

    def identity(self) -> str:
        """Describe the machine and compilers, on which a kernel's being right may depend."""
        return f"{self.name} on {device.chip()}, {platform.platform()}"

    def usable_memory(self) -> usable.UsableMemory:
        """Measure the memory that weights and caches may take, and bound MLX's own use of it."""
        usable.limit_mlx()
        return usable.usable_memory()

    def spare_share(self, spec: CacheSpec, budget: int) -> float:
        """Return the share of the budget that each pool keeps spare, so that it seldom resizes."""
        return 0.0

    def wire(self, weights: Resident) -> None:
        """Keep the weights in physical memory, on a system that might page them out."""
        return None

    def allocator(self) -> Allocate:
        """Return the source of host memory for pages on their way to or from the pools."""
        return new_rows

    @abc.abstractmethod
    def kernels(self, spec: GroupSpec) -> GroupKernels:
        """Make empty page pools for one group of layers, with attention over them."""

    def adopt(self, module: Any) -> Switch:
        """Move an mlx-lm module's weight products to this backend, in place."""
        return Switch()

    def has_shortcuts(self, mixed: bool) -> bool:
        """Whether the switch is worth probing, on a route that mixes decodes and chunks or not."""
        return False

    @abc.abstractmethod
    def states(self, fields: Sequence[Field]) -> States:
        """Make empty slots for recurrent states, for a model that runs with shortcuts."""

    def replayer(self, kernels: Sequence[Any]) -> Replayer | None:
        """Make a recorder of short passes, over each group's kernels and then any `States`."""
        return None

    def discard_pass(self, kernels: Sequence[Any]) -> None:
        """Forget what a failed pass has left in each group's kernels, and in any `States`."""
        return None

    def plain_attention(self, kernels: Sequence[Any]) -> AbstractContextManager[None] | None:
        """Return a context in which these kernels leave attention to MLX, if they can."""
        return None

    def slow_weights(self, module: Any) -> list[str]:
        """Name the weight formats of an adopted module that this backend has no kernel for."""
        return []

    def slow_attention(self, spec: GroupSpec) -> str | None:
        """Say why this backend's attention kernel does not cover a group, if it does not."""
        return None

    def verdicts(self) -> list[Verdict]:
        """List the results of the trials that chose this engine's kernels."""
        return []
