"""kvmem and stock mlx-lm behind the same measurements. Every clock stops in the caller."""

import copy
import functools
import itertools
import os
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import mlx.core as mx
import mlx_lm
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.models import cache as caches
from mlx_lm.sample_utils import make_sampler

from kvmem_core.backends import device
from kvmem_core.bench.instruments import Instruments
from kvmem_core.bench.prompts import Messages, Prompts
from kvmem_core.engine.engine import Engine
from kvmem_core.errors import KVMemError
from kvmem_core.model.files import locate
from kvmem_core.types import Reply

# Where a resumed history is. macOS has no call that drops a file from the page cache.
SOURCES = ("memory", "page cache", *["disk"] * hasattr(os, "posix_fadvise"))
GREEDY: Mapping[str, Any] = {"temperature": 0, "repetition_penalty": 1}
_PEER_CHUNK = 2048  # mlx-lm's own default


class Contender(Protocol):
    def cold(self, messages: Messages, tokens: int = 1) -> float:
        """Return the seconds that a greedy reply of this many tokens takes, with nothing cached."""

    def store(self, history: Messages) -> int:
        """Prefill and save a history, for `resume`. Returns the bytes on disk."""

    def resume(self, messages: Messages, source: str, tokens: int = 1) -> float:
        """As `cold`, for messages that start with the stored history."""

    def decode(
        self,
        prompts: list[Messages],
        tokens: int,
        repeats: int,
        options: Mapping[str, Any] = GREEDY,
    ) -> list[float]:
        """Return each run's tokens a second, over the steps in which every sequence decodes."""

    def forget(self) -> None: ...

    def close(self) -> None: ...


