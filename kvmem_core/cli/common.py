"""What the commands share: the engine's options, and printing text that came from users."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

F = TypeVar("F", bound=Callable[..., Any])

CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPU_MODEL = "mlx-community/Qwen3-4B-Instruct-2507-4bit"

_STORE_OPTIONS = {
    "cache-dir": "Where caches are stored.",
    "namespace": "Keeps one project's agents apart from another's.",
    "disk-budget": "Such as 20GiB. 0 writes nothing.",
    "remote-cache": "A shared tier: s3://BUCKET/PREFIX or file:///FOLDER.",
}
_MODEL_OPTIONS = {
    "memory-budget": "For caches, such as 2GiB.",
    "kv-bits": "4, 8, or 16 for no quantization.",
    "adapter-path": "A folder with a LoRA adapter.",
    "context-length": "The most tokens in a prompt and its reply. Default: the model's.",
    "revision": "A branch, tag or commit of a hub model.",
    "image-sources": "Folders and web addresses that messages may name images in, with commas.",
}

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def _options(helps: Mapping[str, str]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for name, text in reversed(list(helps.items())):
            command = click.option(f"--{name}", metavar="VALUE", help=text)(command)
        return command

    return decorate


def store_options(command: F) -> F:
    return _options(_STORE_OPTIONS)(command)


def engine_options(command: F) -> F:
    """Add the engine's options. `Engine` checks their values, and reads the environment."""
    text = "Check several drafted tokens in one step. Default: on."
    command = click.option("--speculate/--no-speculate", default=None, help=text)(command)
    return _options(_STORE_OPTIONS | _MODEL_OPTIONS)(command)


def default_model() -> str:
    from kvmem_core.backends import device

    return CPU_MODEL if device.kind() == "cpu" else GPU_MODEL


def printable(text: str, *, one_line: bool = False) -> str:
    """Escape the characters that would steer a terminal."""
    text = _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)
    return text.replace("\n", "\\n").replace("\t", "\\t") if one_line else text


def json_option(command: F) -> F:
    return click.option("--json", "as_json", is_flag=True, help="Print JSON.")(command)


def report(as_json: bool, value: object, *lines: str) -> None:
    """Print `value` for programs, or `lines` for people."""
    if as_json:
        click.echo(json.dumps(value, indent=2))
    else:
        click.echo("\n".join(printable(line, one_line=True) for line in lines))


def print_table(rows: Sequence[Mapping[str, object]]) -> None:
    """The keys are the headings. Cells are plain text, never markup."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading, first in rows[0].items():
        numeric = str(first)[:1].isdigit() and bool(table.columns)
        table.add_column(heading, justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell), one_line=True)) for cell in row.values()))
    console = Console()
    if not console.is_terminal:
        console.width = 10_000  # a pipe gets whole lines
    console.print(table)
