"""Five agents speak in turn with memory for two: how much of the load time prefetch hides.

    python -m benchmarks.prefetch --text FILE [--tokens 4096]

The time is from the call until the agent's pages are in the pool and its first pass starts.
"""

import statistics
import tempfile
import time

from benchmarks.common import arguments, publish, read_prompts
from kvmem import Engine
from kvmem_core.bench.instruments import Instruments
from kvmem_core.bench.prompts import Messages
from kvmem_core.bench.report import summary

AGENTS = 5


def waits(engine: Engine, prompts: list[Messages], rounds: int, tokens: int) -> list[float]:
    steps = Instruments(engine).record_steps()
    found = []
    for _ in range(2 + rounds):  # two rounds to learn the order and fill the memory
        for number, messages in enumerate(prompts):
            steps.clear()
            called = time.perf_counter()
            engine.chat(messages, agent=str(number), max_tokens=tokens, temperature=0)
            own = next(step for step in steps if str(number) in step.sampled)  # not an idle one
            found.append(1000 * (own.start - called))
    return found[2 * AGENTS :]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--tokens", type=int, default=4096, help="of each agent")
    parser.add_argument("--reply", type=int, default=24, help="tokens in each reply")
    parser.add_argument("--rounds", type=int, default=4)
    args = parser.parse_args()
    source = read_prompts(args)
    prompts = [source.briefing(args.tokens) for _ in range(AGENTS)]
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        with Engine(args.model, cache_dir=folder) as engine:
            results["All in memory"] = waits(engine, prompts, args.rounds, args.reply)
            budget = int(2.7 * engine.agents.get("0").memory_bytes)
        for label, prefetch in [("No prefetch", False), ("Prefetch", True)]:
            with Engine(args.model, cache_dir=folder, memory_budget=budget, prefetch=prefetch) as e:
                results[label] = waits(e, prompts, args.rounds, args.reply)
                assert sum(info.tier == "hot" for info in e.agents.list()) <= 2
    floor, without, with_it = map(statistics.median, results.values())
    rows = [{"": label, "Wait, ms": summary(values)} for label, values in results.items()]
    publish(rows, results, args.json)
    print(f"Prefetch hides {(without - with_it) / (without - floor):.0%} of the load time.")


if __name__ == "__main__":
    main()
