"""Opening a store and matching a prompt, with 1,000 stored agents and with 10,000.

    python -m benchmarks.many_agents

The agents are written through the store itself. They share a first page, as agents with one
system prompt do, and their rows are a few bytes, since neither step reads any.
"""

import argparse
import contextlib
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.common import publish
from kvmem_core.bench.report import summary
from kvmem_core.cache.branch import Branch
from kvmem_core.cache.keys import Chain, root_id
from kvmem_core.cache.naming import Name
from kvmem_core.cache.prefix import longest_prefix
from kvmem_core.cache.spec import PAGE, CacheSpec, GroupSpec
from kvmem_core.store.models import ModelRecord
from kvmem_core.store.store import Save, Store

SPEC = CacheSpec((GroupSpec(1, 1, 64, 64, "bfloat16", 4),))
MODEL = ModelRecord("none", "none", [1.0])
ROOT = root_id("tag", "default", "")
TOKENS = 1000


def chain_of(number: int, length: int) -> Chain:
    tokens = np.random.default_rng(number).integers(50_000, size=2 * TOKENS, dtype=np.int32)
    tokens[:PAGE] = 0
    return Chain(ROOT, tokens[:length])


def add(store: Store, number: int) -> None:
    chain = chain_of(number, TOKENS)
    entries = chain.entries(SPEC, TOKENS)
    name, messages = Name("default", str(number)), [{"role": "user", "content": "word " * TOKENS}]
    branch = Branch(name, "tag", "", chain.tokens, TOKENS, (), entries, messages, {}, time.time())
    keys = list(entries)[bool(number) :]
    store.save(Save(branch, MODEL, [(keys, np.zeros((len(keys), 8), np.uint8))]))


def open_and_match(folder: Path, number: int) -> float:
    chain = chain_of(number, TOKENS + 30)
    start = time.perf_counter()
    with contextlib.closing(Store(folder, 1 << 40)) as store:
        branches = store.branches(Name("default", str(number)))
        hit = longest_prefix(SPEC, chain, len(chain) - 1, branches, (), store.pages.sizes)
        seconds = time.perf_counter() - start
    assert hit.position == TOKENS
    return 1000 * seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    results = {}
    with tempfile.TemporaryDirectory() as name:
        for start, count in [(0, 1000), (1000, 10_000)]:
            with contextlib.closing(Store(Path(name), 1 << 40)) as store:
                for number in range(start, count):
                    add(store, number)
            results[count] = [open_and_match(Path(name), n) for n in range(0, count, count // 100)]
    rows = [{"Agents": n, "Open and match, ms": summary(times)} for n, times in results.items()]
    publish(rows, results, args.json)
    few, many = map(statistics.median, results.values())
    print(f"Ten times the agents take {many / few:.2f} times as long.")


if __name__ == "__main__":
    main()
