"""Recurrent hybrids beside a dense model of their size, with random weights.

    python -m benchmarks.hybrids --text FILE

The three take turns in each run, so that a noisy host slows them alike.
"""

import collections
import contextlib
import tempfile
from pathlib import Path

from benchmarks import shapes
from benchmarks.common import arguments, publish, read_prompts
from kvmem_core.bench.contenders import Kvmem
from kvmem_core.bench.report import summary

SHAPES = ("small-dense", "small-delta", "small-mamba")


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    prompts, rates = read_prompts(args), collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        engines = {}
        for name in SHAPES:
            shapes.write(shapes.SHAPES[name], model := Path(folder, name), args.model)
            engine = Kvmem(str(model), prompts, model / "cache")
            engines[name] = stack.enter_context(contextlib.closing(engine))
        for _ in range(1 + args.repeats):  # the first compiles
            for name, engine in engines.items():
                seconds = engine.cold(prompts.briefing(args.context))
                rates["Prefill", name].append(args.context / seconds)
            for name, engine in engines.items():
                rates["Decode", name] += engine.decode([prompts.briefing(args.context)], 48, 1)
    rows = []
    for kind in ("Prefill", "Decode"):
        dense = rates[kind, SHAPES[0]][1:]
        rows.append({"": kind, f"{SHAPES[0]}, tokens/s": summary(dense)})
        for name in SHAPES[1:]:
            shares = [
                ours / other for ours, other in zip(rates[kind, name][1:], dense, strict=True)
            ]
            rows[-1][f"{name}, as a share"] = summary(shares)
    publish(rows, rows, args.json)


if __name__ == "__main__":
    main()
