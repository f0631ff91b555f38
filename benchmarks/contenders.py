"""kvmem and stock mlx-lm behind the same measurements. Sampling is greedy throughout.

`cold` and `resume` return the seconds from the call to each of the reply's tokens.
"""

import copy
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.models import cache as caches

from benchmarks.common import Messages, Prompts, never_stop
from kvmem import Engine, Reply
from kvmem_core.backends import device
from kvmem_core.engine.instruments import Instruments
from kvmem_core.model.files import locate


class Kvmem:
    """Through `Engine.chat`, so rendering, tokenizing and matching are in every time."""

    def __init__(self, model: str, prompts: Prompts, folder: Path) -> None:
        self._engine = Engine(model, cache_dir=folder, disk_budget="1TiB", progress=False)
        self._steps = Instruments(never_stop(self._engine)).record_steps()

    def _chat(self, messages: Messages, agent: str, tokens: int) -> Reply:
        return self._engine.chat(messages, agent=agent, max_tokens=tokens, temperature=0)

    def _turn(self, messages: Messages, tokens: int, source: str) -> list[float]:
        self._steps.clear()
        start = time.perf_counter()
        reply = self._chat(messages, "a", tokens)
        assert reply.cache.source == source, reply.cache
        assert source == "none" or reply.usage.prompt_tokens - reply.usage.cached_tokens < 64
        times = [end - start for end in self._steps.token_times("a")]
        self._engine.agents.delete("a")
        return times

    def cold(self, messages: Messages, tokens: int = 1) -> list[float]:
        return self._turn(messages, tokens, "none")

    def store(self, history: Messages) -> int:
        self._engine.prime(history, agent="stored")
        self._engine.flush()
        return self._engine.agents.get("stored").disk_bytes

    def resume(self, messages: Messages, source: str, tokens: int = 1) -> list[float]:
        agents = self._engine.agents
        agents.fork("stored", "a")  # so that every run starts from the same history
        if source == "disk":
            agents.evict("stored")
            agents.evict("a")
        return self._turn(messages, tokens, source)

    def decode(self, prompts: list[Messages], tokens: int, repeats: int) -> list[float]:
        """As for mlx-lm, only the steps in which every sequence decodes are timed."""
        names = list(map(str, range(len(prompts))))
        for name, messages in zip(names, prompts, strict=True):
            self._engine.prime(messages, agent=name)
        rates = []
        with ThreadPoolExecutor(len(prompts)) as threads:
            for _ in range(repeats):
                self._engine.flush()
                self._steps.clear()
                list(threads.map(self._chat, prompts, names, [tokens] * len(names)))
                ends = [step.end for step in self._steps if len(step.sampled) == len(names)]
                rates.append((len(ends) - 1) * len(names) / (ends[-1] - ends[0]))
        self.forget()
        return rates

    def forget(self) -> None:
        for info in self._engine.agents.list():
            self._engine.agents.delete(info.id)

    def close(self) -> None:
        self._engine.close()


class MlxLm:
    """Tokenizing is left out of its times."""

    def __init__(self, model: str, prompts: Prompts, folder: Path) -> None:
        device.prepare()
        mx.set_cache_limit(8 << 30)
        self._model, _ = mlx_lm.load(str(locate(model)))
        self._encode = prompts.encode
        self._file = str(folder / "prompt.safetensors")
        self._cache: list[Any] = []
        self._stored = 0

    def _turn(self, ids: list[int], cache: Any, tokens: int, start: float) -> list[float]:
        steps = generate_step(mx.array(ids), self._model, prompt_cache=cache, max_tokens=tokens)
        times = [time.perf_counter() - start for _ in steps]
        mx.synchronize()
        return times

    def cold(self, messages: Messages, tokens: int = 1) -> list[float]:
        return self._turn(self._encode(messages), None, tokens, time.perf_counter())

    def store(self, history: Messages) -> int:
        ids = self._encode(history, reply=False)
        self._cache, self._stored = caches.make_prompt_cache(self._model), len(ids)
        for start in range(0, len(ids), 2048):
            self._model(mx.array([ids[start : start + 2048]]), cache=self._cache)
            mx.eval([layer.state for layer in self._cache])
        caches.save_prompt_cache(self._file, self._cache)
        return Path(self._file).stat().st_size

    def resume(self, messages: Messages, source: str, tokens: int = 1) -> list[float]:
        ids, cache = self._encode(messages)[self._stored :], self._cache
        if not caches.can_trim_prompt_cache(cache):
            cache = copy.deepcopy(cache)
        start = time.perf_counter()
        if source == "disk":
            cache = caches.load_prompt_cache(self._file)
        times = self._turn(ids, cache, tokens, start)
        if cache is self._cache:
            caches.trim_prompt_cache(cache, cache[0].offset - self._stored)
        return times

    def decode(self, prompts: list[Messages], tokens: int, repeats: int) -> list[float]:
        """Only the steps in which every sequence decodes are timed."""
        ids = [self._encode(messages) for messages in prompts]
        if len(ids) == 1:  # its single-sequence loop is the faster one
            generator = steps = generate_step(mx.array(ids[0]), self._model, max_tokens=-1)
            next(steps)
        else:
            generator = BatchGenerator(self._model, max_tokens=1 << 20)
            generator.insert(ids)
            steps = iter(generator.next_generated, None)
            while len(next(steps)) < len(ids):
                pass
        rates = []
        for _ in range(repeats):
            start = time.perf_counter()
            for _ in range(tokens):
                next(steps)
            rates.append(tokens * len(ids) / (time.perf_counter() - start))
        generator.close()
        return rates

    def forget(self) -> None:
        self._cache = []
        mx.clear_cache()

    def close(self) -> None:
        self.forget()


CONTENDERS = {"kvmem": Kvmem, "mlx-lm": MlxLm}
