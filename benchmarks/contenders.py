"""kvmem and stock mlx-lm behind the same three measurements. Sampling is greedy throughout."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.models import cache as caches

from benchmarks.common import Messages, Prompts
from kvmem import Engine, Reply
from kvmem_core.model.files import locate


class Kvmem:
    """Through the public API, so rendering, tokenizing and matching are in every time."""

    def __init__(self, model: str, prompts: Prompts, folder: Path) -> None:
        self._engine = Engine(model, cache_dir=folder, disk_budget="1TiB", progress=False)

    def _chat(self, messages: Messages, agent: str = "a", tokens: int = 1) -> Reply:
        return self._engine.chat(messages, agent=agent, max_tokens=tokens, temperature=0)

    def cold(self, messages: Messages) -> float:
        reply = self._chat(messages)
        assert reply.cache.match == "miss"
        self.forget()
        return reply.timing.first_token

    def store(self, history: Messages) -> int:
        self._engine.prime(history, agent="stored")
        self._engine.flush()
        return self._engine.agents.get("stored").disk_bytes

    def resume(self, messages: Messages, source: str) -> float:
        agents = self._engine.agents
        agents.fork("stored", "a")  # so that every run starts from the same history
        if source == "disk":
            agents.evict("stored")
            agents.evict("a")
        reply = self._chat(messages)
        assert (reply.cache.source, reply.cache.match) == (source, "extend")
        agents.delete("a")
        return reply.timing.first_token

    def decode(self, prompts: list[Messages], tokens: int, repeats: int) -> list[float]:
        def turn(number: int) -> tuple[float, float, int]:
            start = time.perf_counter()
            reply = self._chat(prompts[number], str(number), tokens)
            timing = reply.timing
            return start + timing.first_token, start + timing.total, reply.usage.completion_tokens

        for number, messages in enumerate(prompts):
            self._engine.prime(messages, agent=str(number))
        rates = []
        with ThreadPoolExecutor(len(prompts)) as threads:
            for _ in range(repeats):
                self._engine.flush()
                firsts, ends, counts = zip(*threads.map(turn, range(len(prompts))), strict=True)
                rates.append((sum(counts) - len(counts)) / (max(ends) - min(firsts)))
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
        mx.set_cache_limit(8 << 30)
        self._model, _ = mlx_lm.load(str(locate(model)))
        self._encode = prompts.encode
        self._file = str(folder / "prompt.safetensors")
        self._cache: list[Any] = []
        self._stored = 0

    def _first_token(self, ids: list[int], cache: list[Any] | None) -> float:
        start = time.perf_counter()
        steps = generate_step(mx.array(ids), self._model, prompt_cache=cache, max_tokens=1)
        next(steps)
        seconds = time.perf_counter() - start
        steps.close()
        mx.synchronize()
        return seconds

    def cold(self, messages: Messages) -> float:
        return self._first_token(self._encode(messages), None)

    def store(self, history: Messages) -> int:
        ids = self._encode(history, reply=False)
        self._cache, self._stored = caches.make_prompt_cache(self._model), len(ids)
        for start in range(0, len(ids), 2048):
            self._model(mx.array([ids[start : start + 2048]]), cache=self._cache)
            mx.eval([layer.state for layer in self._cache])
        caches.save_prompt_cache(self._file, self._cache)
        return Path(self._file).stat().st_size

    def resume(self, messages: Messages, source: str) -> float:
        ids = self._encode(messages)[self._stored :]
        start = time.perf_counter()
        cache = self._cache if source == "memory" else caches.load_prompt_cache(self._file)
        seconds = time.perf_counter() - start + self._first_token(ids, cache)
        caches.trim_prompt_cache(cache, cache[0].offset - self._stored)
        return seconds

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
