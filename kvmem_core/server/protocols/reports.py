"""What a reply reports beside its content."""

from kvmem_core.chat.prompt.messages import ATTACHMENTS
from kvmem_core.server.protocols.body import Arguments
from kvmem_core.server.protocols.fields import Json
from kvmem_core.types import Reply, TokenLogprob

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def extras(reply: Reply, arguments: Arguments) -> Json:
    """What no protocol has a place for. It goes under the key `kvmem`."""
    notices = {
        "invalid_tool_calls": {call.id: call.error for call in reply.invalid_tool_calls},
        "schema_error": reply.schema_error,
        "left_out_tools": list(arguments.toolbox.hosted.values()),
        "left_out_attachments": _count_attachments(arguments.messages) - reply.usage.images,
    }
    given = {name: notice for name, notice in notices.items() if notice}
    return {"cache": reply.cache, "timing": reply.timing} | given


def _count_attachments(messages: list[Json]) -> int:
    """The engine has accepted these messages, so it has checked their blocks."""
    contents = [each["content"] for each in messages if isinstance(each.get("content"), list)]
    blocks = (block for content in contents for block in content if isinstance(block, dict))
    return sum(block["type"] in ATTACHMENTS for block in blocks)


def token_logprobs(reply: Reply) -> list[Json]:
    """Write a reply's log-probabilities as both of OpenAI's APIs do."""
    steps = reply.logprobs or []
    if steps and reply.finish_reason != "length" and steps[-1].control:
        steps = steps[:-1]  # the token that ends the turn is no part of the content

    def entry(step: TokenLogprob, token: int, logprob: float) -> Json:
        data = step.pieces[token]
        text = data.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(data)}

    return [
        entry(step, step.token_id, step.logprob)
        | {"top_logprobs": [entry(step, *t) for t in step.top.items()]}
        for step in steps
    ]
