"""What the benchmarks need of an engine beyond its public API."""

import itertools
import time
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from kvmem import Engine
from kvmem_core.config import Config
from kvmem_core.engine import core
from kvmem_core.model.fingerprint import Memo
from kvmem_core.model.model import Model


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
        inner = engine._worker.open_core()
        run = inner.lookahead.run

        def recorded(batch: Any, generations: Any) -> Any:
            names = {request.sequence: request.name.agent for request in inner.scheduler.running}
            start, result = time.perf_counter(), run(batch, generations)
            speakers = [names[work.sequence] for work in batch if work.logits]
            prefilled = sum(work.count for work in batch if work.count > 1)
            state = bool(inner.saver.writing), inner.pages.allocated
            self.append(Step(start, time.perf_counter(), speakers, prefilled, *state))
            return result

        inner.lookahead.run = recorded

    def token_times(self, agent: str) -> list[float]:
        return [step.end for step in self if agent in step.speakers]

    def gaps(self, agent: str) -> list[float]:
        return [after - before for before, after in itertools.pairwise(self.token_times(agent))]


def keep_models_loaded() -> None:
    """Later engines take over the first one's weights. A load is slow, and is never timed."""
    models: dict[str, Model] = {}
    memos: dict[str, str] = {}

    def memo(key: str, compute: Callable[[], str]) -> str:
        return memos.get(key) or memos.setdefault(key, compute())

    def kept(name: str, config: Config, _: Memo) -> Model:
        model = models.get(name) or models.setdefault(name, Model(name, config, memo))
        model._config = config
        return model

    vars(core)["Model"] = kept


def never_stop(engine: Engine) -> Engine:
    """Every reply runs to its `max_tokens`, so that runs do equal work."""
    engine._chat._dialect.end_tokens = frozenset()
    return engine


def reuse_nothing(engine: Engine) -> None:
    prepare = engine._prepare

    def alone(messages: Any, arguments: Any, **more: Any) -> Any:
        return prepare(messages, {**arguments, "namespace": uuid.uuid4().hex}, **more)

    engine._prepare = alone
