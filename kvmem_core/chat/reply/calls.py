"""Turns the part of a reply that holds calls into validated calls, and streams their arguments."""

import json
import secrets

from kvmem_core.chat.reply.expectation import Expectation
from kvmem_core.chat.reply.reader import RawCall, SyntaxReader, json_calls, loads
from kvmem_core.chat.schema.validation import Validator
from kvmem_core.chat.values import SURROGATE, Copier, dumps
from kvmem_core.errors import InvalidRequestError
from kvmem_core.types import InvalidToolCall, ToolCall, ToolCallDelta


class CallParser:
    """A call in the model's syntax is delivered as soon as it closes. Others wait for `finish`.

    The last brace of a call's `deltas` is sent only once the call is valid.
    """

    def __init__(self, expectation: Expectation, validator: Validator) -> None:
        self.valid: list[ToolCall] = []
        self.invalid: list[InvalidToolCall] = []
        self.deltas: list[ToolCallDelta] = []
        self._expectation = expectation
        self._validator = validator
        bare = expectation.syntax.optional_tags
        self._reader = SyntaxReader(
            expectation, expectation.syntax, bare_open=bare, bare_close=bare
        )
        self._delivered = 0
        self._id, self._sent = _new_id(), RawCall("")

    def feed(self, text: str, *, last: bool = False) -> None:
        self._reader.feed(text, last=last)
        for call in self._reader.calls[self._delivered :]:
            if call.done:
                self._delivered += 1
                self.deliver(call)
            elif call.arguments.startswith("{"):
                self._send(call.name, call.arguments.removesuffix("}"))

    def finish(self, *, cut: bool) -> str:
        """Deliver what is left, and return any prose that followed the last good call."""
        self.feed("", last=not cut)
        reader, syntax = self._reader, self._expectation.syntax
        rest, trigger = reader.cursor.text[reader.unread :].strip(), syntax.trigger
        if not rest or (cut and not reader.inside and trigger.startswith(rest) and rest != trigger):
            return ""
        if reader.inside:
            rest = syntax.open + rest
        if trigger and not self._expectation.calls_in_headers:
            prose, *bodies = rest.split(trigger)
        else:
            prose, bodies = "", [rest]
        for at, body in enumerate(bodies, 1):
            self._salvage(body, cut=cut and at == len(bodies))
        return prose

    def deliver(self, call: RawCall) -> None:
        """Validate a whole call, and add it to `valid` or `invalid`."""
        if call.arguments.startswith('"'):  # Granite may write the object inside a string
            call = RawCall(call.name, loads(call.arguments) or "")
        name, text = (
            part.encode(errors="replace").decode() for part in (call.name, call.arguments)
        )
        arguments = loads(call.arguments)
        if error := self._problem(name, arguments):
            self._reject(name, text, error)
            return
        if self._sent.arguments and (
            name != self._sent.name or not text.startswith(self._sent.arguments)
        ):
            self._id, self._sent = _new_id(), RawCall("")  # what was streamed stays unfinished
        self._send(name, text)
        self.valid.append(ToolCall(self._id, name, arguments))
        self._id, self._sent = _new_id(), RawCall("")

    def _problem(self, name: str, arguments: object) -> str | None:
        spec = self._expectation.spec
        if name not in spec.callable:
            return f"there is no tool named {name!r}"
        if arguments is None:
            return "the arguments could not be parsed, or give one key two values"
        if not isinstance(arguments, dict):
            return "the arguments are not an object"
        try:
            Copier().data(arguments, "the call")
        except InvalidRequestError as failure:
            return str(failure)
        if SURROGATE.search(dumps(arguments)):
            return "the call is not valid Unicode: it has a lone surrogate"
        if self.valid and not spec.parallel:
            return "the request allows only one call"
        return self._validator.violation(arguments, spec.callable[name])

    def _send(self, name: str, arguments: str) -> None:
        if piece := arguments[len(self._sent.arguments) :]:
            self.deltas.append(ToolCallDelta(self._id, name, piece))
            self._sent = RawCall(name, arguments)

    def _reject(self, name: str | None, text: str, error: str) -> None:
        self.invalid.append(InvalidToolCall(self._id, name, text, error))
        self._id, self._sent = _new_id(), RawCall("")

    def _salvage(self, marked: str, *, cut: bool) -> None:
        """Read a call that departs from the syntax: as JSON, or else with mlx-lm's parser."""
        markup, spec = self._expectation.markup, self._expectation.spec
        body, calls = markup.vocabulary.spell(marked).strip(), []
        if not cut:
            try:
                found = loads(body[: json.JSONDecoder(strict=False).raw_decode(body)[1]])
            except (ValueError, RecursionError):
                own = self._expectation.syntax is not markup.builtin.syntax
                found = markup.parse_leniently(body, spec.tools) if own else None
            calls = json_calls(found)
        for call in calls:
            self.deliver(call)
        if not calls:
            names = (name for name in spec.callable if name in body[: len(name) + 80])
            error = "the reply ended before the call did" if cut else "the call could not be parsed"
            self._reject(max(names, key=len, default=None), body, error)


def _new_id() -> str:
    return "call_" + secrets.token_hex(12)
