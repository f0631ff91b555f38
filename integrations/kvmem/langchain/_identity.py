"""Which agent is calling, from the metadata that LangChain and LangGraph pass down."""

from collections.abc import Mapping
from typing import Any

from langchain_core.runnables import RunnableConfig, ensure_config

from kvmem._adapter import cache_id

_AGENT_NODE = "model"  # the node in which `create_agent` calls the model
_SEND = "__pregel_push"


def call_metadata(config: RunnableConfig | None = None) -> dict[str, Any]:
    """Merge the metadata of the running node with that of this call.

    A call's own metadata replaces its node's in the config, but the callbacks keep all of it.
    """
    metadata: dict[str, Any] = {}
    for layer in (ensure_config(), ensure_config(config)):
        metadata.update(getattr(layer["callbacks"], "inheritable_metadata", {}))
        metadata.update(layer["metadata"])
        thread = layer["configurable"].get("thread_id")
        if thread is not None:
            metadata["thread_id"] = thread
    return metadata


def agent_id(metadata: Mapping[str, Any]) -> str | None:
    """Return an id such as `langchain/team/researcher@thread-7`, or None for an unnamed caller."""
    name = cache_id("langchain", _parts(metadata))
    thread = metadata.get("thread_id")
    if thread is None:
        return name
    # A thread is one conversation, so it identifies even a caller with no name.
    *parents, last = name.split("/")[1:] if name else [_AGENT_NODE]
    return cache_id("langchain", [*parents, f"{last}@{thread}"])


def _parts(metadata: Mapping[str, Any]) -> list[str]:
    if chosen := metadata.get("kvmem_agent"):
        return [chosen]
    # Each step of the namespace is `node:uuid`, or a number that counts a node's subgraph calls.
    steps = str(metadata.get("langgraph_checkpoint_ns") or "").split("|")
    nodes = [step.partition(":")[0] for step in steps if step]
    middleware = metadata.get("lc_source")  # set for a middleware's calls, such as a summary
    send_index = _send_index(metadata)
    if nodes and (middleware or nodes[-1] == _AGENT_NODE):
        nodes.pop()
    elif nodes and send_index is not None:
        nodes[-1] += f"#{send_index}"
    if name := metadata.get("lc_agent_name"):
        # The nodes stay, since an unnamed agent inside a tool inherits its caller's name.
        nodes = [node for node in nodes if not node.isdigit()]
        if name not in nodes:
            nodes.append(name)
    return [*nodes, middleware] if middleware else nodes


def _send_index(metadata: Mapping[str, Any]) -> int | None:
    """Return which of a step's `Send`s started this node, if one did."""
    match metadata.get("langgraph_path"):
        case [kind, int(index), *_] if kind == _SEND:
            return index
    return None
