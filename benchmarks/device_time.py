"""How long an NVIDIA GPU works on one agent's decode step: what the fastest host would leave.

    python -m benchmarks.device_time --text FILE --model M [--contexts 4096 32768]

It needs `pip install torch`, whose profiler sees every kernel of the process, MLX's too.
"""

import functools
import json
import math
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from benchmarks.common import arguments, publish, read_prompts
from benchmarks.speed import CONTENDERS
from kvmem_core.backends import device
from kvmem_core.bench.prompts import Prompts
from kvmem_core.bench.report import compared

STEPS = 64


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """Of starts and lengths. Kernels that run side by side count once."""
    total, reached = 0.0, -math.inf
    for start, length in sorted(spans):
        total += max(0, start + length - max(start, reached))
        reached = max(reached, start + length)
    return total


def busy_ms(work: Callable[[], object], folder: Path) -> float:
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        work()
    profiler.export_chrome_trace(str(trace := folder / "trace.json"))
    events = json.loads(trace.read_text())["traceEvents"]
    return covered((e["ts"], e["dur"]) for e in events if e.get("cat") == "kernel") / 1000


def step_ms(contender: Any, prompts: Prompts, context: int, runs: int, folder: Path) -> list[float]:
    """The difference between a long reply and a short one, so that the prompt drops out."""
    messages = prompts.briefing(context)
    contender.store(messages[:1])
    reply = functools.partial(contender.resume, messages, "memory")
    reply(2 + STEPS)  # compiles kernels
    short, long = (functools.partial(reply, tokens) for tokens in (2, 2 + STEPS))
    times = [(busy_ms(long, folder) - busy_ms(short, folder)) / STEPS for _ in range(runs)]
    contender.forget()
    return times


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--contexts", type=int, nargs="+", default=[4096, 32768])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if device.kind() != "cuda":
        raise SystemExit("this benchmark needs an NVIDIA GPU")
    prompts = read_prompts(args)
    results = {}
    for name, kind in CONTENDERS.items():
        with tempfile.TemporaryDirectory() as folder:
            contender = kind(args.model, prompts, Path(folder))
            results[name] = {
                f"A step at {n}, ms": step_ms(contender, prompts, n, args.repeats, Path(folder))
                for n in args.contexts
            }
            contender.close()
    publish(compared(results), results, args.json)


if __name__ == "__main__":
    main()
