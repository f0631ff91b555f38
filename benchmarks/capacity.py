"""How many agents a memory budget holds, beside mlx-lm's own 16-bit caches.

    python -m benchmarks.capacity --text FILE [--tokens 8192] [--budget 32GiB]

Agents are added until the first is evicted. The budget also covers our prefill's exact pages.
"""

import itertools

from benchmarks.common import arguments, publish, read_prompts
from benchmarks.footprint import stock_bytes
from kvmem import Engine
from kvmem_core.config import parse_size


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--budget", type=lambda text: parse_size("budget", text), default="32GiB")
    args = parser.parse_args()
    prompts = read_prompts(args)
    with Engine(args.model, memory_budget=args.budget, disk_budget=0, progress=False) as engine:
        for count in itertools.count(1):
            engine.prime(prompts.briefing(args.tokens), agent=str(count))
            if (held := sum(info.tier == "hot" for info in engine.agents.list())) < count:
                break
    results = {"kvmem": held, "mlx-lm": args.budget / stock_bytes(args.model, args.tokens)}
    row = {"": f"Agents of {args.tokens} in {args.budget / 2**30:g} GiB", "kvmem": held}
    row["mlx-lm"] = f"{results['mlx-lm']:.1f}: {held / results['mlx-lm']:.2f}×"
    publish([row], results, args.json)


if __name__ == "__main__":
    main()
