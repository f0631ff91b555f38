"""From `python app.py` to the first token of a resumed turn, beside mlx-lm.

    python -m benchmarks.restart --text FILE [--tokens 1024] [--only kvmem] [--checkout FOLDER]

The model's files and the history are in the page cache. `--checkout` adds another version of kvmem.
"""

import os
import tempfile
from pathlib import Path

from benchmarks.common import arguments, publish, read_prompts
from kvmem_core.bench.report import compared
from kvmem_core.bench.restart import PROGRAMS, restarts


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=PROGRAMS, nargs="*", default=list(PROGRAMS))
    parser.add_argument("--checkout", type=Path)
    args = parser.parse_args()
    prompts = read_prompts(args)

    def measure(contender: str) -> dict[str, list[float]]:
        with tempfile.TemporaryDirectory() as folder:
            work = prompts, args.tokens, Path(folder), args.repeats
            return dict(restarts(contender, args.model, *work))

    results = {contender: measure(contender) for contender in args.only}
    if args.checkout:
        paths = [args.checkout, args.checkout / "integrations", os.environ.get("PYTHONPATH", "")]
        os.environ["PYTHONPATH"] = os.pathsep.join(map(str, paths))
        results[args.checkout.name] = measure("kvmem")
    publish(compared(results), results, args.json)


if __name__ == "__main__":
    main()
