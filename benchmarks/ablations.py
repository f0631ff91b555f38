"""One job, with one feature off at a time.

    python -m benchmarks.ablations --text FILE [--tokens 512]

Six agents share a briefing and have notes of their own, `--tokens` of each. They answer together.
The program restarts, with too little memory for them all, and they speak in turn for three rounds.
It restarts again, and they answer together while a newcomer with a long prompt arrives.
"""

import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.common import arguments, keep_loaded, never_stop, publish, read_prompts, turn
from kvmem import Engine
from kvmem_core.bench.instruments import Instruments
from kvmem_core.bench.prompts import Prompts
from kvmem_core.bench.report import summary

AGENTS = list(map(str, range(6)))
SWITCHES: dict[str, dict[str, Any]] = {
    "nothing": {},
    "persistence": {"disk_budget": 0},
    "quantization": {"kv_bits": 16},
    "batching": {"max_batch": 1},
    "chunked prefill": {"prefill_chunk": 1 << 20},
    "prefix sharing": {"share_prefixes": False},
    "prefetch": {"prefetch": False},
}


def job(model: str, prompts: Prompts, tokens: int, budget: int, **options: Any) -> dict[str, float]:
    briefing = prompts.briefing(tokens)[0]
    talks = {a: [briefing, {"role": "user", "content": prompts.passage(tokens)}] for a in AGENTS}

    def speak(agent: str) -> float:
        reply = engine.chat(talks[agent], agent=agent, max_tokens=16, temperature=0)
        talks[agent] = turn(talks[agent], reply.text, prompts.passage(8))
        return reply.timing.first_token

    found = {}
    with ThreadPoolExecutor(len(AGENTS)) as threads:
        with never_stop(Engine(model, **options)) as engine:
            start = time.perf_counter()
            list(threads.map(speak, AGENTS))
            found["Together, cold, s"] = time.perf_counter() - start
        files = [path for path in options["cache_dir"].rglob("*") if path.is_file()]
        found["On disk, MiB"] = sum(path.stat().st_size for path in files) / 2**20
        with never_stop(Engine(model, memory_budget=budget, **options)) as engine:
            waits = [speak(agent) for agent in AGENTS * 3]
            found["In turn: first token, ms"] = 1000 * statistics.median(waits[len(AGENTS) :])
        with never_stop(Engine(model, **options)) as engine:
            start = time.perf_counter()
            list(threads.map(speak, AGENTS))
            found["Together, resumed, s"] = time.perf_counter() - start
            steps, replies = Instruments(engine).record_steps(), threads.map(speak, AGENTS)
            while not any(step.sampled for step in steps):
                time.sleep(0.001)
            engine.chat(prompts.briefing(4 * tokens), agent="new", max_tokens=1)
            list(replies)
            found["Longest pause in a reply, ms"] = 1000 * max(max(steps.gaps(a)) for a in AGENTS)
    return found


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    prompts = read_prompts(args)
    keep_loaded(args.model)
    with Engine(args.model, disk_budget=0, kv_bits=16) as engine:
        engine.chat(prompts.briefing(args.tokens), max_tokens=2)  # compiles kernels
        budget = Instruments(engine).peak_bytes(2 * args.tokens + 256)  # one, at 16 bits
    results: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in SWITCHES}
    for _ in range(args.repeats):
        for name, switch in SWITCHES.items():
            with tempfile.TemporaryDirectory() as folder:
                options = {"cache_dir": Path(folder), "progress": False} | switch
                for label, value in job(
                    args.model, prompts, args.tokens, budget, **options
                ).items():
                    results[name][label].append(value)
    rows = [
        {"Switched off": name} | {label: summary(values) for label, values in found.items()}
        for name, found in results.items()
    ]
    publish(rows, results, args.json)


if __name__ == "__main__":
    main()
