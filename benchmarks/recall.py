"""Whether agents remember through the 4-bit cache what they would with no cache at all.

    python -m benchmarks.recall --text FILE [--cases 20]

Retention  A six-digit code is given in phase 1 and asked for in phase 10. Each phase is a restart.
Relay      A code passes through five agents. Each reads other text before it passes the code on.
Tools      A stored conversation names a city and a number, and a later turn needs the right call.

"Recomputed" sends the same messages to a 16-bit engine that has stored nothing. Facts lie past the
first page and before the last, since those two are never quantized.
"""

import itertools
import random
import tempfile
from collections.abc import Callable
from typing import Any

from benchmarks.common import arguments, publish, read_prompts, turn
from kvmem import Engine, Reply
from kvmem_core.bench.prompts import Messages, Prompts

CITIES = ["Paris", "Lima", "Oslo", "Cairo", "Tokyo", "Dublin", "Nairobi", "Sydney"]
TOOLS = {"get_forecast": "Get the weather forecast", "book_hotel": "Book a hotel"}


class Trial:
    """With `cached`, each history is computed a piece at a time, by one engine after another."""

    def __init__(self, model: str, folder: str, cached: bool) -> None:
        options: dict[str, Any] = {"cache_dir": folder} if cached else {"disk_budget": 0}
        self._open = lambda: Engine(model, kv_bits=4 if cached else 16, progress=False, **options)
        self._cached = cached

    def store(self, talks: list[Messages], **options: Any) -> None:
        if self._cached:
            with self._open() as engine:
                for number, messages in enumerate(talks):
                    engine.prime(messages, agent=str(number), **options)

    def ask(self, talks: list[Messages], **options: Any) -> list[Reply]:
        with self._open() as engine:
            replies = [
                engine.chat(messages, agent=str(number), temperature=0, **options)
                for number, messages in enumerate(talks)
            ]
        assert not self._cached or all(reply.cache.source == "disk" for reply in replies)
        return replies


def told(prompts: Prompts, fact: str) -> Messages:
    system = {"role": "system", "content": prompts.passage(80)}
    return [system, {"role": "user", "content": f"Remember this. {fact}"}]


def recite(trial: Trial, talks: list[Messages]) -> list[str]:
    begun = {"role": "assistant", "content": "The secret code is"}
    talks = [[*turn(talk, "Noted.", "What is the secret code?"), begun] for talk in talks]
    return [reply.text.strip()[:6] for reply in trial.ask(talks, max_tokens=7)]


def draw_codes(cases: int) -> list[str]:
    return list(map(str, random.Random(0).sample(range(100_000, 1_000_000), cases)))


def retention(trial: Trial, prompts: Prompts, cases: int) -> list[bool]:
    talks = [told(prompts, f"The secret code is {code}.") for code in draw_codes(cases)]
    trial.store(talks)
    for _ in range(8):
        talks = [turn(talk, "Noted.", prompts.passage(64)) for talk in talks]
        trial.store(talks)
    return [a == b for a, b in zip(recite(trial, talks), draw_codes(cases), strict=True)]


def relay(trial: Trial, prompts: Prompts, cases: int) -> list[bool]:
    codes = draw_codes(cases)
    for _ in range(5):
        talks = [told(prompts, f"The secret code is {code}.") for code in codes]
        talks = [turn(talk, "Noted.", prompts.passage(96)) for talk in talks]
        trial.store(talks)
        codes = recite(trial, talks)
    return [a == b for a, b in zip(codes, draw_codes(cases), strict=True)]


def tools(trial: Trial, prompts: Prompts, cases: int) -> list[bool]:
    fields = {"city": {"type": "string"}, "days": {"type": "integer"}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    offered = [
        {"type": "function", "function": {"name": name, "description": does, "parameters": schema}}
        for name, does in TOOLS.items()
    ]
    wanted = random.Random(0).choices(list(itertools.product(TOOLS, CITIES, range(2, 10))), k=cases)
    talks = [told(prompts, f"My trip is to {city}, for {days} days.") for _, city, days in wanted]
    talks = [turn(talk, "Noted.", prompts.passage(64)) for talk in talks]
    options = {"tools": offered, "tool_choice": "required", "parallel_tool_calls": False}
    trial.store(talks, **options)
    requests = (f"{TOOLS[name]} for my trip's city and days." for name, _, _ in wanted)
    talks = [turn(talk, "Noted.", text) for talk, text in zip(talks, requests, strict=True)]
    return [
        [(call.name, call.arguments) for call in reply.tool_calls]
        == [(name, {"city": city, "days": days})]
        for reply, (name, city, days) in zip(
            trial.ask(talks, max_tokens=64, **options), wanted, strict=True
        )
    ]


TASKS: dict[str, Callable[[Trial, Prompts, int], list[bool]]] = {
    "Retention": retention,
    "Relay": relay,
    "Tools": tools,
}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--cases", type=int, default=20)
    args = parser.parse_args()
    results: dict[str, dict[str, list[bool]]] = {name: {} for name in TASKS}
    for label, cached in [("From the 4-bit cache", True), ("Recomputed", False)]:
        prompts = read_prompts(args)  # the same passages for both
        for name, task in TASKS.items():
            with tempfile.TemporaryDirectory() as folder:
                results[name][label] = task(Trial(args.model, folder, cached), prompts, args.cases)
    rows = [
        {"": name} | {label: f"{sum(right)} of {len(right)}" for label, right in found.items()}
        for name, found in results.items()
    ]
    publish(rows, results, args.json)


if __name__ == "__main__":
    main()
