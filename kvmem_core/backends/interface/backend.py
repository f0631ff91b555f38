"""What the model and the engine ask of a device."""

import abc
import math
import platform
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

import mlx.core as mx

from kvmem_core.backends import device
from kvmem_core.backends.interface.attention import Array, GroupKernels
from kvmem_core.backends.interface.recurrence import States
from kvmem_core.backends.memory import usable
from kvmem_core.backends.memory.allowance import Resident
from kvmem_core.cache.spec import CacheSpec, Field, GroupSpec
from kvmem_core.cache.storage import Allocate, new_rows

# Runs the model, and returns its logits. It takes the tokens, their positions, and the passes:
# one `Pass` for each group of layers, followed by a `StatePass` if the model is recurrent.
Run = Callable[[Array, Any, Sequence[Any]], Array]

_FUSED_WIDTHS = (64, 80, 128)  # of the heads that MLX's fused attention takes on every GPU


@dataclass(frozen=True)
class Verdict:
    """The result of autotuning the decode for one shape of attention."""

    shape: str
    choice: str  # the method for a batch
    alone: str  # the method for one sequence
    problem: str | None  # why no fused kernel was chosen
    seconds: dict[str, list[float]]  # each correct method's time for a layer: alone, then batched
    file: str  # where it is stored


class Switch:
    """Turns a module's shortcuts on: the backend's kernels for operations other than attention.

    They do not suit all model code, so the probe decides.
    """

    shortcuts = False


class Source(NamedTuple):
    """Where weights come from."""

    folder: Path
    version: str  # changes with anything that could change them


class Replayer(Protocol):
    takes_chunks: bool  # whether it replays longer passes too, with kernels of their own

    @property
    def problem(self) -> str | None:
        """Why a pass could not be recorded, if one could not."""

    def prepare(self, run: Run) -> None:
        """Do now what would keep the first replay waiting."""

    def replay(
        self, run: Run, tokens: Array, positions: Array, passes: Sequence[Any], rows: list[int]
    ) -> Any:
        """Return the logits of `rows` from a recording of `run`, or None to run it as usual.

        `positions` is a NumPy array of int32, which a device may take as it is.
        """


class Backend(abc.ABC):
    """One engine's kernels and device policy. The defaults leave the model's arithmetic to MLX."""

    name: ClassVar[str]
    # What the shortcuts take over from MLX, for `kvmem doctor`.
    shortcuts = ""
    # Prompt tokens in one step: enough to keep the device busy.
    prefill_chunk: int
    # A shorter chunk for steps in which other agents decode, where a full one would stall them.
    chunk_beside_decodes: int | None = None
    # Past this length, attention takes most of a token's time, and those chunks shrink to match.
    long_context: float = math.inf
    # Whether to queue the next decode before this one's tokens are read.
    lookahead = False
    # Whether a short pass is submitted to the device while the host still builds it.
    starts_early = False
    # From this many tokens on, the host waits for a pass layer by layer, to bound its memory.
    paced_tokens = 256
    # Whether `replayer` returns one.
    replays = False
    # Whether a step's second pass may be built before its first is evaluated.
    overlaps_passes = True
    # Whether a `Pass` also takes a decode's arrays in the model's shape, `[T, heads, 1, dim]`.
    takes_rows = False
    # Whether latent attention is faster in its absorbed form for a prefill too.
    absorbs_chunks = False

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

    def adopt(self, module: Any, source: Source | None, wait: Callable[[], object]) -> Switch:
        """Read a lazy module's weights, and move its products to this backend, in place.

        With no `source`, keep nothing on disk. Another thread parses the tokenizer meanwhile, so
        `wait` for it before any long work that needs the GIL.
        """
        mx.eval(module)
        return Switch()

    def adopt_tower(self, module: Any) -> None:
        """Prepare a vision tower, whose weights are not quantized, to run on this backend."""
        return None

    def attend_all(self, queries: Array, keys: Array, values: Array, scale: float) -> Array:
        """Attend from each token to all, as a tower does. The arrays are `[tokens, heads, dim]`."""
        dim = queries.shape[-1]
        # Without a fused kernel MLX holds every score at once. Zeros change no score.
        width = next((width for width in _FUSED_WIDTHS if width >= dim), dim)
        padding = [(0, 0), (0, 0), (0, width - dim)]
        arrays = [mx.pad(x, padding).swapaxes(0, 1)[None] for x in (queries, keys, values)]
        output = mx.fast.scaled_dot_product_attention(*arrays, scale=scale)
        return output[0, ..., :dim].swapaxes(0, 1)

    def has_shortcuts(self, mixed: bool) -> bool:
        """Whether to try shortcuts on a route. A `mixed` one has decodes and chunks in a pass."""
        return False

    @abc.abstractmethod
    def states(self, fields: Sequence[Field]) -> States:
        """Make empty slots for recurrent states, for a model that runs with shortcuts."""

    def replayer(self, kernels: Sequence[Any]) -> Replayer | None:
        """Make a replayer. `kernels` has each group's, and then the `States` if there are any."""
        return None

    def discard_pass(self, kernels: Sequence[Any]) -> None:
        """Drop whatever a failed pass has left queued. `kernels` is as for `replayer`."""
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
