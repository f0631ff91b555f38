"""A turn with a screenshot: cold, resumed by a new engine, and cold in transformers.

    python -m benchmarks.towers [--model M] [--size 1280x800] [--transformers]
    python -m benchmarks.towers --qwen [--bits 4]

`--qwen` runs Qwen3.5-4B's shapes with random weights, and needs no download.
`--transformers` is for SmolVLM, and needs the torch that `python3 run slow` installs. It gets the
tiles that kvmem chose, and runs in float32, and in bfloat16 too where the CPU has that.
No model's load is timed.
"""

import argparse
import collections
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from PIL import Image, ImageDraw, ImageFont

from benchmarks import shapes
from benchmarks.common import never_stop, publish, turn
from kvmem import Engine, image_block
from kvmem_core.bench.report import compared
from kvmem_core.model.files import locate
from tests.vision.families import KINDS, tower_weights, write_settings

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What is on this screen?"
_QWEN_TOWER = json.loads("""{
    "depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "patch_size": 16,
    "num_position_embeddings": 2304, "out_hidden_size": 2560}""")

Results = dict[str, list[float]]


def write_qwen(folder: Path, bits: int | None) -> None:
    """The tower stays in 16 bits, as it does in most quantized checkpoints."""
    tiny = KINDS["qwen3_5"]
    config = tiny.config | shapes.SHAPES["qwen3.5-4b"] | {"vision_config": _QWEN_TOWER}
    model, config = shapes.build(config, bits)
    weights = dict(tree_flatten(model.parameters()))
    weights |= {name: w.astype(mx.bfloat16) for name, w in tower_weights(config).items()}
    write_settings(
        folder, tiny._replace(config=config, processor=tiny.processor | {"patch_size": 16})
    )
    mx.save_safetensors(str(folder / "model.safetensors"), weights)


def screenshot(size: tuple[int, int], seed: int) -> list[dict[str, Any]]:
    """Return a conversation of one question, about a screen of numbers."""
    dice = random.Random(seed)
    image = Image.new("RGB", size, "white")
    lines = [f"Order {dice.randrange(10**6)} ships from gate {n}" for n in range(size[1] // 40)]
    font = ImageFont.load_default(28)
    ImageDraw.Draw(image).multiline_text((20, 10), "\n".join(lines), "black", font, spacing=12)
    blocks = [image_block(image), {"type": "text", "text": QUESTION}]
    return [{"role": "user", "content": blocks}]


def measure(model: str, conversations: list[Any], tokens: int) -> Results:
    """The first conversation only warms up: it loads the tower, and compiles kernels."""
    results: Results = collections.defaultdict(list)

    def timed(engine: Engine, label: str, messages: Any, number: int) -> Any:
        began = time.perf_counter()
        reply = engine.chat(messages, agent=f"a{number}", max_tokens=tokens, temperature=0)
        if number:
            results[f"{label}: whole turn, ms"].append(1000 * (time.perf_counter() - began))
            results[f"{label}: first token, ms"].append(1000 * reply.timing.first_token)
            results[f"{label}: prompt tokens"].append(reply.usage.prompt_tokens)
            results[f"{label}: cached tokens"].append(reply.usage.cached_tokens)
        engine.flush()
        return turn(messages, reply.text, "And what is at the top?")

    with tempfile.TemporaryDirectory() as cache:
        with never_stop(Engine(model, cache_dir=cache)) as engine:
            later = [timed(engine, "cold", each, n) for n, each in enumerate(conversations)]
        with never_stop(Engine(model, cache_dir=cache)) as engine:
            for number, messages in enumerate(later):
                timed(engine, "resumed from disk", messages, number)
    return results


def measure_transformers(model: str, conversations: list[Any], tokens: int, prompt: int) -> Any:
    work = json.dumps([str(locate(model)), conversations, tokens, prompt])
    command = [sys.executable, "-m", "benchmarks.towers_peer"]
    output = subprocess.run(command, input=work, text=True, stdout=subprocess.PIPE, check=True)
    return json.loads(output.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=SMOLVLM, help="a hub id or a folder")
    parser.add_argument("--qwen", action="store_true")
    parser.add_argument("--bits", type=int, help="of --qwen's text weights")
    parser.add_argument("--size", default="1280x800")
    parser.add_argument("--tokens", type=int, default=16, help="in each reply")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--transformers", action="store_true")
    parser.add_argument("--json", type=Path, help="also write the results here")
    args = parser.parse_args()
    width, height = map(int, args.size.split("x"))
    conversations = [screenshot((width, height), seed) for seed in range(args.repeats + 1)]
    with tempfile.TemporaryDirectory() as folder:
        if args.qwen:
            write_qwen(Path(folder), args.bits)
            mx.clear_cache()
        results = {
            "kvmem": measure(folder if args.qwen else args.model, conversations, args.tokens)
        }
    if args.transformers:
        prompt = int(results["kvmem"]["cold: prompt tokens"][0])
        results |= measure_transformers(args.model, conversations, args.tokens, prompt)
    publish(compared(results), results, args.json)


if __name__ == "__main__":
    main()
