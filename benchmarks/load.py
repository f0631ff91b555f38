"""An engine under load: what a newcomer waits, what a save costs, and the memory that it takes.

    python -m benchmarks.load --text FILE [--agents 8] [--context 512] [--long 4096]

`--agents` decode all the while. The newcomers are a short prompt and a long one, both cold.
"""

import contextlib
import itertools
import statistics
import tempfile
import time
from collections import defaultdict

from benchmarks.common import arguments, never_stop, publish, read_prompts
from kvmem import Engine
from kvmem_core.bench.instruments import Instruments, Steps
from kvmem_core.bench.prompts import Prompts
from kvmem_core.bench.report import summary

SHORT = 64
Results = dict[str, list[float]]


def wait_for(steps: Steps, count: int) -> None:
    end = len(steps) + count
    while len(steps) < end:
        time.sleep(0.005)


def alone(engine: Engine, steps: Steps, prompts: Prompts, long: int, results: Results) -> None:
    def first_token(tokens: int) -> float:
        reply = engine.chat(prompts.briefing(tokens), agent="new", max_tokens=1)
        return 1000 * reply.timing.first_token

    results[f"First token of {SHORT}, alone, ms"].append(first_token(SHORT))
    engine.agents.delete("new")
    results[f"First token of {long}, alone, ms"].append(first_token(long))
    engine.agents.delete("new")
    history = prompts.briefing(long)[:1]
    engine.prime(history, agent="new")
    engine.flush()
    question = {"role": "user", "content": prompts.passage(24)}
    steps.clear()
    start = time.perf_counter()
    engine.chat([*history, question], agent="new", max_tokens=1)
    results[f"Rendering, tokenizing and matching {long}, ms"].append(1e3 * (steps[0].start - start))
    engine.agents.delete("new")


def beside(engine: Engine, steps: Steps, prompts: Prompts, long: int, results: Results) -> None:
    steps.clear()
    wait_for(steps, 16)
    results["A decode step, ms"].append(1000 * statistics.mean(steps.gaps("0")))
    for tokens in (SHORT, long):
        steps.clear()
        wait_for(steps, 1)
        reply = engine.chat(prompts.briefing(tokens), agent=f"new {tokens}", max_tokens=1)
        label = f"First token of {tokens}, beside the decodes, ms"
        results[label].append(1000 * reply.timing.first_token)
        results[f"Their longest wait meanwhile ({tokens}), ms"].append(1e3 * max(steps.gaps("0")))
        if tokens == long:
            steps.clear()
            wait_for(steps, 2)
            start = time.perf_counter()
            engine.flush()
            results[f"Saving {long} beside them, ms"].append(1000 * (time.perf_counter() - start))
            wait_for(steps, 1)
            pairs = itertools.pairwise(list(steps))
            gaps = [b.end - a.end for a, b in pairs if b.end > start]
            results["A decode step during that save, ms"].append(1000 * statistics.mean(gaps))
            results["The longest such step, ms"].append(1000 * max(gaps))
        engine.agents.delete(f"new {tokens}")


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--agents", type=int, default=8)
    parser.add_argument("--context", type=int, default=512, help="tokens of each agent")
    parser.add_argument("--long", type=int, default=4096)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    prompts, results = read_prompts(args), defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, Engine(args.model, cache_dir=folder) as engine:
        steps = Instruments(never_stop(engine)).record_steps()
        with contextlib.ExitStack() as running:
            for number in range(args.agents):
                chunks = engine.stream(prompts.briefing(args.context), agent=str(number), seed=0)
                next(running.enter_context(contextlib.closing(chunks)))
            spec = Instruments(engine).spec
            lengths = [args.context + len(steps.token_times(str(n))) for n in range(args.agents)]
            results["Their cache by the formula, MiB"] = [sum(map(spec.bytes_at, lengths)) / 2**20]
            results["The pools' peak, MiB"] = [max(step.allocated for step in steps) / 2**20]
            for run in range(args.repeats + 1):  # the first compiles kernels
                beside(engine, steps, prompts, args.long, results if run else defaultdict(list))
        engine.flush()
        for run in range(args.repeats + 1):
            alone(engine, steps, prompts, args.long, results if run else defaultdict(list))
    rows = [{"": label, "kvmem": summary(values)} for label, values in results.items()]
    publish(rows, results, args.json)


if __name__ == "__main__":
    main()
