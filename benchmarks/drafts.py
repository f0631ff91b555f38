"""Drafts on against off, at their best and at their worst.

    python -m benchmarks.drafts --text FILE [--model M] [--cases edit novel crowd]

edit   The model copies a function with one name changed. It needs real weights.
novel  One agent's reply is dictated, and no token occurs twice in it.
crowd  32 agents at once, whose replies are dictated passages of the text.

The runs of the two engines alternate. A time is for whole calls, with the prompts cached.
"""

import argparse
import inspect
import random
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.common import arguments, publish, read_prompts
from kvmem import Engine
from kvmem_core.bench.instruments import Instruments
from kvmem_core.bench.prompts import Messages, Prompts
from kvmem_core.bench.report import compared

CROWD = 32


def edit() -> Messages:
    source = inspect.getsource(textwrap.indent)
    task = "Rename the parameter `prefix` to `margin`. Reply with the whole function."
    return [{"role": "user", "content": f"```python\n{source}```\n{task}"}]


def calls(case: str, prompts: Prompts, args: argparse.Namespace) -> list[tuple[Messages, Any]]:
    """Return one run's prompts, each with the tokens to dictate, or None."""
    if case == "edit":
        return [(edit(), None)]
    if case == "novel":
        return [
            (prompts.briefing(args.context), random.sample(sorted({*prompts.ids}), args.tokens))
        ]
    starts = random.sample(range(len(prompts.ids) - args.tokens), CROWD)
    return [(prompts.briefing(args.context), prompts.ids[n : n + args.tokens]) for n in starts]


def timed(engine: Engine, work: list[tuple[Messages, Any]]) -> tuple[float, list[Any]]:
    def chat(number: int, tokens: int | None = None) -> Any:
        messages, reply = work[number]
        most = tokens or (len(reply) if reply else 400)
        return engine.chat(messages, agent=str(number), temperature=0, max_tokens=most)

    with ThreadPoolExecutor(len(work)) as threads:
        list(threads.map(chat, range(len(work)), [1] * len(work)))
        engine.flush()
        Instruments(engine).start_together(len(work))
        start = time.perf_counter()
        replies = list(threads.map(chat, range(len(work))))
        seconds = time.perf_counter() - start
    for info in engine.agents.list():  # or the next run would draft from this one
        engine.agents.delete(info.id)
    return sum(reply.usage.completion_tokens for reply in replies) / seconds, replies


def measure(case: str, prompts: Prompts, args: argparse.Namespace) -> dict[str, list[float]]:
    runs = [calls(case, prompts, args) for _ in range(1 + args.repeats)]  # the first compiles
    script = {tuple(prompts.encode(m)): reply for work in runs for m, reply in work if reply}
    rates: dict[str, list[float]] = {"kvmem": [], "no drafts": []}
    options: dict[str, Any] = {"disk_budget": 0, "progress": False}
    with Engine(args.model, **options) as on, Engine(args.model, speculate=False, **options) as off:
        for engine in (on, off) if script else ():
            Instruments(engine).dictate(script)
        for work in runs:
            (fast, drafted), (slow, plain) = timed(on, work), timed(off, work)
            rates["kvmem"].append(fast)
            rates["no drafts"].append(slow)
            same = [reply.text for reply in drafted] == [reply.text for reply in plain]
            print(f"{case}: {'the same' if same else 'ANOTHER'} text, {drafted[0].usage}")
    return {name: values[1:] for name, values in rates.items()}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--cases", nargs="+", default=["edit", "novel", "crowd"])
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    random.seed(0)
    prompts, results = read_prompts(args), {"kvmem": {}, "no drafts": {}}
    for case in args.cases:
        for name, values in measure(case, prompts, args).items():
            results[name][f"{case}, tokens/s"] = values
    publish(compared(results), results, args.json)


if __name__ == "__main__":
    main()
