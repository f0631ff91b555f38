"""A reply as a list of parts (reasoning, text, calls), which stream one after another.

Every protocol sends a call's arguments as they come. The engine keeps the closing brace back until
it has validated the call, so an invalid one never parses.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from kvmem_core.types import Chunk, Reply, TokenLogprob

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"')


@dataclass(eq=False)
class Part:
    """One stretch of reasoning or text, or one call, whose `text` is its arguments."""

    kind: Literal["reasoning", "text", "call"]
    index: int
    id: str = ""
    name: str = ""
    text: str = ""
    state: Literal["open", "done", "cut", "invalid"] = "open"
    error: str = "it was not finished"
    sent: int | None = None  # how much of `text` has gone out; None before its start has

    @property
    def broken(self) -> bool:
        """Whether this is a call that must not be run."""
        return self.kind == "call" and self.state in ("cut", "invalid")


class Step(NamedTuple):
    """Each part gives one `start`, any number of `delta`, and one `end`."""

    event: Literal["start", "delta", "end"]
    part: Part
    piece: str = ""


class Parts:
    """Turns the engine's chunks into steps. `all` has the parts so far."""

    def __init__(self) -> None:
        self.all: list[Part] = []
        self._calls: dict[str, Part] = {}
        self._current = 0

    @classmethod
    def of(cls, reply: Reply) -> "Parts":
        """The parts of a reply that was not streamed."""
        parts = cls()
        parts._take(Chunk(reply.text, reply.reasoning, reply.tool_calls, reply))
        return parts

    @property
    def broken(self) -> list[Part]:
        return [part for part in self.all if part.broken]

    def feed(self, chunk: Chunk) -> Iterator[Step]:
        """Take a chunk, and yield what can be sent. Parts behind an unfinished call wait for it."""
        self._take(chunk)
        while self._current < len(self.all):
            part = self.all[self._current]
            if part.sent is None:
                yield Step("start", part)
            piece, part.sent = part.text[part.sent :], len(part.text)
            if piece:
                yield Step("delta", part, piece)
            if part.state == "open":
                return
            self._current += 1
            yield Step("end", part)

    def _take(self, chunk: Chunk) -> None:
        if chunk.reasoning:
            self._prose("reasoning").text += chunk.reasoning
        if chunk.text:
            self._prose("text").text += chunk.text
        for delta in chunk.tool_call_deltas:
            self._call(delta.id, delta.name).text += delta.arguments
        for call in chunk.tool_calls:
            part = self._call(call.id, call.name)
            part.text = part.text or json.dumps(call.arguments, ensure_ascii=False)
            part.state = "done"
        if chunk.reply:
            self._finish(chunk.reply)

    def _finish(self, reply: Reply) -> None:
        for invalid in reply.invalid_tool_calls:
            part = self._call(invalid.id, invalid.name or "")
            part.text, part.error = part.text or invalid.arguments, invalid.error
        last = self.all[-1] if self.all else self._add("text")  # even silence is a turn
        if last.kind != "call":
            last.state = "cut" if reply.finish_reason == "length" else "done"
        for part in self._calls.values():
            if part.state == "open":
                _break(part, cut=part is last and reply.finish_reason == "length")

    def _prose(self, kind: Literal["reasoning", "text"]) -> Part:
        return self.all[-1] if self.all and self.all[-1].kind == kind else self._add(kind)

    def _call(self, id: str, name: str) -> Part:
        if id not in self._calls:
            self._calls[id] = self._add("call", id, name)
        return self._calls[id]

    def _add(self, kind: Literal["reasoning", "text", "call"], *call: Any) -> Part:
        if self.all and self.all[-1].kind != "call":
            self.all[-1].state = "done"
        self.all.append(Part(kind, len(self.all), *call))
        return self.all[-1]


def _break(call: Part, *, cut: bool) -> None:
    """End a call that the engine did not accept, so that its arguments do not parse."""
    try:
        json.loads(call.text.strip() or "{}")  # to a client, no arguments are an empty object
    except (ValueError, RecursionError):
        if cut:
            call.state = "cut"
            return
    else:
        call.text = call.text.rstrip().removesuffix("}")
    # Some clients supply what is missing themselves. None gets past one bracket too many.
    outside = _STRING.sub("", call.text)
    ending = '"' * ('"' in outside) + "]" * (1 + outside.count("["))
    call.text += f"{ending} invalid call: {call.error}"
    call.state = "invalid"


def extras(reply: Reply) -> dict[str, Any]:
    """What no protocol has a place for. It goes under the key `kvmem`."""
    errors = {call.id: call.error for call in reply.invalid_tool_calls}
    problems = {"invalid_tool_calls": errors, "schema_error": reply.schema_error}
    return {"cache": reply.cache, "timing": reply.timing} | {k: v for k, v in problems.items() if v}


def token_logprobs(reply: Reply) -> list[dict[str, Any]]:
    """Write a reply's log-probabilities as both of OpenAI's APIs do."""
    steps = reply.logprobs or []
    if steps and reply.finish_reason != "length" and steps[-1].control:
        steps = steps[:-1]  # the token that ends the turn is no part of the content

    def entry(step: TokenLogprob, token: int, logprob: float) -> dict[str, Any]:
        data = step.pieces[token]
        text = data.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(data)}

    return [
        entry(step, step.token_id, step.logprob)
        | {"top_logprobs": [entry(step, *t) for t in step.top.items()]}
        for step in steps
    ]
