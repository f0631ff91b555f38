"""What a cached image saves, and what a quantized cache loses of it.

    python -m benchmarks.images restart [--repeats 3]
    python -m benchmarks.images fidelity [--pictures 54] [--bits 16 4 8]

`restart` times the first token of a question about a screenshot, and then of a follow-up in a new
process. `fidelity` has the model read six-digit numbers from pictures in full pages.
"""

import argparse
import contextlib
import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from benchmarks.common import publish, turn
from kvmem import Engine, image_block

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
NUMBERS = 6  # in each picture
# Longer than a page. It keeps a picture out of the first page and the last, which are exact.
PADDING = "You look at pictures for a warehouse, and answer briefly and exactly. " * 6


def drawn(lines: list[str], size: tuple[int, int], font: int) -> dict:
    image = Image.new("RGB", size, "white")
    text = "\n".join(lines)
    ImageDraw.Draw(image).text((40, 40), text, "black", ImageFont.load_default(font), spacing=20)
    return image_block(image)


def tiles_run(engine: Engine) -> int:
    return engine._worker.call(lambda core: core.looking.tiles_run)


def one_turn(args: argparse.Namespace) -> None:
    """Run in a process of its own. The second run in a folder asks the follow-up."""
    lines = [f"Order {4100 + n}: {17 * n + 3} boxes for gate {n}" for n in range(1, 11)]
    question = [drawn(lines, (1280, 800), 44), "What is on this screen?"]
    messages = [{"role": "user", "content": question}]
    answer = args.folder / "answer.txt"
    if answer.exists():
        messages = turn(messages, answer.read_text(), "Which order is first?")
    with Engine(args.model, cache_dir=args.folder / "cache") as engine:
        reply = engine.chat(messages, agent="viewer", max_tokens=16, temperature=0)
        row = {
            "First token, s": reply.timing.first_token,
            "Prompt tokens": reply.usage.prompt_tokens,
            "Reused tokens": reply.usage.cached_tokens,
            "Tiles through the tower": tiles_run(engine),
        }
    answer.write_text(reply.text)
    print(json.dumps(row))


def restart(args: argparse.Namespace) -> None:
    results: dict[str, list[dict]] = {"Cold": [], "Follow-up, in a new process": []}
    for _ in range(args.repeats):
        with tempfile.TemporaryDirectory() as folder:
            command = ["-m", "benchmarks.images", "turn", "--model", args.model, "--folder", folder]
            for runs in results.values():
                runs.append(json.loads(subprocess.check_output([sys.executable, *command])))
    rows = [
        {"Turn": name} | {key: round(statistics.median(r[key] for r in runs), 3) for key in runs[0]}
        for name, runs in results.items()
    ]
    publish(rows, results, args.json)


class SharedTower:
    """Gives all the engines the features of the picture at hand, from one run of the tower."""

    def __init__(self) -> None:
        self.tower = None
        self.features: dict[bytes, object] = {}

    def install(self, core) -> None:
        self.tower = self.tower or core.model.tower
        core.model.tower = self

    def run(self, tile):
        key = tile.pixels.tobytes()
        if key not in self.features:
            self.features[key] = yield from self.tower.run(tile)
        return self.features[key]


def fidelity(args: argparse.Namespace) -> None:
    dice = random.Random(0)
    tower = SharedTower()
    read: dict[int, list[bool]] = {bits: [] for bits in args.bits}
    with contextlib.ExitStack() as stack:
        engines = {}
        for bits in args.bits:
            # In chunks of a page, the text after a picture reads it as a later turn would.
            engine = Engine(args.model, disk_budget=0, kv_bits=bits, prefill_chunk=64)
            engines[bits] = stack.enter_context(engine)
            engine._worker.call(tower.install)
        for _ in range(args.pictures):
            numbers = [str(dice.randrange(10**5, 10**6)) for _ in range(NUMBERS)]
            picture = drawn(numbers, (512, 512), dice.choice([28, 36, 44]))
            messages = [
                {"role": "user", "content": [PADDING, picture, PADDING + "Read all the numbers."]}
            ]
            tower.features.clear()
            for bits, engine in engines.items():
                reply = engine.chat(messages, max_tokens=9 * NUMBERS + 10, temperature=0)
                read[bits] += [number in reply.text for number in numbers]
            print({bits: f"{sum(r)}/{len(r)}" for bits, r in read.items()}, file=sys.stderr)
    first = args.bits[0]
    rows = [
        {
            "kv_bits": bits,
            "Numbers": len(right),
            "Read right": sum(right),
            f"Lost against {first} bits": sum(
                a > b for a, b in zip(read[first], right, strict=True)
            ),
            "Gained": sum(a < b for a, b in zip(read[first], right, strict=True)),
        }
        for bits, right in read.items()
    ]
    publish(rows, read, args.json)


def main() -> None:
    parts = {"restart": restart, "fidelity": fidelity, "turn": one_turn}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", default=MODEL, help="a hub id or a folder")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--pictures", type=int, default=54)
    parser.add_argument("--bits", type=int, nargs="+", default=[16, 4, 8])
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--json", type=Path, help="also write the results here")
    args = parser.parse_args()
    parts[args.part](args)


if __name__ == "__main__":
    main()
