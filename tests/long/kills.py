"""Kill a 4-bit engine at random moments: no answer may be wrong, and no flushed turn lost.

python -m tests.long.kills [1000]
"""

import contextlib
import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

from kvmem import Engine
from kvmem_core.store.store import Store
from tests.helpers import BOUNDS, follow_up
from tests.tiny import Packing, ask, build, conversation, text

ARCHITECTURES = ["llama", "lfm2", "gemma3_text"]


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


def main(count):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.tiny", "kvmem_core.engine.core"])
    rng, checked, turns, mid_write = random.Random(0), 0, 0, 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "cache")
        models = {build(Path(name, kind), kind): {} for kind in ARCHITECTURES}
        for seed in range(count):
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
            assert not bad and good == len(list(store.pages.iterdir()))
    print(
        f"{count} kills, {mid_write} during a write; {turns} turns flushed; {checked} resumes right"
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
