"""AutoGen's messages, tools and results, to and from kvmem's."""

import re
from collections.abc import Sequence
from typing import Any

from autogen_core import FunctionCall
from autogen_core.models import (
    AssistantMessage,
    ChatCompletionTokenLogprob,
    CreateResult,
    FinishReasons,
    FunctionExecutionResultMessage,
    LLMMessage,
    RequestUsage,
    SystemMessage,
    TopLogprob,
    UserMessage,
)
from autogen_core.tools import Tool, ToolSchema

from kvmem import InvalidRequestError, Reply, TokenLogprob, _shapes

# Beside tool calls, AutoGen keeps one string, `thought`, for both the reasoning and the text.
# The first call's id records where the reasoning ends, because it survives `save_state`.
_REASONING_LENGTH = re.compile(r"-thought(\d+)$")


def to_messages(messages: Sequence[LLMMessage]) -> list[dict[str, Any]]:
    converted: list[dict[str, Any]] = []
    for index, message in enumerate(messages):
        if isinstance(message, SystemMessage):
            converted.append({"role": "system", "content": message.content})
        elif isinstance(message, UserMessage):
            converted.append(_user(message))
        elif isinstance(message, AssistantMessage):
            converted.append(_assistant(message))
        elif isinstance(message, FunctionExecutionResultMessage):
            converted += [
                {"role": "tool", "tool_call_id": _id(result.call_id), "content": result.content}
                for result in message.content
            ]
        else:
            raise InvalidRequestError(
                f"messages[{index}] must be an AutoGen LLMMessage, not {type(message).__name__}"
            )
    return _shapes.with_cues(converted)


def _user(message: UserMessage) -> dict[str, Any]:
    parts = [message.content] if isinstance(message.content, str) else message.content
    blocks = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else _shapes.image_block(part.data_uri)
        for part in parts
    ]
    name = {} if message.source in ("user", "") else {"name": message.source}
    return {"role": "user", "content": _shapes.to_content(blocks), **name}


def _assistant(message: AssistantMessage) -> dict[str, Any]:
    thought = message.thought or ""
    if isinstance(message.content, str):
        return {"role": "assistant", "content": message.content, **_reasoning(thought)}
    matches = (_REASONING_LENGTH.search(call.id) for call in message.content)
    length = next((int(match[1]) for match in matches if match), 0)
    reasoning = thought[:length]
    text = thought[length:].removeprefix("\n\n")
    calls = [_shapes.tool_call(_id(call.id), call.name, call.arguments) for call in message.content]
    return {"role": "assistant", "content": text, "tool_calls": calls, **_reasoning(reasoning)}


def _reasoning(text: str) -> dict[str, Any]:
    return {"reasoning_content": text} if text else {}


def _id(call_id: str) -> str:
    """Return the id that the engine gave a call, without the length of its reasoning."""
    return _REASONING_LENGTH.sub("", call_id)


def to_tools(tools: Sequence[Tool | ToolSchema]) -> list[dict[str, Any]] | None:
    schemas = [tool.schema if isinstance(tool, Tool) else tool for tool in tools]
    return [{"type": "function", "function": dict(schema)} for schema in schemas] or None


def to_tool_choice(choice: Any) -> Any:
    return _shapes.to_tool_choice(choice.name if isinstance(choice, Tool) else choice)


def to_response_format(output: Any) -> Any:
    if isinstance(output, bool):
        return {"type": "json_object"} if output else None
    return _shapes.to_response_format(output)


def to_result(reply: Reply) -> CreateResult:
    calls = [FunctionCall(id, arguments, name) for id, name, arguments in _shapes.calls_of(reply)]
    thought = reply.reasoning
    if calls:
        thought = "\n\n".join(filter(None, (reply.reasoning, reply.text)))
        if reply.reasoning:
            calls[0].id += f"-thought{len(reply.reasoning)}"
    finish_reason: FinishReasons = "function_calls" if calls else "stop"
    if reply.finish_reason == "length":
        finish_reason = "length"
    return CreateResult(
        finish_reason=finish_reason,
        content=calls or reply.text,
        usage=RequestUsage(reply.usage.prompt_tokens, reply.usage.completion_tokens),
        cached=False,  # AutoGen means a stored response, not a reused prompt
        thought=thought or None,
        logprobs=None if reply.logprobs is None else [_logprob(step) for step in reply.logprobs],
    )


def _logprob(step: TokenLogprob) -> ChatCompletionTokenLogprob:
    pieces = {id: list(piece) for id, piece in step.pieces.items()}
    return ChatCompletionTokenLogprob(
        token=step.text(),
        logprob=step.logprob,
        bytes=pieces.get(step.token_id),
        top_logprobs=[TopLogprob(logprob, pieces.get(id)) for id, logprob in step.top.items()],
    )
