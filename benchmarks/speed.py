"""Prefill, decode and resume, beside mlx-lm and llama.cpp. Each gets a process of its own.

    python -m benchmarks.speed --text FILE --cold 256 --decode 256 --resume 4096

Lengths are in tokens. `--decode` takes batches: `4096` is one agent, `8x2048` is eight alike, and
`1024..16384` is one agent at each multiple of the first length. Each `--llama-cpp` adds a
contender: `"F16=llama-server -m FILE -t 2 -fa on"`. So does each `--variant`, which is kvmem with
other weights: `"4-bit=FOLDER"`. A peer's figure ends with our gain over it.
"""

import argparse
import multiprocessing
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import mlx.core as mx

from benchmarks.common import Messages, Prompts, arguments, compared, publish, summary
from benchmarks.contenders import CONTENDERS, Kvmem
from benchmarks.llama_cpp import LlamaCpp
from kvmem_core.backends import device

NEW_TOKENS = 32  # of a resumed turn, with the template's own
REPLIES = (64, 256, 512)

Figures = Iterator[tuple[str, list[float]]]


def lengths(batch: str) -> list[int]:
    if ".." in batch:
        step, last = map(int, batch.split(".."))
        return list(range(step, last + 1, step))
    count, _, length = batch.rpartition("x")
    return [int(length)] * int(count or 1)


def figures(contender: Any, prompts: Prompts, args: argparse.Namespace) -> Figures:
    # Every measurement drops its first run, in which kernels compile and shapes are planned.
    runs = range(args.repeats + 1)

    def asked(history: Messages, run: int) -> Messages:
        """Another length each time, as real turns have."""
        return [*history, {"role": "user", "content": prompts.passage(NEW_TOKENS - 10 + run)}]

    def timed(length: int, case: str, turns: list[list[float]]) -> Figures:
        yield f"First token, {length} {case}, ms", [1000 * times[0] for times in turns[1:]]
        for reply in REPLIES if len(turns[-1]) > 1 else ():
            yield f"{reply} tokens, {length} {case}, s", [times[reply - 1] for times in turns[1:]]

    for length in sorted({*args.cold, *args.resume}):
        replies = [2, *[REPLIES[-1] if length in args.turn else 1] * args.repeats]
        if length in args.cold:
            turns = [contender.cold(prompts.briefing(length), reply) for reply in replies]
            yield from timed(length, "cold", turns)
        if length in args.resume:
            history = prompts.briefing(length)[:1]
            yield f"Stored size, {length}, MiB", [contender.store(history) / 2**20]
            for source, counts in [("memory", [1] * len(runs)), ("disk", replies)]:
                turns = [contender.resume(asked(history, n), source, counts[n]) for n in runs]
                yield from timed(length, f"from {source}", turns)
            contender.forget()
    for batch in args.decode:
        mx.reset_peak_memory()
        briefings = [prompts.briefing(length) for length in lengths(batch)]
        yield f"Decode, {batch}, tokens/s", contender.decode(briefings, args.tokens, len(runs))[1:]
        if device.kind() != "cpu" and not isinstance(contender, LlamaCpp):  # what MLX can see
            yield f"Peak memory, {batch}, GiB", [mx.get_peak_memory() / 2**30]


def measure(name: str, args: argparse.Namespace) -> dict[str, list[float]]:
    results = {}
    prompts = Prompts(args.model, args.text)
    with tempfile.TemporaryDirectory() as folder:
        kinds = {name: (kind, args.model) for name, kind in CONTENDERS.items()}
        kinds |= {name: (Kvmem, model) for name, model in args.variant}
        kinds |= {name: (LlamaCpp, command) for name, command in args.llama_cpp}
        kind, subject = kinds[name]
        contender = kind(subject, prompts, Path(folder))
        try:
            for label, values in figures(contender, prompts, args):
                results[label] = values
                print(f"{name}: {label}: {summary(values)}", file=sys.stderr, flush=True)
        finally:
            contender.close()
    return results


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--cold", type=int, nargs="*", default=[])
    parser.add_argument("--resume", type=int, nargs="*", default=[])
    parser.add_argument("--turn", type=int, nargs="*", default=[], help="time whole turns at these")
    parser.add_argument("--decode", nargs="*", default=[])
    parser.add_argument("--tokens", type=int, default=64, help="decoded in each run")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", choices=CONTENDERS, nargs="*", default=list(CONTENDERS))
    for option in ("--variant", "--llama-cpp"):
        parser.add_argument(option, type=lambda x: x.split("=", 1), action="append", default=[])
    args = parser.parse_args()
    results = {}
    for name in [*args.only, *dict(args.variant), *dict(args.llama_cpp)]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[name] = process.submit(measure, name, args).result()
    publish(compared(results, ["kvmem", *dict(args.variant)]), results, args.json)


if __name__ == "__main__":
    main()
