"""The backend that needs nothing but MLX's own operations."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from kvmem_core.backends import device
from kvmem_core.backends.interface import Backend, Source, Switch, Verdict
from kvmem_core.backends.memory import wiring
from kvmem_core.backends.memory.allowance import Resident
from kvmem_core.backends.portable.group import METHODS, PortableKernels
from kvmem_core.backends.portable.pools import Method, Queries
from kvmem_core.backends.portable.tuning import Candidates, decide
from kvmem_core.backends.shared.rope import widen_narrow_rope
from kvmem_core.backends.shared.states import ArrayStates
from kvmem_core.cache.spec import CacheSpec, Field, GroupSpec

_SPARE_PAGES = 8  # unquantized ones: an ordinary turn fits in them


class PortableBackend(Backend):
    name = "portable"
    takes_rows = True  # since each reshape costs the host as much as a small launch
    overlaps_passes = False  # the second would copy the pool that the first has yet to read

    def __init__(self, requested: bool = False) -> None:
        super().__init__(requested)
        kind = device.kind()
        self.prefill_chunk = 256 if kind == "cpu" else 2048
        self.chunk_beside_decodes = 512 if kind == "metal" else None
        self.lookahead = self.starts_early = kind != "cpu"
        self._verdicts: dict[tuple[GroupSpec, Queries], Verdict] = {}

    def kernels(self, spec: GroupSpec) -> PortableKernels:
        return PortableKernels(spec, functools.partial(self._choose, spec))

    def adopt(self, module: Any, source: Source | None, wait: Callable[[], object]) -> Switch:
        if device.kind() == "cuda":
            widen_narrow_rope(module)
        return super().adopt(module, source, wait)

    def states(self, fields: Sequence[Field]) -> ArrayStates:
        return ArrayStates(fields)

    def spare_share(self, spec: CacheSpec, budget: int) -> float:
        # Without spare slots, each turn after a pause would grow and copy every pool.
        page_bytes = max((group.exact_bytes for group in spec.groups), default=0)
        return min(1 / 16, _SPARE_PAGES * page_bytes / max(budget, 1))

    def wire(self, weights: Resident) -> None:
        if device.kind() == "metal":
            wiring.wire(weights)

    def candidates(self, spec: GroupSpec, form: Queries) -> Candidates:
        """List the ways to decode that are worth a trial here."""
        # The others read pages in place, which is slow on a CPU.
        names = {"metal": list(METHODS), "cuda": ["dequantize", "grouped"]}.get(device.kind())
        if not names or spec.bits == 16 or spec.latent:
            names = ["dequantize"]
        return Candidates({name: METHODS[name] for name in names})

    def verdicts(self) -> list[Verdict]:
        return list(self._verdicts.values())

    def _choose(self, spec: GroupSpec, form: Queries) -> Method:
        candidates = self.candidates(spec, form)
        spec = dataclasses.replace(spec, layers=1)  # groups of one shape share a verdict
        methods = {**candidates.portable, **candidates.fused}
        if len(methods) == 1:
            return methods["dequantize"]
        if (spec, form) not in self._verdicts:
            self._verdicts[spec, form] = decide(spec, form, candidates, insist=self.requested)
        verdict = self._verdicts[spec, form]
        alone = methods[verdict.alone]
        batch = methods[verdict.choice]
        return lambda pools, tables, form: (batch if tables[1:] else alone)(pools, tables, form)
