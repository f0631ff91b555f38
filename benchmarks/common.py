"""What the benchmarks share: their arguments, and how they publish results."""

import argparse
import atexit
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from kvmem import Engine
from kvmem_core.bench.instruments import Instruments
from kvmem_core.bench.prompts import Messages, Prompts
from kvmem_core.bench.report import machine, table
from kvmem_core.cli.common import CPU_MODEL
from kvmem_core.cli.text import read_text

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def arguments(description: str | None, *, json: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=CPU_MODEL, help="a hub id or a folder")
    parser.add_argument("--text", type=Path, required=True, help="a long text, such as WikiText-2")
    if json:
        parser.add_argument("--json", type=Path, help="also write the results here")
    return parser


def read_prompts(args: argparse.Namespace) -> Prompts:
    return Prompts(args.model, read_text(args.text))


def turn(messages: Messages, reply: str, question: str) -> Messages:
    answer = {"role": "assistant", "content": reply}
    return [*messages, answer, {"role": "user", "content": question}]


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
