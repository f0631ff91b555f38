"""Kill a 4-bit engine at random moments: no answer may be wrong, and no flushed turn lost.

python -m tests.long.kills [COUNT [SEED]]

One kill in five falls on the migration of a folder that an earlier release wrote.
"""

import contextlib
import json
import multiprocessing
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

from kvmem import Engine
from kvmem_core.cache.naming import Name
from kvmem_core.store.store import Store
from tests.helpers import BOUNDS, ROOT, follow_up
from tests.tiny import Packing, ask, build, conversation, text

ARCHITECTURES = ["llama", "lfm2", "gemma3_text"]
OLD = ROOT / "tests/store/released/format-1-ce899d0"


def victim(model, folder, flushed, pipe, seed):
    """Check what earlier victims flushed, and then take turns until killed."""
    rng, stock = random.Random(seed), Packing(model, latent=False)
    engine = Engine(model, cache_dir=folder, prefill_chunk=64, kernels="portable")  # starts fast
    for name, (messages, tokens) in flushed.items():
        reply = ask(engine, messages, agent=name)
        assert reply.usage.cached_tokens >= tokens, reply.cache.reason
        assert stock.error(messages, reply) < BOUNDS[4]
    pipe.send(len(flushed))
    while True:
        name = rng.choice("ab")
        messages, tokens = flushed.get(name, (None, 1000))
        if tokens > 256:
            pipe.send((name, None))  # it is checked no more
            messages = conversation(text(rng.randint(20, 150), rng.random()), "hello")
        following = follow_up(messages, ask(engine, messages, agent=name), text(rng.randint(1, 90)))
        engine.flush()
        # A turn that is saved but not yet reported replaces this one, and costs at most a page.
        tokens = engine.count_tokens(following[:-2]) // 64 * 64 - 64
        flushed[name] = (following, tokens)
        pipe.send((name, flushed[name]))


def migrator(folder, pipe):
    pipe.send(None)
    Store(folder, 1 << 40).close()
    pipe.send(None)
    time.sleep(60)


def everything(folder):
    """What a folder holds, with each page read back."""
    with contextlib.closing(Store(folder, 1 << 40)) as store:
        assert not store.verify()[1]
        agents = store.list_agents(None)
        branches = [b for info in agents for b in store.branches(Name(info.namespace, info.id))]
        assert all(store.pages.are_whole(list(branch.entries)) for branch in branches)
        ids = [response["id"] for response in json.loads((OLD / "responses.json").read_text())]
        responses = [store.responses.get("default", id, history=True) for id in ids]
    assert all(responses)
    return agents, [(b.messages, b.tokens.tolist(), b.entries) for b in branches], responses


def kill_migrations(context, count, rng, scratch):
    """Return how many of the kills fell within a migration."""
    folder, within, seconds = scratch / "old", 0, 0.0
    expected = everything(shutil.copytree(OLD / "cache", scratch / "whole"))
    for number in range(count + 1):  # the first one is timed
        if number % 2:  # so half of them fall on a folder that has been through a kill
            assert everything(folder) == expected
        if number % 2 or not number:
            shutil.rmtree(folder, ignore_errors=True)
            shutil.copytree(OLD / "cache", folder)
        ours, theirs = context.Pipe(duplex=False)
        child = context.Process(target=migrator, args=(folder, theirs))
        child.start()
        ours.recv()
        started = time.monotonic()
        if number:
            time.sleep(rng.uniform(0, seconds))
        else:
            ours.recv()
            seconds = time.monotonic() - started
        child.kill()
        child.join()
        within += (folder / "lock").read_bytes() == b"1"
    assert everything(folder) == expected
    return within


def main(count=1000, first_seed=0):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.tiny", "kvmem_core.engine.core"])
    rng, checked, turns, mid_write = random.Random(first_seed), 0, 0, 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "cache")
        models = {build(Path(name, kind), kind): {} for kind in ARCHITECTURES}
        migrations = kill_migrations(context, count // 5, rng, Path(name))
        for seed in range(first_seed, first_seed + count - count // 5):
            model = rng.choice(list(models))
            ours, theirs = context.Pipe(duplex=False)
            child = context.Process(
                target=victim, args=(model, folder, models[model], theirs, seed)
            )
            child.start()
            theirs.close()
            checked += ours.recv()  # raises if the child's checks failed
            started = time.monotonic()
            reports = [ours.recv()]
            while not reports[-1][1]:  # until one turn is flushed, which also times a turn
                reports.append(ours.recv())
            turn = time.monotonic() - started
            while seed % 2 and (folder / "lock").read_bytes() != b"1":  # half aim at a write
                time.sleep(0.0005)
            time.sleep(rng.uniform(0, 0.005 if seed % 2 else turn))
            assert child.is_alive()
            child.kill()
            child.join()
            mid_write += (folder / "lock").read_bytes() == b"1"
            with contextlib.suppress(EOFError, OSError):
                while True:
                    reports.append(ours.recv())
            for agent, state in reports:
                models[model].pop(agent, None)
                if state:
                    models[model][agent] = state
                    turns += 1
        with contextlib.closing(Store(folder, 1 << 40)) as store:
            good, bad = store.verify()
            assert not bad and good == len(list((folder / "pages").iterdir()))
    print(f"{count} kills, {mid_write} during a write and {migrations} during a migration;")
    print(f"{turns} turns flushed; {checked} resumes right")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
