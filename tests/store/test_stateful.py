"""Seeded random histories over the pool, the prefix index, the scheduler and the store."""

import contextlib
import errno
import functools
import os
import random
import shutil

import pytest

from kvmem import Engine, InvalidRequestError, StorageError
from kvmem_core.store import page_file
from tests.helpers import BOUNDS, check, folder_bytes, follow_up, together
from tests.tiny import ask, conversation, text

NAMES = "abcde"
BUDGETS = {16: (3 << 20, 2 << 20), 4: (1 << 20, 1 << 20)}  # of the disk, and of memory


class World:
    def __init__(self, model, stock, folder, seed, bits):
        self.random, self.stock, self.folder = random.Random(seed), stock, folder
        (self.disk_budget, memory), self.bound = BUDGETS[bits], BOUNDS[bits]
        options = {"kv_bits": bits, "disk_budget": self.disk_budget, "memory_budget": memory}
        options |= {"prefill_chunk": 64} if bits == 4 else {}
        self.open = functools.partial(Engine, model, **options)
        self.engine = self.open(cache_dir=folder)
        self.histories = {}
        self.unflushed = {}  # each agent's last turn, if no flush has answered for it
        self.sources = set()
        self.restored = 0

    def prompt(self, name):
        """Mostly the agent's history; sometimes cut back, edited, or begun again."""
        self.unflushed.pop(name, None)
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
            assert self.stock.error(messages, reply) < self.bound
            self.histories[name] = follow_up(messages, reply, "")
            self.sources.add(reply.cache.source)
            if names.count(name) == 1:
                self.unflushed[name] = follow_up(messages, reply, "and?"), reply.usage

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
            elif action == "delete":
                self.unflushed.pop(name, None)

    def trouble(self):
        """Take a turn while page files cannot be read, or cannot be written."""
        code = self.random.choice([errno.EMFILE, errno.EIO, errno.ENOSPC])

        def refuse(*args):
            raise OSError(code, os.strerror(code))

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(page_file, self.random.choice(["read_into", "write"]), refuse)
            self.chat()
            self.flush(restore=False)

    def restart(self):
        self.engine.close()
        assert folder_bytes(self.folder) <= self.disk_budget
        self.engine, self.unflushed = self.open(cache_dir=self.folder), {}

    def flush(self, restore=True):
        """Every turn whose agent a flush does not name must restore, from a copy of the folder."""
        complaint = ""
        try:
            self.engine.flush()
        except StorageError as error:
            complaint = str(error)
        turns, self.unflushed = self.unflushed, {}
        if not restore:
            return
        assert folder_bytes(self.folder) <= self.disk_budget
        copy = shutil.copytree(self.folder, f"{self.folder}-{self.random.random()}")
        with self.open(cache_dir=copy, disk_budget="1GiB") as restarted:
            for name, (messages, usage) in turns.items():
                if repr(name) not in complaint:
                    reply = ask(restarted, messages, agent=name, max_tokens=1)
                    assert reply.usage.cached_tokens >= usage.prompt_tokens // 64 * 64 - 64
                    assert "evicted" not in reply.cache.reason and reply.cache.match != "miss"
                    self.restored += 1


@pytest.mark.parametrize("bits, seed", [(16, 0), (4, 1)])
@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "lfm2"])
def test_no_leak_no_overrun_and_no_wrong_answer(
    tiny, reference, tmp_path, architecture, bits, seed
):
    folder = tmp_path / "cache"
    world = World(tiny(architecture), reference(tiny(architecture), bits), folder, seed, bits)
    steps = [world.chat, world.prime, world.cancel, world.manage, world.trouble]
    steps += [world.flush, world.restart]
    try:
        for step in world.random.choices(steps, [10, 2, 3, 6, 2, 2, 1], k=70):
            step()
            check(world.engine)
        world.flush()
        for name in NAMES:
            with contextlib.suppress(InvalidRequestError):
                world.engine.agents.delete(name)
        assert world.engine.stats().memory_bytes == folder_bytes(folder / "pages") == 0
        assert not list((folder / "agents").iterdir())
        assert world.sources == {"none", "memory", "disk"} and world.restored
    finally:
        world.engine.close()
