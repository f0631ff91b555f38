"""Prefill, decode and resume, beside mlx-lm and llama.cpp. Each gets a process of its own.

    python -m benchmarks.speed --text FILE --cold 256 --decode 256 --resume 4096

Lengths are in tokens. `--decode` takes batches: `4096` is one agent, `8x2048` is eight alike, and
`1024..16384` is one agent at each multiple of the first length. Each `--llama-cpp` adds a
contender: `"F16=llama-server -m FILE -t 2 -fa on"`. A peer's figure ends with our gain over it.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import mlx.core as mx

from benchmarks.common import Prompts, arguments, publish, summary
from benchmarks.contenders import CONTENDERS
from benchmarks.llama_cpp import LlamaCpp
from kvmem_core.kernels import device

NEW_TOKENS = 32  # of a resumed turn, with the template's own

Results = dict[str, list[float]]


def lengths(batch: str) -> list[int]:
    if ".." in batch:
        step, last = map(int, batch.split(".."))
        return list(range(step, last + 1, step))
    count, _, length = batch.rpartition("x")
    return [int(length)] * int(count or 1)


def measure(name: str, args: argparse.Namespace) -> Results:
    results: Results = {}

    def note(label: str, values: list[float]) -> None:
        results[label] = values
        print(f"{name}: {label}: {summary(values)}", file=sys.stderr, flush=True)

    prompts = Prompts(args.model, args.text)
    # Every measurement drops its first run, in which kernels compile and shapes are planned.
    runs = range(args.repeats + 1)
    with tempfile.TemporaryDirectory() as folder:
        if name in CONTENDERS:
            contender = CONTENDERS[name](args.model, prompts, Path(folder))
        else:
            contender = LlamaCpp(dict(args.llama_cpp)[name], prompts, Path(folder))
        for length in args.cold:
            seconds = [contender.cold(prompts.briefing(length)) for _ in runs]
            note(f"First token, {length} cold, ms", [1000 * s for s in seconds[1:]])
        for length in args.resume:
            history = prompts.briefing(length)[:1]
            note(f"Stored size, {length}, MiB", [contender.store(history) / 2**20])
            for source in ("memory", "disk"):
                # Another length each time, as real turns have.
                questions = (prompts.passage(NEW_TOKENS - 10 + run) for run in runs)
                turns = ([*history, {"role": "user", "content": text}] for text in questions)
                seconds = [contender.resume(turn, source) for turn in turns]
                note(f"First token, {length} from {source}, ms", [1000 * s for s in seconds[1:]])
            contender.forget()
        for batch in args.decode:
            mx.reset_peak_memory()
            briefings = [prompts.briefing(length) for length in lengths(batch)]
            note(
                f"Decode, {batch}, tokens/s",
                contender.decode(briefings, args.tokens, len(runs))[1:],
            )
            if (
                device.kind() != "cpu" and name in CONTENDERS
            ):  # our CPU kernels keep their memory outside MLX
                note(f"Peak memory, {batch}, GiB", [mx.get_peak_memory() / 2**30])
        contender.close()
    return results


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--cold", type=int, nargs="*", default=[])
    parser.add_argument("--resume", type=int, nargs="*", default=[])
    parser.add_argument("--decode", nargs="*", default=[])
    parser.add_argument("--tokens", type=int, default=64, help="decoded in each run")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", choices=CONTENDERS, nargs="*", default=list(CONTENDERS))
    parser.add_argument(
        "--llama-cpp", type=lambda text: text.split("=", 1), action="append", default=[]
    )
    args = parser.parse_args()
    results = {}
    for name in [*args.only, *dict(args.llama_cpp)]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[name] = process.submit(measure, name, args).result()
    rows: dict[str, dict[str, str]] = {}
    for name, found in results.items():
        for label, values in found.items():
            cell = summary(values)
            if name != "kvmem" and "kvmem" in results:
                ratio = statistics.median(values) / statistics.median(results["kvmem"][label])
                cell += f": {1 / ratio if label.endswith('/s') else ratio:.2f}×"
            rows.setdefault(label, {"": label})[name] = cell
    publish(list(rows.values()), results, args.json)


if __name__ == "__main__":
    main()
