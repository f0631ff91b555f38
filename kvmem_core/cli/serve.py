"""`kvmem serve`."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from kvmem_core import limits
from kvmem_core.cli.common import default_model, engine_options, printable
from kvmem_core.engine.engine import Engine
from kvmem_core.server.access import Access, gather_keys


@click.command(context_settings={"show_default": True})
@click.option("--model", envvar="KVMEM_MODEL", help="A Hugging Face id or a folder.")
@click.option("--host", default="127.0.0.1", help="Any address but loopback needs an API key.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 takes a free one.")
@click.option(
    "--api-key",
    multiple=True,
    metavar="KEY[:NAMESPACE]",
    help="Repeatable. Other users can read a command line: prefer the file or KVMEM_API_KEY.",
)
@click.option(
    "--api-key-file",
    type=click.Path(dir_okay=False, path_type=Path),
    envvar="KVMEM_API_KEY_FILE",
    help="One KEY or KEY:NAMESPACE a line.",
)
@click.option(
    "--allow-host", multiple=True, metavar="NAME", help="A proxy's name, accepted as the Host."
)
@click.option(
    "--max-requests",
    type=click.IntRange(1, limits.MAX_QUEUED_REQUESTS),
    default=limits.MAX_QUEUED_REQUESTS,
    help="Running and waiting together. More get 429.",
)
@click.option(
    "--drain-seconds",
    type=click.FloatRange(0),
    default=20.0,
    help="How long running requests may go on after SIGTERM.",
)
@click.option("--verbose", "-v", is_flag=True, help="Log what each turn reused, and why.")
@engine_options
def serve(
    model: str | None,
    host: str,
    port: int,
    api_key: Sequence[str],
    api_key_file: Path | None,
    allow_host: Sequence[str],
    max_requests: int,
    drain_seconds: float,
    verbose: bool,
    **options: Any,
) -> None:
    """Share one loaded model over OpenAI's API, with a dashboard."""
    access = Access.parse(host, gather_keys(api_key, api_key_file), allow_host)
    try:
        from kvmem_core.server import run
        from kvmem_core.server.app import create_app
    except ModuleNotFoundError as error:
        raise click.ClickException(
            f"kvmem serve needs {error.name}. In your clone of kvmem, run: "
            'pip install ".[server]" (the extra is kvmem[server])'
        ) from error
    if verbose:
        logging.getLogger("kvmem").setLevel(logging.INFO)
    run.allow_many_connections()
    with run.listen(host, port) as listener, Engine(model or default_model(), **options) as engine:
        app = create_app(engine, access, max_requests=max_requests)
        server = run.Server(app, engine, drain_seconds)
        click.echo(f"Serving {printable(engine.model)} at {run.url_of(listener)}")
        server.run([listener])
    if server.engine_died:
        raise click.ClickException("the engine has died; the log above has the cause")
