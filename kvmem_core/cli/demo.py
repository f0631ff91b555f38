"""`kvmem demo`: agents answer, their process ends, and a new one resumes them."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import click

from kvmem_core.cli.common import default_model, print_table, report
from kvmem_core.config import format_size
from kvmem_core.model.files import locate


@click.command()
@click.option("--model", help="A hub id or a folder. Default: a small one that suits the device.")
def demo(model: str | None) -> None:
    """Three LangGraph agents read long briefings. A second process resumes them from disk."""
    if not importlib.util.find_spec("langgraph"):
        raise click.ClickException(
            'the demo needs LangGraph. In your clone of kvmem, run: pip install ".[langchain]"'
        )
    model = model or default_model()
    locate(model)  # downloads it, so that neither run is timed with that
    with tempfile.TemporaryDirectory(prefix="kvmem-demo-") as name:
        folder = Path(name)
        report(False, None, f"First process: three agents read their briefings on {model}.")
        cold = _run(model, folder)
        report(False, None, "", "That process has ended. A second one resumes the agents.")
        resumed = _run(model, folder)
        size = sum(path.stat().st_size for path in folder.rglob("*.safetensors"))
    click.echo()
    print_table(
        [
            {
                "Agent": second["agent"],
                "Tokens reused": f"{second['cached_tokens']} of {second['prompt_tokens']}",
                "From": second["source"],
                "First token, cold": f"{first['first_token']:.2f} s",
                "Resumed": f"{second['first_token']:.2f} s",
                "Sooner": f"{first['first_token'] / second['first_token']:.0f}x",
            }
            for first, second in zip(cold, resumed, strict=True)
        ]
    )
    click.echo(f"\nThe caches took {format_size(size)} in a temporary folder, now removed.")


def _run(model: str, folder: Path) -> list[dict[str, Any]]:
    # -P keeps the current folder, and whatever `kvmem` it may hold, off the import path.
    command = [sys.executable, "-P", "-m", "kvmem._demo", model, str(folder)]
    local = os.environ | {"KVMEM_REMOTE_CACHE": ""}  # the demo leaves nothing behind
    if status := subprocess.run(command, check=False, env=local).returncode:
        raise click.ClickException(f"the demo's process failed with status {status}")
    return json.loads((folder / "turns.json").read_text())