def drop_from_page_cache(folder: Path) -> None:
    """Make the next read of these files go to the disk. On a tmpfs it does nothing."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Kvmem:
    """Goes through `Engine.chat`, so rendering, tokenizing and matching are in every time.

    Drafts are off: a reply that must run on repeats itself, which would flatter them.
    """

    def __init__(self, model: str, prompts: Prompts, folder: Path, **options: Any) -> None:
        options = {"speculate": False, "disk_budget": "1TiB", "progress": False, **options}
        self._engine = Engine(model, cache_dir=folder, **options)
        self._folder = folder
        self._forks = itertools.count()
        self.instruments = Instruments(self._engine)
        self.instruments.ignore_eos()
        self._steps = self.instruments.record_steps()

    def _chat(
        self, messages: Messages, agent: str, tokens: int, options: Mapping[str, Any] = GREEDY
    ) -> Reply:
        return self._engine.chat(messages, agent=agent, max_tokens=tokens, **options)

    def _turn(self, messages: Messages, agent: str, tokens: int, source: str) -> float:
        start = time.perf_counter()
        reply = self._chat(messages, agent, tokens)
        seconds = time.perf_counter() - start
        if reply.cache.source != source:
            raise KVMemError(f"the turn was not the one to be timed: {reply.cache.reason}")
        return seconds

    def cold(self, messages: Messages, tokens: int = 1) -> float:
        seconds = self._turn(messages, "a", tokens, "none")
        self._engine.agents.delete("a")
        return seconds

    def store(self, history: Messages) -> int:
        self._engine.prime(history, agent="stored")
        self._engine.flush()
        return self._engine.agents.get("stored").disk_bytes

    def resume(self, messages: Messages, source: str, tokens: int = 1) -> float:
        # Each run gets a fork of its own, so that all start from the same history. The forks stay
        # until `forget`, because a deletion also drops the engine's tokenized text.
        agents = self._engine.agents
        fork = f"fork-{next(self._forks)}"
        agents.fork("stored", fork)
        self._engine.flush()
        if source != "memory":
            for info in agents.list():
                agents.evict(info.id)
        if source == "disk":  # not the catalog: closing it here would drop SQLite's locks
            drop_from_page_cache(self._folder / "pages")
        return self._turn(messages, fork, tokens, "memory" if source == "memory" else "disk")

    def decode(
        self,
        prompts: list[Messages],
        tokens: int,
        repeats: int,
        options: Mapping[str, Any] = GREEDY,
    ) -> list[float]:
        names = list(map(str, range(len(prompts))))
        for name, messages in zip(names, prompts, strict=True):
            self._chat(messages, name, 1, options)
        chat, rates = functools.partial(self._chat, tokens=tokens, options=options), []
        with ThreadPoolExecutor(len(prompts)) as threads:
            for _ in range(repeats):
                self._engine.flush()
                self._steps.clear()
                self.instruments.start_together(len(names))
                list(threads.map(chat, prompts, names))
                ends = [step.end for step in self._steps if len(step.sampled) == len(names)]
                if len(ends) < 2:
                    raise KVMemError(f"{len(names)} agents did not decode together")
                rates.append((len(ends) - 1) * len(names) / (ends[-1] - ends[0]))
        self.forget()
        return rates

    def forget(self) -> None:
        for info in self._engine.agents.list():
            self._engine.agents.delete(info.id)

    def close(self) -> None:
        self._engine.close()


class MlxLm:
    """Stock mlx-lm with its 16-bit cache. Tokenizing is not timed, and tools get no grammar."""

    def __init__(self, model: str, prompts: Prompts, folder: Path) -> None:
        device.prepare()
        mx.set_cache_limit(8 << 30)
        self.model, _ = mlx_lm.load(str(locate(model)))
        if device.kind() == "metal":  # as `mlx_lm.generate` does, which `generate_step` leaves out
            mx.set_wired_limit(mx.device_info()["max_recommended_working_set_size"])
        self._prompts, self._file = prompts, folder / "prompt.safetensors"
        self._cache: list[Any] = []
        self._stored = 0

    def prefill(self, ids: list[int], cache: list[Any] | None = None) -> list[Any]:
        """Add tokens to a cache, or to a new one, without computing their logits."""
        cache = cache or caches.make_prompt_cache(self.model)
        for start in range(0, len(ids), _PEER_CHUNK):
            self.model(mx.array([ids[start : start + _PEER_CHUNK]]), cache=cache)
            mx.eval([layer.state for layer in cache])
        return cache

    def _reply(self, ids: list[int], cache: list[Any], tokens: int) -> None:
        # The first token is one pass: `generate_step` would run three before it yields.
        first = mx.argmax(self.model(mx.array([ids]), cache=cache)[:, -1], axis=-1)
        mx.eval(first)
        if tokens > 1:
            list(generate_step(first, self.model, prompt_cache=cache, max_tokens=tokens - 1))

    def cold(self, messages: Messages, tokens: int = 1) -> float:
        ids, start = self._prompts.encode(messages), time.perf_counter()
        self._reply(ids[-1:], self.prefill(ids[:-1]), tokens)
        return time.perf_counter() - start

    def store(self, history: Messages) -> int:
        ids = self._prompts.encode_history(history)
        self._cache, self._stored = self.prefill(ids), len(ids)
        caches.save_prompt_cache(str(self._file), self._cache)
        return self._file.stat().st_size

    def resume(self, messages: Messages, source: str, tokens: int = 1) -> float:
        ids, cache = self._prompts.encode(messages)[self._stored :], self._cache
        if not caches.can_trim_prompt_cache(cache):
            cache = copy.deepcopy(cache)
        if source == "disk":
            drop_from_page_cache(self._file.parent)
        mx.synchronize()
        start = time.perf_counter()
        if source != "memory":
            cache = caches.load_prompt_cache(str(self._file))
        self._reply(ids, cache, tokens)
        seconds = time.perf_counter() - start
        if cache is self._cache:
            caches.trim_prompt_cache(cache, cache[0].offset - self._stored)
        return seconds

    def decode(
        self,
        prompts: list[Messages],
        tokens: int,
        repeats: int,
        options: Mapping[str, Any] = GREEDY,
    ) -> list[float]:
        steps, rates = self._steps(prompts, options), []
        next(steps)
        for _ in range(repeats):
            start = time.perf_counter()
            for _ in range(tokens):
                next(steps)
            rates.append(tokens * len(prompts) / (time.perf_counter() - start))
        return rates

    def _steps(self, prompts: list[Messages], options: Mapping[str, Any]) -> Iterator[object]:
        ids = [self._prompts.encode(messages, **options) for messages in prompts]
        sampler = make_sampler(
            options["temperature"], options.get("top_p", 0), top_k=options.get("top_k", 0)
        )
        if len(ids) == 1:  # its single-sequence loop is the faster one
            yield from generate_step(mx.array(ids[0]), self.model, max_tokens=-1, sampler=sampler)
            return
        # A batch holds a copy for each sequence, so those of about one length share a prefill.
        alike = {round(len(own) / 32): own for own in ids}
        filled = {size: self.prefill(own[:-1]) for size, own in alike.items()}
        generator = BatchGenerator(self.model, max_tokens=1 << 20, sampler=sampler)
        copies = [copy.deepcopy(filled[round(len(own) / 32)]) for own in ids]
        generator.insert([[own[len(own) // 2]] for own in ids], caches=copies)
        del filled, copies
        try:
            yield from (
                step for step in iter(generator.next_generated, None) if len(step) == len(ids)
            )
        finally:
            generator.close()

    def forget(self) -> None:
        self._cache = []
        mx.clear_cache()

    def close(self) -> None:
        self.forget()
