"""Perplexity and KL of the quantized cache, in chunks of one page, second halves scored.

python -m benchmarks.quality --text FILE [--window 2048] [--windows 8]
"""

import dataclasses

import numpy as np

from benchmarks.common import arguments, publish, read_prompts
from kvmem_core.config import Config
from kvmem_core.engine.quality import measure
from kvmem_core.model.model import Model


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--window", type=int, default=2048)
    parser.add_argument("--windows", type=int, default=8, help="spread evenly over the text")
    parser.add_argument("--bits", type=int, nargs="*", default=[8, 4])
    args = parser.parse_args()
    ids = np.array(read_prompts(args).ids, np.int32)
    starts = np.linspace(0, len(ids) - args.window, args.windows, dtype=int)
    model = Model(args.model, Config.parse({}), lambda key, compute: compute())
    losses = measure(model, [ids[start : start + args.window] for start in starts], args.bits)
    rows = [
        {
            "kv_bits": bits,
            "KL": f"{loss.kl:.5f}",
            "Perplexity": f"{loss.perplexity:.3f}",
            "Change": f"{loss.perplexity / losses[16].perplexity - 1:+.2%}",
            "Same likeliest token": f"{loss.agreement:.1%}",
        }
        for bits, loss in losses.items()
    ]
    publish(rows, {bits: dataclasses.asdict(loss) for bits, loss in losses.items()}, args.json)


if __name__ == "__main__":
    main()
