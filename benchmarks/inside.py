"""What the benchmarks need of an engine beyond its public API."""

import itertools
import time
import uuid
from typing import Any, NamedTuple

from kvmem import Engine


class Step(NamedTuple):
    start: float
    end: float
    speakers: list[str]  # the agents that got a token
    prefilled: int
    saving: bool
    allocated: int  # bytes in the pools


class Steps(list[Step]):
    """Grows by each step that the engine takes."""

    def __init__(self, engine: Engine) -> None:
        core = engine._worker.open_core()
        run = core.runner.run

        def recorded(batch: Any, use: Any) -> Any:
            names = {request.sequence: request.name.agent for request in core.scheduler.running}
            start, result = time.perf_counter(), run(batch, use)
            speakers = [names[work.sequence] for work in batch if work.logits]
            prefilled = sum(work.count for work in batch if work.count > 1)
            state = bool(core.saver.writing), core.pages.allocated
            self.append(Step(start, time.perf_counter(), speakers, prefilled, *state))
            return result

        core.runner.run = recorded

    def token_times(self, agent: str) -> list[float]:
        return [step.end for step in self if agent in step.speakers]

    def gaps(self, agent: str) -> list[float]:
        return [after - before for before, after in itertools.pairwise(self.token_times(agent))]


def never_stop(engine: Engine) -> Engine:
    """Every reply runs to its `max_tokens`, so that runs do equal work."""
    engine._chat._dialect.end_tokens = frozenset()
    return engine


def reuse_nothing(engine: Engine) -> None:
    prepare = engine._prepare

    def alone(messages: Any, arguments: Any, **more: Any) -> Any:
        return prepare(messages, {**arguments, "namespace": uuid.uuid4().hex}, **more)

    engine._prepare = alone
