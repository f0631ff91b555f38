"""`kvmem token`."""

import click

from kvmem_core.client.connection import find_token, parse_url


@click.command()
@click.argument("url", default="http://127.0.0.1:8000")
def token(url: str) -> None:
    """Print the token of your server at URL, for the dashboard or curl."""
    found = find_token(parse_url(url))
    if not found:
        raise click.ClickException(
            f"you run no server with a token at {url}. One that has API keys needs a key instead"
        )
    click.echo(found.token)
