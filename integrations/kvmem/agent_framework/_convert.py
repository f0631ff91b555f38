"""Agent Framework's messages, options and responses, to and from kvmem's."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from agent_framework import (
    ChatResponseUpdate,
    Content,
    FunctionTool,
    Message,
    ToolMode,
    UsageDetails,
    normalize_tools,
    prepend_instructions_to_messages,
    validate_tool_mode,
)

from kvmem import Chunk, InvalidRequestError, Reply, _shapes

# What the framework keeps in a history for itself, and not for the model.
_BOOKKEEPING = ("usage", "error", "function_approval_request", "function_approval_response")
_NOT_BLOCKS = ("text_reasoning", "function_call", "function_result", *_BOOKKEEPING)
_ATTACHMENTS = ("data", "uri", "hosted_file")
# Options that cannot change a reply. A client has one model, so `model` is among them.
_IGNORED = ("instructions", "model", "metadata", "store")
_FORMATS = ("text", "json_object", "json_schema")


def to_messages(
    messages: Sequence[Message], instructions: str | None, agent: str | None
) -> list[dict[str, Any]]:
    """Convert a history as `agent` sees it."""
    given = prepend_instructions_to_messages(list(messages), instructions)
    return _shapes.with_cues([turn for message in given for turn in _turns(message, agent)])


def _turns(message: Message, agent: str | None) -> Iterator[dict[str, Any]]:
    def contents(kind: str) -> list[Content]:
        return [content for content in message.contents if content.type == kind]

    for result in contents("function_result"):
        items = _blocks(result.items or ())
        has_attachment = any(block["type"] != "text" for block in items)
        content = items if has_attachment else result.result or ""
        yield {"role": "tool", "tool_call_id": result.call_id, "content": content}
    blocks = _blocks(message.contents)
    calls = [
        _shapes.tool_call(call.call_id, call.name, call.arguments)
        for call in contents("function_call")
    ]
    if not blocks and not calls:
        return
    turn: dict[str, Any] = {"role": message.role, "content": _shapes.to_content(blocks)}
    # In a workflow, other agents' replies arrive as the assistant's. They are not this one's words.
    by_another_agent = agent and message.author_name not in (None, agent) and not calls
    if message.role == "user" or (message.role == "assistant" and by_another_agent):
        turn |= {"role": "user", "name": message.author_name}
    elif message.role == "assistant":
        reasoning = "".join(content.text or "" for content in contents("text_reasoning"))
        turn |= {"tool_calls": calls, "reasoning_content": reasoning}
    yield turn


def _blocks(contents: Sequence[Content]) -> list[dict[str, Any]]:
    """Convert the text and the attachments, in their order."""
    blocks = []
    for content in contents:
        medium = (content.media_type or "").partition("/")[0]
        if content.type == "text":
            blocks.append({"type": "text", "text": content.text or ""})
        elif content.type in _ATTACHMENTS and medium == "image" and content.uri:
            blocks.append(_shapes.image_block(content.uri))
        elif content.type in _ATTACHMENTS:
            blocks.append({"type": medium if medium in ("image", "audio", "video") else "file"})
        elif content.type not in _NOT_BLOCKS:
            raise InvalidRequestError(f"a message holds {content.type}, which kvmem cannot read")
    return blocks


def to_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Convert `ChatOptions`. Any other name goes to the engine, which refuses one it lacks."""
    if given.get("store") or given.get("conversation_id"):  # the history would be left out
        raise InvalidRequestError(
            "kvmem needs the whole history in each call: use a session, and leave store and "
            "conversation_id unset"
        )
    options = {k: v for k, v in given.items() if v is not None and k not in _IGNORED}
    tools = [_tool(tool) for tool in normalize_tools(options.pop("tools", None))]
    choice = validate_tool_mode(options.pop("tool_choice", None)) or {"mode": "auto"}
    parallel = options.pop("allow_multiple_tool_calls", None)
    if tools:
        options |= {"tools": tools, "tool_choice": _choice(choice)}
        options.setdefault("parallel_tool_calls", parallel)
    elif choice["mode"] == "required":
        raise InvalidRequestError("tool_choice demands a call, but there are no tools")
    output = _shapes.to_response_format(options.get("response_format"))
    if isinstance(output, Mapping) and output.get("type") not in _FORMATS:  # a bare schema
        output = {"type": "json_schema", "json_schema": {"schema": output}}
    return options | {"response_format": output}


def _choice(choice: ToolMode) -> Any:
    if "required_function_name" in choice:
        return _shapes.named_tool(choice["required_function_name"])
    if "allowed_tools" in choice:
        tools = [_shapes.named_tool(name) for name in choice["allowed_tools"]]
        allowed = {"mode": choice["mode"], "tools": tools}
        return {"type": "allowed_tools", "allowed_tools": allowed}
    return choice["mode"]


def _tool(tool: Any) -> Mapping[str, Any]:
    if isinstance(tool, FunctionTool):
        return tool.to_json_schema_spec()
    if isinstance(tool, Mapping) and "function" in tool:
        return tool
    kind = tool.get("type") if isinstance(tool, Mapping) else type(tool).__name__
    raise InvalidRequestError(f"kvmem calls function tools only, and has no hosted {kind!r}")


def to_update(chunk: Chunk, id: str) -> ChatResponseUpdate:
    """Convert a piece of a reply. A call comes only when whole: the framework runs what it gets."""
    contents = []
    if chunk.reasoning:
        contents.append(Content.from_text_reasoning(text=chunk.reasoning, merge_mode="append"))
    if chunk.text:
        contents.append(Content.from_text(chunk.text, merge_mode="append"))
    contents += [
        Content.from_function_call(call.id, call.name, arguments=call.arguments)
        for call in chunk.tool_calls
    ]
    update = ChatResponseUpdate(contents=contents, role="assistant", response_id=id, message_id=id)
    if reply := chunk.reply:
        update.contents += _ending(reply)
        update.model = reply.model
        update.finish_reason = reply.finish_reason
        update.additional_properties = {"kvmem": dataclasses.asdict(reply.cache)}
        update.raw_representation = reply
    return update


def _ending(reply: Reply) -> list[Content]:
    """Return what only the last chunk has: the invalid calls, and the usage."""
    # An invalid call becomes an error. As a function call with unreadable arguments, it would
    # still run a tool whose parameters all have defaults.
    invalid = [
        Content.from_error(
            message=f"the call to {call.name or 'a tool'} is invalid: {call.error}",
            error_code="invalid_tool_call",
            error_details=call.arguments,
        )
        for call in reply.invalid_tool_calls
    ]
    usage = UsageDetails(
        input_token_count=reply.usage.prompt_tokens,
        output_token_count=reply.usage.completion_tokens,
        total_token_count=reply.usage.prompt_tokens + reply.usage.completion_tokens,
        cache_read_input_token_count=reply.usage.cached_tokens,
        reasoning_output_token_count=reply.usage.reasoning_tokens,
    )
    return [*invalid, Content.from_usage(usage)]
