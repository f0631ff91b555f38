"""`Instruments`: what benchmarks may see and set inside an engine."""

import itertools
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kvmem_core.engine import saving
from kvmem_core.engine.engine import Engine
from kvmem_core.engine.generation import Generation
from kvmem_core.engine.handle import Handle
from kvmem_core.engine.plan import Feed
from kvmem_core.engine.request import Plan, Priority
from kvmem_core.model.sampling import Sample
from kvmem_core.prompt import Prompt


class Step(NamedTuple):
    start: float
    end: float
    sampled: list[str]  # the agents that got a token
    feeds: list[tuple[int, int]]  # for each sequence, its tokens before, and those fed less drafts
    saving: bool
    allocated: int  # bytes in the pools

    @property
    def prefilled(self) -> int:
        return sum(count for _, count in self.feeds if count > 1)


class Steps(list[Step]):
    def token_times(self, agent: str) -> list[float]:
        return [step.end for step in self if agent in step.sampled]

    def gaps(self, agent: str) -> list[float]:
        return [after - before for before, after in itertools.pairwise(self.token_times(agent))]


class Instruments:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._core = core = engine._worker.open_core()
        self.spec, self.peak_bytes = core.pages.spec, core.preparer.peak_bytes
        self.shared_tier = engine._worker.shared
        self.memory_budget, self.context_length = core.model.share.budget, core.model.context_length

    def kernels(self) -> str:
        """Name the backend, and what its trials chose."""
        backend = self._core.model.backend
        names = {name for verdict in backend.verdicts() for name in (verdict.choice, verdict.alone)}
        chosen = ", ".join(sorted(names))
        return f"{backend.name} ({chosen})" if chosen else backend.name

    def allocated(self) -> int:
        """Return the bytes in the pools, spare slots included."""
        return self._core.pages.allocated

    def ignore_eos(self) -> None:
        """Make every reply run to its `max_tokens`, so that runs do equal work."""
        self._core.preparer.chat.ignore_eos()

    def reuse_nothing(self) -> None:
        """Give every later call a namespace of its own."""
        prepare = self._engine._prepare

        def alone(messages: Any, arguments: Any, *more: Any) -> Any:
            return prepare(messages, {**arguments, "namespace": uuid.uuid4().hex}, *more)

        vars(self._engine)["_prepare"] = alone

    def save_to_disk(self) -> None:
        """Flush, without waiting for a shared tier."""
        saving.save(self._engine._worker, None)

    def complete(self, tokens: Sequence[int], **options: Any) -> list[int]:
        """Continue raw token ids, with no template and no grammar, and return the new ids."""
        request = self._engine._prepare([{"role": "user", "content": ""}], options)
        assert request.generation
        request.generation.constraint = None
        request.transcript = None  # or the empty message would be prefilled as its history
        request.turn.prompt = Prompt(np.array(tokens, np.int32))
        accept, sampled = request.generation.accept, []

        def noted(sample: Sample) -> Any:
            sampled.append(sample.token)
            return accept(sample)

        vars(request.generation)["accept"] = noted
        Handle(request, self._engine._worker, self._engine).result()
        return sampled

    def start_together(self, count: int) -> None:
        """Take no step until this many requests have come."""
        scheduler = self._core.scheduler

        def plan() -> Plan:
            if sum(request.priority is Priority.CALL for request in scheduler.requests) >= count:
                del vars(scheduler)["plan"]
                return scheduler.plan()
            return {}

        vars(scheduler)["plan"] = plan

    def dictate(self, replies: Mapping[tuple[int, ...], Sequence[int]]) -> None:
        """Replace each sampled token by the next of the reply that is given for its prompt."""
        runner, run = self._core.runner, self._core.runner.run
        found: dict[int, tuple[Generation, Sequence[int]]] = {}

        def spoken(generation: Generation, samples: Iterable[Sample]) -> Iterator[Sample]:
            if id(generation) not in found:
                found[id(generation)] = generation, replies[(*generation.prompt.tokens.tolist(),)]
            for sample in samples:
                yield sample._replace(token=found[id(generation)][1][generation.count])

        def dictated(feeds: Sequence[Feed]) -> list[Iterable[Sample]]:
            pairs = zip(feeds, run(feeds), strict=True)
            return [spoken(f.generation, drawn) if f.generation else drawn for f, drawn in pairs]

        vars(runner)["run"] = dictated

    def record_steps(self) -> Steps:
        """Return a list that grows by each step that the engine takes."""
        core, steps = self._core, Steps()

        def record(plan: Plan, start: float) -> None:
            sampled = [request.name.agent for request in plan if plan[request].samples]
            feeds = [
                (f.sequence.length, len(f.tokens) - max(0, f.samples - 1)) for f in plan.values()
            ]
            state = core.tiers.saving, core.pages.allocated
            steps.append(Step(start, time.perf_counter(), sampled, feeds, *state))

        core.observers.append(record)
        return steps
