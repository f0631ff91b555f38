"""The `kvmem` command."""

import importlib
import logging
from typing import Any

import click

from kvmem_core.cli.common import printable
from kvmem_core.errors import KVMemError

# Each is the function of that name in the module of that name.
_COMMANDS = ("demo", "chat", "agents", "serve", "launch", "token", "doctor", "bench")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        return getattr(importlib.import_module(f"{__name__}.{cmd_name}"), cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KVMemError as error:
            raise click.ClickException(printable(str(error))) from error


@click.group(cls=_Commands)
@click.version_option(package_name="kvmem")
def main() -> None:
    """A local LLM backend with a persistent 4-bit KV cache for each agent."""
    logging.basicConfig(format="%(levelname)s: %(message)s")
