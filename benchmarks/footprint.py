"""What one agent takes in memory and on disk, beside mlx-lm's own 16-bit cache.

    python -m benchmarks.footprint --text FILE --tokens 4096 [--shape gemma-3-12b]

With `--shape`, the model has that architecture's cache shapes around a narrow hidden state, so
that any machine can run it. Memory is what the pools have allocated once the engine is idle.
"""

import tempfile
import time
from pathlib import Path

import mlx.core as mx
import mlx_lm
from mlx_lm.models.cache import make_prompt_cache

from benchmarks import shapes
from benchmarks.common import arguments, publish
from kvmem import Engine
from kvmem_core.bench.instruments import Instruments
from kvmem_core.bench.prompts import Prompts
from kvmem_core.cli.text import read_text
from kvmem_core.model.files import locate

IDLE_SECONDS = 3


def stock_bytes(model: str, tokens: int) -> int:
    """After a prefill and a decode, which trims rotating caches. Shapes need no evaluation."""
    network, _ = mlx_lm.load(str(locate(model)), lazy=True)
    cache = make_prompt_cache(network)
    for count in (tokens - 1, 1):
        network(mx.zeros((1, count), mx.int32), cache=cache)
    total = 0
    for layer in cache:  # without the room that it keeps for growing
        keys = getattr(layer, "keys", None)
        total += layer.nbytes * (1 if keys is None else min(1, tokens / keys.shape[2]))
    return int(total)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--shape", choices=shapes.SHAPES)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), args.model
        if args.shape:
            narrow = {"hidden_size": 64, "intermediate_size": 64}
            config = shapes.SHAPES[args.shape]
            width = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
            shapes.write(config | narrow | {"head_dim": width}, folder / "model", args.model)
            model = str(folder / "model")
        with Engine(model, cache_dir=folder / "cache") as engine:
            messages = Prompts(model, read_text(args.text)).briefing(args.tokens - 2)
            engine.chat(messages, agent="a", max_tokens=1)
            engine.flush()
            time.sleep(IDLE_SECONDS)
            tokens = engine.agents.get("a").tokens
            memory = Instruments(engine).allocated()
        disk = sum(path.stat().st_size for path in (folder / "cache").rglob("*") if path.is_file())
        sizes = {"mlx-lm": stock_bytes(model, tokens), "memory": memory, "disk": disk}
    rows = [
        {
            f"{tokens} tokens": n,
            "MiB": f"{size / 2**20:.1f}",
            "Share": f"{size / sizes['mlx-lm']:.3f}",
        }
        for n, size in sizes.items()
    ]
    publish(rows, sizes | {"tokens": tokens}, args.json)


if __name__ == "__main__":
    main()
