"""What is timed of a contender: cold turns, resumed turns and decodes."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from kvmem_core.bench.contenders import GREEDY, SOURCES, Contender
from kvmem_core.bench.prompts import Messages, Prompts

T = TypeVar("T")
Figures = Iterator[tuple[str, list[float]]]

TURN_TOKENS = 256
_NEW_TOKENS = 32  # of a resumed turn
_TOOL = {
    "name": "search_notes",
    "description": "Search the notes.",
    "parameters": {
        "type": "object",
        "properties": {"query": {"type": "string"}, "limit": {"type": "integer"}},
        "required": ["query"],
    },
}
_SAMPLED = {**GREEDY, "temperature": 0.7, "top_p": 0.8, "top_k": 20}  # Qwen3-4B-Instruct's defaults
MANNERS: dict[str, Mapping[str, Any]] = {
    "": GREEDY,
    "sampled": _SAMPLED,
    "tools": {**_SAMPLED, "tools": [{"type": "function", "function": _TOOL}]},
}


@dataclass(frozen=True)
class Workload:
    """Lengths are in tokens. A batch is like `4096`, `8x2048:sampled` or `1024..16384`."""

    cold: Sequence[int] = ()
    resume: Sequence[int] = ()
    turn: Sequence[int] = ()  # at these lengths, whole replies are timed too
    decode: Sequence[str] = ()
    tokens: int = 64  # decoded in each run
    repeats: int = 5
    new: Sequence[int] = ()  # turns that add this many tokens are resumed from memory too


def lengths(batch: str) -> list[int]:
    """Return the length of each agent in a batch."""
    batch = batch.partition(":")[0]
    if ".." in batch:
        step, last = map(int, batch.split(".."))
        return list(range(step, last + 1, step))
    count, _, length = batch.rpartition("x")
    return [int(length)] * int(count or 1)


def turns(contender: Contender, prompts: Prompts, work: Workload) -> Figures:
    """Time cold and resumed turns. Each drops its first run, in which kernels compile."""
    runs = range(work.repeats + 1)
    for length in sorted({*work.cold, *work.resume}):
        replies = {1: "First token", **({TURN_TOKENS: "Whole turn"} if length in work.turn else {})}
        for reply, label in replies.items() if length in work.cold else ():
            times = [contender.cold(prompts.briefing(length), reply) for _ in runs]
            yield f"{label}, {length} cold, ms", [1000 * seconds for seconds in times[1:]]
        if length not in work.resume:
            continue
        history = prompts.briefing(length)[:1]
        yield f"Stored size, {length}, MiB", [contender.store(history) / 2**20]
        for new in work.new:  # first, while the history is still in memory
            asked = _questions(prompts, history, new, runs)
            times = [contender.resume(messages, "memory") for messages in asked]
            yield f"First token, {length} + {new} from memory, ms", [1000 * s for s in times[1:]]
        for source in SOURCES:
            for reply, label in replies.items():
                asked = _questions(prompts, history, _NEW_TOKENS, runs)
                times = [contender.resume(messages, source, reply) for messages in asked]
                yield f"{label}, {length} from {source}, ms", [1000 * s for s in times[1:]]
        contender.forget()


def _questions(prompts: Prompts, history: Messages, tokens: int, runs: range) -> list[Messages]:
    """Each adds about this many tokens, with the template's own. Real turns differ in length."""
    texts = [prompts.passage(tokens - 10 + run) for run in runs]
    return [[*history, {"role": "user", "content": text}] for text in texts]


def decodes(contender: Contender, prompts: Prompts, work: Workload) -> Figures:
    """Time each batch's decode, and drop its first run."""
    for batch in work.decode:
        briefings = [prompts.briefing(length) for length in lengths(batch)]
        options = MANNERS[batch.partition(":")[2]]
        rates = contender.decode(briefings, work.tokens, work.repeats + 1, options)
        yield f"Decode, {batch}, tokens/s", rates[1:]


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function in a process of its own, so that no contender pays for another's memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _stay_local) as process:
        return process.submit(function, *arguments).result()


def _stay_local() -> None:
    os.environ.pop("KVMEM_REMOTE_CACHE", None)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
