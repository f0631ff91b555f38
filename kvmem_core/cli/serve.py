"""`kvmem serve`."""

import contextlib
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from kvmem_core import limits
from kvmem_core.cli.common import default_model, engine_options, printable
from kvmem_core.config import parse_size
from kvmem_core.server.access import Access, gather_keys
from kvmem_core.server.defaults import request_defaults


@click.command(context_settings={"show_default": True})
@click.option(
    "--model",
    multiple=True,
    help="A Hugging Face id or a folder. Repeat it to load several on demand, by name.",
)
@click.option(
    "--memory-allowance",
    metavar="SIZE",
    help="For all the models' weights and caches together, such as 24GiB.",
)
@click.option(
    "--embedding-model",
    envvar="KVMEM_EMBEDDING_MODEL",
    help="Answers /v1/embeddings. Loaded on first use.",
)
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
@click.option(
    "--volatile",
    metavar="REGEX",
    help="The text of a system prompt that changes on every call, and is shown to the model last. "
    "Default: a running clock. 'false' moves nothing.",
)
@click.option("--verbose", "-v", is_flag=True, help="Log what each turn reused, and why.")
@engine_options
def serve(
    model: Sequence[str],
    memory_allowance: str | None,
    embedding_model: str | None,
    host: str,
    port: int,
    api_key: Sequence[str],
    api_key_file: Path | None,
    allow_host: Sequence[str],
    max_requests: int,
    drain_seconds: float,
    volatile: str | None,
    verbose: bool,
    **options: Any,
) -> None:
    """Serve models over OpenAI's and Anthropic's APIs, with a dashboard."""
    access = Access.parse(host, gather_keys(api_key, api_key_file), allow_host)
    defaults = request_defaults(volatile)
    try:
        from kvmem_core.server import run
        from kvmem_core.server.app import create_app
        from kvmem_core.server.models import Models
    except ModuleNotFoundError as error:
        raise click.ClickException(
            f"kvmem serve needs {error.name}. In your clone of kvmem, run: "
            'pip install ".[server]" (the extra is kvmem[server])'
        ) from error
    if verbose:
        logging.getLogger("kvmem").setLevel(logging.INFO)
    run.allow_many_connections()
    # Not click's `envvar`, which would split a folder's name at its spaces.
    names = [name for name in model if name] or [os.environ.get("KVMEM_MODEL") or default_model()]
    allowance = parse_size("memory_allowance", memory_allowance) if memory_allowance else None
    with (
        run.listen(host, port) as listener,
        contextlib.closing(Models.open(names, allowance, **options)) as models,
    ):
        app = create_app(
            models, access, max_requests=max_requests, embedding_model=embedding_model, **defaults
        )
        server = run.Server(app, models, drain_seconds)
        url = run.url_of(listener)
        dashboard = f"{url}/"
        if not access.keys:
            app.state.service.token_files.publish(*listener.getsockname()[:2])
            dashboard += f"?token={access.token}"
        click.echo(f"Serving {printable(', '.join(models.names))} at {url}\nDashboard: {dashboard}")
        server.run([listener])
    if server.engine_died:
        raise click.ClickException("an engine has died; the log above has the cause")
