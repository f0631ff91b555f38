"""200 agents on 32 threads, with cancellations: memory, open files and disk must level off.

python -m tests.long.soak [5000]
"""

import os
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kvmem import Engine
from kvmem_core.chat.prompt import encoder
from tests.helpers import check, folder_bytes, follow_up
from tests.tiny import build, conversation, text

MEMORY_BUDGET, DISK_BUDGET = 16 << 20, 32 << 20


def shrink_text_caches(engine):
    """Like the budgets. At their real sizes, random words go on filling them long after the run."""
    encoder._CACHED_CHARS = 200_000
    engine._worker.core.model.tokenizer.backend_tokenizer.model._resize_cache(20)


def main(turns):
    histories, sources = {}, set()

    def turn(number):
        rng = random.Random(number)
        name = str(rng.randrange(200))
        messages = histories.get(name)
        if not messages or len(messages) > 6:
            messages = conversation(text(rng.randint(50, 300), number), "hello")
        chunks = engine.stream(messages, agent=name, max_tokens=12, seed=number)
        if rng.random() < 0.2:
            next(chunks)
            chunks.close()
        else:
            reply = list(chunks)[-1].reply
            sources.add(reply.cache.source)
            histories[name] = follow_up(messages, reply, text(30, number))

    samples = []
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(32) as threads:
        folder, budgets = Path(name, "cache"), {"memory_budget": MEMORY_BUDGET}
        with Engine(build(name), cache_dir=folder, disk_budget=DISK_BUDGET, **budgets) as engine:
            shrink_text_caches(engine)
            print("turns, resident MiB, open files, disk MiB")
            for start in range(0, turns, turns // 10):
                list(threads.map(turn, range(start, start + turns // 10)))
                engine.flush()
                check(engine)
                resident = int(
                    subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])
                )
                samples.append((resident / 1024, len(os.listdir("/dev/fd")), folder_bytes(folder)))
                memory, files, disk = samples[-1]
                print(
                    f"{start + turns // 10}, {memory:.0f}, {files}, {disk / 2**20:.1f}", flush=True
                )
                assert disk <= DISK_BUDGET
    assert sources == {"none", "memory", "disk"}
    assert samples[-1][0] <= 1.02 * samples[4][0]
    assert samples[-1][1] <= samples[0][1] + 2


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5000)
