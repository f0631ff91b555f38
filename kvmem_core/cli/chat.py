"""`kvmem chat`: a conversation in the terminal, which is still there tomorrow."""

import contextlib
import os
import shlex
import sys
from typing import Any

import click

from kvmem_core.cache.naming import Name
from kvmem_core.cli.common import default_model, engine_options, printable
from kvmem_core.config import Config
from kvmem_core.engine.engine import Engine
from kvmem_core.errors import CapacityError, InvalidRequestError, StorageError
from kvmem_core.images import image_block
from kvmem_core.options import Options
from kvmem_core.store.store import Store, exists_at


@click.command()
@click.option("--model", help="A hub id or a folder. Default: the demo's model.")
@click.option("--agent", default="chat", show_default=True, help="The conversation to resume.")
@click.option("--system", help="The system prompt. Another one starts a new conversation.")
@click.option("--new", is_flag=True, help="Start a new conversation.")
@click.option("--max-tokens", type=int, default=1024, show_default=True)
@click.option("--temperature", type=float)
@engine_options
def chat(
    model: str | None,
    agent: str,
    system: str | None,
    new: bool,
    max_tokens: int,
    temperature: float | None,
    **options: Any,
) -> None:
    """Talk to an agent. Ctrl-C stops a reply, and Ctrl-D leaves.

    The line `/image FILE` attaches a picture to your next message.
    """
    settings = {"agent": agent, "max_tokens": max_tokens, "temperature": temperature}
    Options.parse(settings)
    messages = [] if new else _last_conversation(Config.parse(options), agent)
    if system and not (messages and messages[0] == {"role": "system", "content": system}):
        messages = [{"role": "system", "content": system}]
    elif messages:
        _note(f"Resuming {agent} after {len(messages)} messages. --new starts afresh.")
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  gives input() line editing
    with Engine(model or default_model(), **options) as engine:
        attached: list[dict[str, Any]] = []
        while (line := _read_line()) is not None:
            command, _, path = line.strip().partition(" ")
            if command == "/image":
                attached += _attach(engine, path.strip())
            elif command:
                content = [*attached, {"type": "text", "text": line}] if attached else line
                turn = [*messages, {"role": "user", "content": content}]
                attached = []
                if (text := _answer(engine, turn, settings)) is not None:
                    messages = [*turn, {"role": "assistant", "content": text}]


def _last_conversation(config: Config, agent: str) -> list[dict[str, Any]]:
    if config.disk_budget and exists_at(config.cache_dir):
        with (
            contextlib.suppress(StorageError),
            contextlib.closing(Store(config.cache_dir, config.disk_budget)) as store,
        ):
            if branches := store.branches(Name(config.namespace, agent)):
                return branches[-1].messages
    return []


def _attach(engine: Engine, path: str) -> list[dict[str, Any]]:
    """Return the picture's block, or nothing if the model cannot be shown it."""
    try:
        if not os.path.exists(path):  # a terminal quotes a file that is dropped on it
            path = " ".join(shlex.split(path))
        block = image_block(path)
        engine.count_tokens([{"role": "user", "content": [block]}])
    except (OSError, ValueError, InvalidRequestError) as error:
        _note(f"Error: {str(error).replace('messages[0].content[0]', path)}")
        return []
    return [block]


def _read_line() -> str | None:
    try:
        return input("> " if sys.stdin.isatty() else "")
    except EOFError:
        return None


def _answer(engine: Engine, messages: list[dict[str, Any]], settings: dict[str, Any]) -> str | None:
    text = ""
    try:
        with contextlib.closing(engine.stream(messages, **settings)) as chunks:
            for chunk in chunks:
                click.secho(printable(chunk.reasoning), nl=False, dim=True, err=True)
                click.echo(printable(chunk.text), nl=False)
                text += chunk.text
                if reply := chunk.reply:
                    click.echo()
                    _note(
                        f"[first token in {reply.timing.first_token:.2f} s. {reply.cache.reason}]"
                    )
    except KeyboardInterrupt:
        click.echo()
    except (InvalidRequestError, CapacityError) as error:
        _note(f"Error: {error}")
        return None
    return text


def _note(text: str) -> None:
    click.secho(printable(text, one_line=True), dim=True, err=True)
