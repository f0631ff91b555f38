"""What the benchmarks share: prompts of a given length, summaries, and the machine's name."""

import argparse
import atexit
import json
import os
import statistics
import sys
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.utils import load_tokenizer

from kvmem import Engine
from kvmem_core.backends import device
from kvmem_core.cli.common import CPU_MODEL
from kvmem_core.cli.text import read_text
from kvmem_core.engine.instruments import Instruments
from kvmem_core.model.files import locate

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

Messages = list[dict[str, str]]


def arguments(description: str | None, *, json: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=CPU_MODEL, help="a hub id or a folder")
    parser.add_argument("--text", type=Path, required=True, help="a long text, such as WikiText-2")
    if json:
        parser.add_argument("--json", type=Path, help="also write the results here")
    return parser


class Prompts:
    """Passages of a text. Each call gives another, so that no cache has seen it."""

    def __init__(self, model: str, text: Path) -> None:
        self.tokenizer = load_tokenizer(locate(model))
        self.tokenizer.model_max_length = sys.maxsize  # or it warns of the text's length
        self.ids: list[int] = self.tokenizer.encode(read_text(text), add_special_tokens=False)
        self._start = 0

    def passage(self, tokens: int) -> str:
        if tokens >= len(self.ids):
            raise SystemExit(f"--text has {len(self.ids)} tokens, and {tokens} are needed")
        self._start = (self._start + 1009) % (len(self.ids) - tokens)
        return self.tokenizer.decode(self.ids[self._start : self._start + tokens]).strip()

    def briefing(self, tokens: int) -> Messages:
        """A system message and a question, about `tokens` long once rendered."""
        question = {"role": "user", "content": "Retell all of this at great length."}
        overhead = len(self.encode([{"role": "system", "content": ""}, question]))
        return [{"role": "system", "content": self.passage(tokens - overhead)}, question]

    def encode(self, messages: Messages, reply: bool = True) -> list[int]:
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=reply)


def turn(messages: Messages, reply: str, question: str) -> Messages:
    answer = {"role": "assistant", "content": reply}
    return [*messages, answer, {"role": "user", "content": question}]


def summary(values: Sequence[float]) -> str:
    """The median, and the range."""

    def short(value: float) -> str:
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    low, middle, high = (short(f(values)) for f in (min, statistics.median, max))
    return middle if low == high else f"{middle} ({low} to {high})"


def compared(
    results: Mapping[str, Mapping[str, Sequence[float]]], ours: Sequence[str] = ("kvmem",)
) -> list[dict[str, str]]:
    """A row for each label and a column for each contender. A peer's cell ends with our gain."""
    rows: dict[str, dict[str, str]] = {}
    for name, found in results.items():
        for label, values in found.items():
            cell = summary(values)
            if name not in ours and "kvmem" in results:
                ratio = statistics.median(values) / statistics.median(results["kvmem"][label])
                cell += f": {1 / ratio if label.endswith('/s') else ratio:.2f}×"
            rows.setdefault(label, {"": label})[name] = cell
    return list(rows.values())


def machine() -> dict[str, Any]:
    name = mx.device_info().get("device_name", device.kind())
    versions = {package: version(package) for package in ("mlx", "mlx-lm")}
    return {"device": name, "cores": os.cpu_count(), **versions}


def table(rows: Sequence[Mapping[str, object]]) -> str:
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    cells = [headings, *([str(row.get(heading, "")) for heading in headings] for row in rows)]
    first, *rest = (f"| {' | '.join(line)} |" for line in cells)
    return "\n".join([first, f"|{'---|' * len(headings)}", *rest])


def publish(rows: Sequence[Mapping[str, object]], results: object, path: Path | None) -> None:
    """Print a Markdown table, and write the raw results."""
    print(machine(), table(rows), sep="\n")
    if path:
        path.write_text(json.dumps({"machine": machine(), "table": rows, "results": results}))


def keep_loaded(model: str) -> None:
    """Hold a model's weights until exit, for later engines to share. A load is never timed."""
    atexit.register(Engine(model, disk_budget=0, memory_budget=0).close)


def never_stop(engine: Engine) -> Engine:
    Instruments(engine).ignore_eos()
    return engine
