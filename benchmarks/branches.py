"""Unnamed conversations under one system prompt: what a turn reuses and costs, as they multiply.

    python -m benchmarks.branches --text FILE [--conversations 40 2000]

The model is a tiny random one, so that its own time hides nothing.
"""

import statistics
import tempfile
import time
from pathlib import Path

from benchmarks import shapes
from benchmarks.common import arguments, publish, read_prompts, turn
from kvmem import Engine
from kvmem_core.bench.prompts import Messages
from kvmem_core.bench.report import summary

TINY = shapes.SHAPES["small-dense"] | {"num_hidden_layers": 1, "hidden_size": 64}
TIMED = 40


def round_of(engine: Engine, talks: list[Messages]) -> tuple[list[float], float]:
    """Give each conversation a turn, in place. Returns their times, and the share reused."""
    times, shares = [], []
    for number, messages in enumerate(talks):
        start = time.perf_counter()
        reply = engine.chat(messages, max_tokens=1, temperature=0)
        times.append(1000 * (time.perf_counter() - start))
        shares.append(reply.usage.cached_tokens / reply.usage.prompt_tokens)
        talks[number] = turn(messages, reply.text, "Go on.")
    engine.flush()
    return times, statistics.mean(shares)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--conversations", type=int, nargs="+", default=[40, 2000])
    args = parser.parse_args()
    prompts, rows = read_prompts(args), []
    system = {"role": "system", "content": prompts.passage(100)}
    for count in args.conversations:
        talks = [[system, {"role": "user", "content": prompts.passage(200)}] for _ in range(count)]
        row = {"Conversations": count}
        with tempfile.TemporaryDirectory() as folder:
            shapes.write(TINY, model := Path(folder, "model"), args.model)
            for label in ("", ", restarted"):
                with Engine(model, cache_dir=Path(folder, "cache"), progress=False) as engine:
                    if not label:
                        round_of(engine, talks)
                        some = talks[:: count // TIMED]
                    times, share = round_of(engine, some)
                row |= {f"Reused{label}": f"{share:.0%}", f"A turn{label}, ms": summary(times)}
        rows.append(row)
    publish(rows, rows, args.json)


if __name__ == "__main__":
    main()
