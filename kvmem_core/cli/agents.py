"""`kvmem agents`. Only `prime` and `rebuild` load a model."""

import contextlib
import dataclasses
import datetime
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from kvmem_core.cache.messages import text_of
from kvmem_core.cache.naming import Name
from kvmem_core.cli.common import (
    default_model,
    engine_options,
    json_option,
    print_table,
    report,
    store_options,
)
from kvmem_core.cli.text import read_text
from kvmem_core.config import Config, format_size
from kvmem_core.engine.engine import Engine
from kvmem_core.errors import UnknownAgentError
from kvmem_core.options import check_name
from kvmem_core.remote.tier import SharedTier
from kvmem_core.store import archive
from kvmem_core.store.store import Store, exists_at
from kvmem_core.types import AgentInfo

_PREVIEW_CHARS = 70


@click.group()
def agents() -> None:
    """See, move and erase the agents in a cache folder."""


def _command(name: str, options: Any = store_options) -> Callable[[Any], click.Command]:
    return lambda function: agents.command(name)(options(json_option(function)))


@contextlib.contextmanager
def _folder(options: dict[str, Any], *, create: bool = False) -> Iterator[tuple[Store, str]]:
    config = Config.parse(options)
    # The programs that filled the folder may have a larger budget than the default.
    limited = options["disk_budget"] or os.environ.get("KVMEM_DISK_BUDGET")
    exists = create or exists_at(config.cache_dir)
    store = Store(config.cache_dir if exists else None, config.disk_budget if limited else 2**62)
    with contextlib.closing(store):
        yield store, config.namespace


@contextlib.contextmanager
def _shared(
    options: dict[str, Any], store: Store, *, upload: bool = False
) -> Iterator[SharedTier | None]:
    if not (url := Config.parse(options).remote_cache):
        yield None
        return
    with contextlib.closing(SharedTier(url, store)) as shared:
        yield shared
        if upload:
            shared.start()
            shared.flush()


def _name(namespace: str, id: str) -> Name:
    return Name(namespace, check_name("agent", id))


def _info(store: Store, name: Name) -> AgentInfo:
    if not (found := store.list_agents(*name)):
        raise UnknownAgentError.of(name)
    return found[0]


def _when(time: float) -> str:
    return datetime.datetime.fromtimestamp(time).strftime("%Y-%m-%d %H:%M")


@_command("ls")
@click.option("--all", "everywhere", is_flag=True, help="In every namespace.")
def ls(everywhere: bool, as_json: bool, **options: Any) -> None:
    """List the stored agents, most recently used first."""
    with _folder(options) as (store, namespace):
        found = store.list_agents(None if everywhere else namespace)
    if as_json or not found:
        where = "" if everywhere else f" in namespace {namespace!r}; --all lists every namespace"
        report(as_json, [dataclasses.asdict(info) for info in found], f"No agents{where}.")
        return
    rows = [{"Namespace": info.namespace} if everywhere else dict[str, object]() for info in found]
    for row, info in zip(rows, found, strict=True):
        row["Agent"] = info.id + " (pinned)" * info.pinned
        row |= {"Tokens": info.tokens, "On disk": format_size(info.disk_bytes)}
        row |= {"Last used": _when(info.last_used), "Model": Path(info.model).name}
    print_table(rows)


@_command("show")
@click.argument("id")
def show(id: str, as_json: bool, **options: Any) -> None:
    """One agent: its conversations, and why its last turn reused what it did."""
    with _folder(options) as (store, namespace):
        info = _info(store, _name(namespace, id))
        branches = store.branches(Name(namespace, id))[::-1]
    conversations = [
        {"tokens": len(b.tokens), "last_used": b.last_used, "messages": b.messages}
        for b in branches
    ]
    lines = [
        f"Agent:      {info.id}" + " (pinned)" * info.pinned,
        f"Namespace:  {info.namespace}",
        f"Model:      {info.model}",
        f"On disk:    {format_size(info.disk_bytes)}",
        f"Last turn:  {_when(info.last_used)}. {info.reason}",
    ]
    for branch in branches:
        lines += ["", f"{len(branch.tokens)} tokens, {_when(branch.last_used)}"]
        for index, message in enumerate(branch.messages):
            text = text_of(message) or str(message.get("tool_calls") or "")
            cut = text[:_PREVIEW_CHARS] + "..." * (len(text) > _PREVIEW_CHARS)
            lines.append(f"  {index:>3} {message['role']:<9} {cut}")
    report(as_json, dataclasses.asdict(info) | {"conversations": conversations}, *lines)


