"""`kvmem launch`."""

import contextlib
import dataclasses
import os
import shutil
import sys
from collections.abc import Sequence
from typing import Any

import click

from kvmem_core.cli.common import default_model, engine_options, printable
from kvmem_core.cli.launch import process, servers
from kvmem_core.cli.launch.clients import CLIENTS, CodingAgent
from kvmem_core.cli.launch.servers import Endpoint


@click.command()
@click.argument("client", type=click.Choice(list(CLIENTS)))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[-- ARGS]")
@click.option("--model", envvar="KVMEM_MODEL", help="A Hugging Face id or a folder.")
@click.option("--url", help="A running server to use. Its key, if any, is in KVMEM_API_KEY.")
@click.option("--print", "only_print", is_flag=True, help="Show the settings, and run nothing.")
@engine_options
def launch(
    client: str,
    arguments: Sequence[str],
    model: str | None,
    url: str | None,
    only_print: bool,
    **options: Any,
) -> None:
    """Run a coding agent on kvmem. ARGS go to the agent.

    It uses a server that you already run, or else starts one for as long as the agent runs. The
    agent's own settings files are not changed.
    """
    agent = CLIENTS[client]
    if not only_print and not shutil.which(client):
        raise click.ClickException(
            f"{client} is not installed, or not on PATH. To install it, run: "
            f"npm install -g {agent.package}"
        )
    options = {name: value for name, value in options.items() if value is not None}
    if url and options:
        flag = next(iter(options)).replace("_", "-")
        raise click.UsageError(f"--{flag} sets up a new server, so it cannot go with --url")
    endpoint = None
    if url:
        endpoint = servers.at(url, model)
    elif not options:
        endpoint = servers.running(model)
    if only_print:
        _print(client, arguments, endpoint, model, options)
        return
    with contextlib.ExitStack() as stack:
        if endpoint is None:
            endpoint = stack.enter_context(servers.started(model or default_model(), options))
        _announce(client, agent, endpoint)
        status = process.run(client, agent.settings, endpoint, arguments)
    sys.exit(status)


def _announce(client: str, agent: CodingAgent, endpoint: Endpoint) -> None:
    place = f"{endpoint.model} at {endpoint.url}, with a context of {endpoint.context:,} tokens"
    click.echo(printable(f"Running {client} on {place}."), err=True)
    if endpoint.context < agent.needs_tokens:
        click.echo(
            f"Warning: {client} needs a context of about {agent.needs_tokens:,} tokens just to "
            "start. Choose a --model with a longer one, or raise --memory-budget.",
            err=True,
        )


def _print(
    client: str,
    arguments: Sequence[str],
    endpoint: Endpoint | None,
    model: str | None,
    options: dict[str, Any],
) -> None:
    if endpoint is None:
        model = model or default_model()
        endpoint = servers.planned(model, options)
        command = servers.command_line(model, options)
        click.echo(printable(f"# First start the server: {command}", one_line=True))
    if os.environ.get("KVMEM_API_KEY"):
        endpoint = dataclasses.replace(endpoint, key="YOUR_API_KEY")
    click.echo(printable(process.script(client, CLIENTS[client].settings, endpoint, arguments)))
