"""Prefill, decode and resume, beside mlx-lm and llama.cpp. Each gets a process of its own.

    python -m benchmarks.speed --text FILE --cold 256 --decode 256 --resume 4096

Lengths are in tokens. `--decode` takes batches: `4096` is one agent, `8x2048` is eight alike, and
`1024..16384` is one agent at each multiple of the first length. A batch is greedy, unless it ends
in `:sampled` or `:tools`. Each `--llama-cpp` adds a contender: `"F16=llama-server -m FILE -t 2"`.
So does each `--variant`, which is kvmem with other weights: `"4-bit=FOLDER"`. A peer's figure ends
with our gain over it. Files go under TMPDIR, which must be on a disk for "from disk" to mean it.
"""

import argparse
import contextlib
import dataclasses
import itertools
import sys
import tempfile
from pathlib import Path

from benchmarks.common import arguments, publish, read_prompts
from benchmarks.llama_cpp import LlamaCpp
from kvmem_core.bench.contenders import Kvmem, MlxLm
from kvmem_core.bench.report import compared, summary
from kvmem_core.bench.speed import Workload, decodes, in_new_process, turns

CONTENDERS = {"kvmem": Kvmem, "mlx-lm": MlxLm}


def measure(name: str, args: argparse.Namespace) -> dict[str, list[float]]:
    kinds = {name: (kind, args.model) for name, kind in CONTENDERS.items()}
    kinds |= {name: (Kvmem, model) for name, model in args.variant}
    kinds |= {name: (LlamaCpp, command) for name, command in args.llama_cpp}
    (kind, subject), prompts, results = kinds[name], read_prompts(args), {}
    work = Workload(*(getattr(args, field.name) for field in dataclasses.fields(Workload)))
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(kind(subject, prompts, Path(folder))) as contender,
    ):
        parts = (part(contender, prompts, work) for part in (turns, decodes))
        for label, values in itertools.chain(*parts):
            results[label] = values
            print(f"{name}: {label}: {summary(values)}", file=sys.stderr, flush=True)
    return results


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--cold", type=int, nargs="*", default=[])
    parser.add_argument("--resume", type=int, nargs="*", default=[])
    parser.add_argument("--new", type=int, nargs="*", default=[], help="also resume with so many")
    parser.add_argument("--turn", type=int, nargs="*", default=[], help="time whole turns at these")
    parser.add_argument("--decode", nargs="*", default=[])
    parser.add_argument("--tokens", type=int, default=64, help="decoded in each run")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", choices=CONTENDERS, nargs="*", default=list(CONTENDERS))
    for option in ("--variant", "--llama-cpp"):
        parser.add_argument(option, type=lambda x: x.split("=", 1), action="append", default=[])
    args = parser.parse_args()
    names = [*args.only, *dict(args.variant), *dict(args.llama_cpp)]
    results = {name: in_new_process(measure, name, args) for name in names}
    publish(compared(results, ["kvmem", *dict(args.variant)]), results, args.json)


if __name__ == "__main__":
    main()
