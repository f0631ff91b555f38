"""Which agent is calling, from the metadata that LangChain and LangGraph pass down."""

from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.messages import BaseMessage, SystemMessage
from langchain_core.runnables import RunnableConfig, ensure_config

from kvmem._adapter import cache_id

_AGENT_NODE = "model"  # the node in which `create_agent` calls the model
_SEND = "__pregel_push"


def call_metadata(config: RunnableConfig | None = None) -> dict[str, Any]:
    """A call's own metadata replaces its node's in the config. The callbacks keep all of it."""
    metadata: dict[str, Any] = {}
    for layer in (ensure_config(), ensure_config(config)):
        metadata.update(getattr(layer["callbacks"], "inheritable_metadata", {}))
        metadata.update(layer["metadata"])
        if (thread := layer["configurable"].get("thread_id")) is not None:
            metadata["thread_id"] = thread
    return metadata


def agent_id(metadata: Mapping[str, Any], messages: Sequence[BaseMessage]) -> str:
    """For example `langchain/team/researcher@thread-7`."""
    system = [
        {"role": "system", "content": message.text}
        for message in messages[:1]
        if isinstance(message, SystemMessage)
    ]
    name = cache_id("langchain", _parts(metadata), system)
    if (thread := metadata.get("thread_id")) is None:
        return name
    *parents, last = name.split("/")[1:]
    return cache_id("langchain", [*parents, f"{last}@{thread}"], system)


def _parts(metadata: Mapping[str, Any]) -> list[str]:
    if chosen := metadata.get("kvmem_agent"):
        return [chosen]
    # Each step of the namespace is `node:uuid`, or a number that counts a node's subgraph calls.
    steps = str(metadata.get("langgraph_checkpoint_ns") or "").split("|")
    nodes = [step.partition(":")[0] for step in steps if step]
    source = metadata.get("lc_source")  # middleware's own calls, such as the summariser's
    if nodes and (source or nodes[-1] == _AGENT_NODE):
        nodes.pop()
    elif nodes and (index := _send_index(metadata)) is not None:
        nodes[-1] += f"#{index}"
    if name := metadata.get("lc_agent_name"):
        # The nodes stay, since an unnamed agent inside a tool inherits its caller's name.
        nodes = [node for node in nodes if not node.isdigit()]
        if name not in nodes:
            nodes.append(name)
    return [*nodes, source] if source else nodes


def _send_index(metadata: Mapping[str, Any]) -> int | None:
    match metadata.get("langgraph_path"):
        case [kind, int(index), *_] if kind == _SEND:
            return index
    return None
