"""Seeded random histories over the pool, the prefix index, the scheduler and the store."""

import contextlib
import functools
import random

import pytest

from kvmem import Engine, InvalidRequestError
from tests.helpers import ROUNDING, check, folder_bytes, follow_up, together
from tests.tiny import ask, conversation, text

NAMES = "abcde"
DISK_BUDGET = 3 << 20


class World:
    def __init__(self, model, stock, folder, seed):
        self.random, self.stock, self.folder = random.Random(seed), stock, folder
        options = {"kv_bits": 16, "disk_budget": DISK_BUDGET, "memory_budget": "2MiB"}
        self.open = functools.partial(Engine, model, cache_dir=folder, **options)
        self.engine = self.open()
        self.histories = {}
        self.sources = set()

    def prompt(self, name):
        """Mostly the agent's history; sometimes cut back, edited, or begun again."""
        words = text(self.random.choice([1, 7, 37, 64, 100]), self.random.random())
        history = self.histories.get(name)
        if not history or sum(len(m["content"]) + 12 for m in history) > 420:
            return conversation(text(self.random.choice([53, 54, 55, 150])), words)
        if self.random.random() < 0.3:
            history = history[: self.random.randrange(2, len(history) + 1, 2)]
        return [*history[:-1], {"role": "user", "content": words}]

    def chat(self):
        names = self.random.choices(NAMES, k=self.random.choice([1, 1, 3]))
        prompts = [self.prompt(name) for name in names]
        calls = [
            functools.partial(
                ask, self.engine, m, agent=name, max_tokens=self.random.randint(1, 20)
            )
            for name, m in zip(names, prompts, strict=True)
        ]
        for name, messages, reply in zip(names, prompts, together(self.engine, calls), strict=True):
            assert self.stock.error(messages, reply) < 10 * ROUNDING
            self.histories[name] = follow_up(messages, reply, "")
            self.sources.add(reply.cache.source)

    def prime(self):
        name = self.random.choice(NAMES)
        self.engine.prime(self.prompt(name), agent=name)

    def cancel(self):
        name = self.random.choice(NAMES)
        chunks = self.engine.stream(self.prompt(name), agent=name, max_tokens=50, seed=0)
        next(chunks)
        chunks.close()

    def manage(self):
        name, other = self.random.sample(NAMES, 2)
        action = self.random.choice(["fork", "delete", "evict", "evict", "prefetch"])
        with contextlib.suppress(InvalidRequestError):  # no such agent, or the fork's id is taken
            getattr(self.engine.agents, action)(name, *[other] * (action == "fork"))
            if action == "fork":
                self.histories[other] = self.histories.get(name)

    def restart(self):
        self.engine.close()
        assert folder_bytes(self.folder) <= DISK_BUDGET
        self.engine = self.open()

    def flush(self):
        self.engine.flush()
        assert folder_bytes(self.folder) <= DISK_BUDGET


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "lfm2"])
def test_no_leak_no_overrun_and_no_wrong_answer(tiny, stock, tmp_path, architecture, seed):
    world = World(tiny(architecture), stock(tiny(architecture)), tmp_path, seed)
    steps = [world.chat, world.prime, world.cancel, world.manage, world.flush, world.restart]
    try:
        for step in world.random.choices(steps, [10, 2, 3, 6, 1, 1], k=70):
            step()
            check(world.engine)
        world.flush()
        for info in world.engine.agents.list():
            world.engine.agents.delete(info.id)
        assert world.engine.stats().memory_bytes == folder_bytes(tmp_path / "pages") == 0
        assert world.sources == {"none", "memory", "disk"}
    finally:
        world.engine.close()
