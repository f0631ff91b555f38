"""The markers in one model's replies: ends of turns, reasoning and tool calls, as marked text."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kvmem_core.chat.template import builtin
from kvmem_core.chat.template.jinja import Template, say
from kvmem_core.chat.template.syntax import NAME, Syntax, learn, shared_start
from kvmem_core.chat.template.vocabulary import Vocabulary
from kvmem_core.chat.values import SURROGATE, Json, dumps

_QUESTION, _ANSWER, _RESULT, _ABOUT = "probequestion", "probeanswer", "proberesult", "probeabout"
_TOOL = {
    "type": "function",
    "function": {
        "name": NAME,
        "description": _ABOUT,
        "parameters": {"type": "object", "properties": {"key": {"type": "string"}}},
    },
}


@dataclass(frozen=True)
class Channels:
    """A turn made of several messages, each with a header that says what it is, as in Harmony."""

    reasoning: str
    answer: str
    aside: str
    body: str
    end: str
    restart: str
    # Harmony models put the recipient after the channel, though their template puts it before.
    usual_call: tuple[str, str] | None = None


@dataclass(frozen=True)
class NativeTools:
    syntax: Syntax
    string_arguments: bool
    text_beside_calls: bool
    end_token: int | None


class Markup:
    def __init__(self, tokenizer: Any, template: Template, vocabulary: Vocabulary) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._mark = vocabulary.mark
        self.vocabulary = vocabulary
        self.builtin = builtin.syntax(self._mark)
        self.channels = self._channels()
        think = (tokenizer.think_start or "<think>", tokenizer.think_end or "</think>")
        if not tokenizer.has_thinking and "[THINK]" in vocabulary.controls:
            think = ("[THINK]", "[/THINK]")
        self.think_open, self.think_close = map(self._mark, think)
        self.thinks = think[1] in vocabulary.controls or think[1] in template.source
        turn = [say("user", _QUESTION), say("assistant", _ANSWER), say("user", "a")]
        self._before_answer, _, self._after_answer = self._reply_part(turn).partition(_ANSWER)

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """Many checkpoints list only the end of a document, not what their template ends on."""
        learnt = self.native.end_token if self.native else None
        return self._turn_ends | ({learnt} if learnt is not None else set())

    @cached_property
    def native(self) -> NativeTools | None:
        """None unless the template shows tools, calls and results, in a syntax that we can hold."""
        if _ABOUT not in self._template.attempt([say("user", "a")], [_TOOL]):
            return None
        for strings in (False, True):
            if native := self._learn(strings):
                return native
        return None

    def call_id(self, name: str, number: int) -> str:
        """By position, so that a framework's random ids never reach the prompt."""
        if "<|tool_calls_section_begin|>" in self._template.source:
            return f"functions.{name}:{number}"  # Kimi reads the name from the id
        return f"call{number % 100_000:05}"  # Mistral insists on nine letters or digits

    def parse_leniently(self, body: str, tools: list[Json]) -> Any:
        """What mlx-lm's parser for this model makes of a call's text, or None."""
        end = self._tokenizer.tool_call_end
        try:
            return self._tokenizer.tool_parser(
                (body.partition(end)[0] if end else body).strip(), tools
            )
        except Exception:  # noqa: BLE001 - these parsers raise whatever the text runs into
            return None

    @cached_property
    def _turn_ends(self) -> frozenset[int]:
        controls = self.vocabulary.controls
        if self.channels:
            found = [controls.get(name) for name in ("<|return|>", "<|call|>", "<|eot|>")]
        else:
            found = [self._leading_token(self._after_answer), controls.get("<|eom_id|>")]
        ends = {token for token in (*self._tokenizer.eos_token_ids, *found) if token is not None}
        if self.channels:
            ends -= {self._leading_token(self.channels.end)}
        return frozenset(ends)

    def _leading_token(self, marked: str) -> int | None:
        return self.vocabulary.tokens_by_symbol.get(marked.lstrip()[:1])

    def _channels(self) -> Channels | None:
        mark, source = self._mark, self._template.source
        body, restart = mark("<|message|>"), mark("<|start|>assistant")
        if len(body) > 1 or "<|message|>" not in source:
            return None
        if "<|channel|>" not in source:
            headers = [f" to={name}{body}" for name in ("self", "user", "commentary")]
            return Channels(headers[0], headers[1], headers[2], body, mark("<|eom|>"), restart)
        headers = [
            mark(f"<|channel|>{name}") + body for name in ("analysis", "final", "commentary")
        ]
        usual = mark("<|channel|>commentary to=functions."), mark(" <|constrain|>json") + body
        return Channels(headers[0], headers[1], headers[2], body, mark("<|end|>"), restart, usual)

    def _reply_part(self, messages: list[Json], tools: list[Json] | None = None) -> str:
        return self._mark(self._template.attempt(messages, tools).partition(_QUESTION)[2])

    def _learn(self, strings: bool) -> NativeTools | None:
        start = self._mark(self._tokenizer.tool_call_start or "")
        syntax = learn(lambda calls: self._section(calls, strings)[0], start)
        if syntax is None or not syntax.open.strip():
            return None
        following = self._section([{"key": "a"}], strings)[1]
        beside = _ANSWER in self._exchange([{"key": "a"}], strings, _ANSWER)
        return NativeTools(syntax, strings, beside, self._leading_token(following))

    def _exchange(self, arguments: list[Json], strings: bool, text: str = "") -> str:
        """An old turn with these calls, from the end of the question to the first result."""
        ids = [self.call_id(NAME, at) for at in range(len(arguments))]
        functions = [{"name": NAME, "arguments": dumps(a) if strings else a} for a in arguments]
        calls = [
            {"id": call_id, "type": "function", "function": function}
            for call_id, function in zip(ids, functions, strict=True)
        ]
        messages = [
            say("user", _QUESTION),
            say("assistant", text) | {"tool_calls": calls},
            *(say("tool", _RESULT) | {"name": NAME, "tool_call_id": call_id} for call_id in ids),
            say("assistant", "a"),
            say("user", "a"),
        ]
        before, found, _ = self._reply_part(messages, [_TOOL]).partition(_RESULT)
        return before if found else ""

    def _section(self, arguments: list[Json], strings: bool) -> tuple[str, str]:
        """The part of an exchange that the model writes, and what follows it."""
        text = self._exchange(arguments, strings)
        start = self._mark(self._tokenizer.tool_call_start or "")
        end = self._mark(self._tokenizer.tool_call_end or "")
        if self.channels:
            text = text.partition(self.channels.restart)[2]
        elif start and 0 <= text.find(start) < text.find(NAME):
            text = text[text.find(start) :]
        else:
            text = text[len(shared_start(text, self._before_answer)) :]
            text = text.rpartition(self.think_close)[2].lstrip()
        if end and end in text:
            cut = text.rfind(end) + len(end)
        else:
            tokens = self.vocabulary.tokens_by_symbol
            ends = (s.start() for s in SURROGATE.finditer(text) if tokens[s[0]] in self._turn_ends)
            cut = next(ends, 0)
        return text[:cut].rstrip(), text[cut:]