@_command("rm")
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
def rm(ids: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Erase agents: their text, and every page that no other agent holds."""
    with _folder(options) as (store, namespace), _shared(options, store) as shared:
        names = [_name(namespace, id) for id in ids]
        for name in names:  # a misspelt id erases nothing
            if not (store.list_agents(*name) or (shared and shared.holds(name))):
                raise UnknownAgentError.of(name)
        for name in names:
            store.delete(name)
        if shared:
            for name in names:
                shared.erase(name, known=True)
    report(as_json, {"deleted": ids}, *(f"Erased {id}." for id in ids))


@_command("fork")
@click.argument("id")
@click.argument("new_id")
def fork(id: str, new_id: str, as_json: bool, **options: Any) -> None:
    """Give a new agent the same conversations. No page is copied."""
    with _folder(options) as (store, namespace), _shared(options, store, upload=True):
        store.fork(_name(namespace, id), _name(namespace, new_id))
        info = _info(store, Name(namespace, new_id))
    report(as_json, dataclasses.asdict(info), f"Forked {id} as {new_id}.")


@_command("export")
@click.argument("id")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
def export(id: str, file: Path, as_json: bool, **options: Any) -> None:
    """Write an agent to one safetensors file."""
    with _folder(options) as (store, namespace):
        _info(store, _name(namespace, id))
        archive.export(store, Name(namespace, id), file)
    size = file.stat().st_size
    report(as_json, {"path": str(file), "bytes": size}, f"Wrote {file} ({format_size(size)}).")


@_command("import", engine_options)
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--as", "id", help="A new id for the agent.")
@click.option("--model", help="Load this model, and refuse the file if it is another's.")
def import_(file: Path, id: str | None, model: str | None, as_json: bool, **options: Any) -> None:
    """Add an exported agent."""
    if model:
        with Engine(model, **options) as engine:
            info = engine.agents.import_(file, id=id)
    else:
        with (
            _folder(options, create=True) as (store, namespace),
            _shared(options, store, upload=True),
        ):
            new_id = None if id is None else check_name("agent", id)
            info = _info(store, archive.import_(store, file, namespace, new_id))
    summary = f"Imported {info.id}: {info.tokens} tokens for {info.model}."
    report(as_json, dataclasses.asdict(info), summary)


@_command("prime", engine_options)
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--agent", help="Default: the file's name without its suffix.")
@click.option("--model", help="Default: the demo's model.")
@click.option("--role", type=click.Choice(["system", "user"]), default="system", show_default=True)
@click.option("--encoding", help="The file's encoding. Default: UTF-8.")
def prime(
    file: Path,
    agent: str | None,
    model: str | None,
    role: str,
    encoding: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Compute and store a text file as an agent's first message."""
    messages = [{"role": role, "content": read_text(file, encoding)}]
    with Engine(model or default_model(), **options) as engine:
        reply = engine.prime(messages, agent=agent or file.stem)
        engine.flush()
        info = engine.agents.get(reply.cache.agent)
    summary = f"Primed {info.id} with {reply.usage.prompt_tokens} tokens."
    report(as_json, dataclasses.asdict(info), summary)


@_command("pin")
@click.argument("id")
@click.option("--off", is_flag=True, help="Unpin it.")
def pin(id: str, off: bool, as_json: bool, **options: Any) -> None:
    """Exempt an agent from eviction."""
    with _folder(options) as (store, namespace):
        store.pin(_name(namespace, id), not off)
        info = _info(store, Name(namespace, id))
    report(as_json, dataclasses.asdict(info), f"{'Unpinned' if off else 'Pinned'} {id}.")


@_command("rebuild", engine_options)
@click.argument("id")
@click.option("--model", help="Default: the model that the agent used last.")
def rebuild(id: str, model: str | None, as_json: bool, **options: Any) -> None:
    """Recompute an agent from its stored messages, under a new model."""
    with _folder(options) as (store, namespace):
        last_model = _info(store, _name(namespace, id)).model
    with Engine(model or last_model, **options) as engine:
        info = engine.agents.rebuild(id)
    report(as_json, dataclasses.asdict(info), f"Rebuilt {id}: {info.tokens} tokens.")


@_command("gc")
@click.option(
    "--remote-days",
    type=click.FloatRange(0),
    help="Also drop from the shared tier the agents with no turn for this many days.",
)
def gc(remote_days: float | None, as_json: bool, **options: Any) -> None:
    """Drop dead pages and leftovers. With --disk-budget, also evict down to it."""
    with _folder(options) as (store, _), _shared(options, store) as shared:
        if remote_days is not None and not shared:
            raise click.UsageError("--remote-days needs --remote-cache")
        freed = {"freed_bytes": store.collect_garbage()}
        lines = [f"Freed {format_size(freed['freed_bytes'])}."]
        if shared:
            freed["remote_freed_bytes"] = size = shared.collect_garbage(remote_days)
            lines.append(f"Freed {format_size(size)} in the shared tier.")
    report(as_json, freed, *lines)


@_command("verify")
def verify(as_json: bool, **options: Any) -> None:
    """Check every stored byte. Damaged files are dropped, and the exit status is then 1."""
    with _folder(options) as (store, _):
        good, bad = store.verify()
    report(as_json, {"good": good, "damaged": bad}, f"{good} files are good, {len(bad)} damaged.")
    sys.exit(bool(bad))
