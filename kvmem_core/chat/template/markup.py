"""The markers in one model's replies: ends of turns, reasoning and tool calls, as marked text."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from kvmem_core.chat.lazy import lazy
from kvmem_core.chat.template import builtin
from kvmem_core.chat.template.jinja import Template, say
from kvmem_core.chat.template.syntax import NAME, Syntax, learn, shared_start
from kvmem_core.chat.template.vocabulary import Vocabulary
from kvmem_core.chat.values import SURROGATE, Json, dumps

# A user message, one that is tagged as a tool's result, or the end of the last real result.
NoteForm = Literal["user", "tagged", "appended"]

_QUESTION, _ANSWER, _RESULT, _ABOUT = "probequestion", "probeanswer", "proberesult", "probeabout"
_THOUGHT = "probethought"
_EXAMPLE = {"parameter": "value"}
_THINK_TAG = re.compile(r"<(?:\w+:)?think>|\[THINK\]")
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
    # Harmony models vary a call's header: its channel, where the recipient is, and the type.
    call_channels: tuple[str, ...] = ()
    call_types: tuple[str, ...] = ()


@dataclass(frozen=True)
class ToolFormat:
    """How tools reach one model. kvmem writes the `builtin_parts`, and the template the rest.

    `instructions` tell the model its syntax, where the template does not.
    """

    syntax: Syntax
    builtin_parts: tuple[str, ...] = ()
    instructions: str = ""
    string_arguments: bool = False
    text_beside_calls: bool = True
    end_token: int | None = None


class Markup:
    """Learnt by rendering sample conversations through the template."""

    def __init__(self, tokenizer: Any, template: Template, vocabulary: Vocabulary) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._mark = vocabulary.mark
        self.vocabulary = vocabulary
        self.channels = self._channels()
        self.pythonic = builtin.pythonic(self._mark)
        plain = builtin.syntax(self._mark)
        example = builtin.calls(plain, vocabulary.spell, [("tool name", _EXAMPLE)])
        instructions = builtin.instructions(example, one_block=True)
        self.builtin = ToolFormat(plain, ("tools", "calls", "results"), instructions)
        think = self._think_tags()
        self.think_open, self.think_close = map(self._mark, think)
        self.thinks = think[1] in vocabulary.controls or think[1] in template.source
        turn = [say("user", _QUESTION), say("assistant", _ANSWER), say("user", "a")]
        self._before_answer, _, self._after_answer = self._reply_part(turn).partition(_ANSWER)

    @lazy
    def end_tokens(self) -> frozenset[int]:
        """Many checkpoints list only the end of a document, not what their template ends on."""
        return self._turn_ends | ({self.tools.end_token} - {None})  # type: ignore[return-value]

    @lazy
    def turn_tokens(self) -> frozenset[int]:
        """The control tokens between two turns. With one, a model may begin the user's next."""
        own = self.think_open + self.think_close + self.tools.syntax.open
        symbols = () if self.channels else SURROGATE.findall(self._after_answer)
        return frozenset(self.vocabulary.tokens_by_symbol[s] for s in symbols if s not in own)

    @lazy
    def tools(self) -> ToolFormat:
        """Whatever parts of tool calling the template has, with built-in ones for the rest."""
        listing = self._template.attempt([say("user", "a")], [_TOOL])
        if learnt := self._learn(strings=False) or self._learn(strings=True):
            return learnt if _ABOUT in listing else self.with_own_listing(learnt)
        if _ABOUT not in listing:
            return self.builtin
        turns = [say("user", "a"), say("assistant", "a"), say("tool", _RESULT)]
        parts = (
            ("calls",)
            if _RESULT in self._template.attempt(turns, [_TOOL])
            else ("calls", "results")
        )
        if builtin.JSON_TAG in listing:
            return ToolFormat(builtin.hermes(self._mark), parts)
        if builtin.PYTHONIC_TAG in self.vocabulary.controls:
            return ToolFormat(self.pythonic, parts)
        return replace(self.builtin, builtin_parts=parts)

    def with_own_listing(self, tools: ToolFormat) -> ToolFormat:
        """Return the same format with the tools listed by kvmem, beside an example of a call."""
        if "calls" in tools.builtin_parts:
            example = builtin.calls(tools.syntax, self.vocabulary.spell, [(NAME, _EXAMPLE)])
        else:
            example = self.vocabulary.spell(self._section([_EXAMPLE], tools.string_arguments)[0])
        told = builtin.instructions(example.replace(NAME, "tool_name"), one_block=False)
        return replace(
            tools,
            builtin_parts=tuple(dict.fromkeys(["tools", *tools.builtin_parts])),
            instructions=tools.instructions or ("" if self.channels else told),
        )

    @lazy
    def reasoning_field(self) -> str | None:
        """The field of a message from which the template takes reasoning, if it takes any."""
        for field in ("reasoning_content", "thinking", "reasoning"):
            for text in ("", _ANSWER):
                turn = self._turn([{"key": "a"}], self.tools.string_arguments, text)
                turn[1][field] = _THOUGHT
                if _THOUGHT in self._template.attempt(turn, [_TOOL]):
                    return field
        return None

    @lazy
    def loop_note(self) -> NoteForm:
        """How a system note in a tool loop is shown, where it cannot be a system message.

        Many templates drop all the reasoning before the last user message.
        """
        loop = self._turn([{"key": "a"}], self.tools.string_arguments)
        loop[1][self.reasoning_field or "reasoning_content"] = _THOUGHT

        def keeps_reasoning(*following: Json) -> bool:
            return _THOUGHT in self._template.attempt([*loop, *following], [_TOOL])

        if keeps_reasoning(say("user", "a")) or not keeps_reasoning():
            return "user"
        if keeps_reasoning(say("user", builtin.tagged_as_result("a"))):
            return "tagged"
        return "appended"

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

    @lazy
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

    def _think_tags(self) -> tuple[str, str]:
        tokenizer, controls = self._tokenizer, self.vocabulary.controls
        if tokenizer.has_thinking:
            return tokenizer.think_start, tokenizer.think_end
        for tag in (*controls, *_THINK_TAG.findall(self._template.source)):
            closer = f"{tag[0]}/{tag[1:]}"
            if _THINK_TAG.fullmatch(tag) and (
                closer in controls or closer in self._template.source
            ):
                return tag, closer
        return "<think>", "</think>"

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
        channels = tuple(mark(f"<|channel|>{name}") for name in ("commentary", "analysis"))
        types = tuple(map(mark, (" <|constrain|>json", "<|constrain|>json", " json", " code", "")))
        end = mark("<|end|>")
        return Channels(headers[0], headers[1], headers[2], body, end, restart, channels, types)

    def _reply_part(self, messages: list[Json], tools: list[Json] | None = None) -> str:
        return self._mark(self._template.attempt(messages, tools).partition(_QUESTION)[2])

    def _learn(self, *, strings: bool) -> ToolFormat | None:
        """None unless the template writes calls and results, in a syntax that we can hold."""
        start = self._mark(self._tokenizer.tool_call_start or "")
        syntax = learn(lambda calls: self._section(calls, strings)[0], start)
        if syntax is None or not syntax.open.strip():
            return None
        turn = self._turn([{"key": "a"}], strings)
        if self._reply_part(turn + turn[1:], [_TOOL]).count(syntax.open + NAME) < 2:
            return None  # DeepSeek V3's template garbles every call after the first
        following = self._section([{"key": "a"}], strings)[1]
        beside = _ANSWER in self._exchange([{"key": "a"}], strings, _ANSWER)
        return ToolFormat(syntax, (), "", strings, beside, self._leading_token(following))

    def _turn(self, arguments: list[Json], strings: bool, text: str = "") -> list[Json]:
        """Return a question, a reply with these calls, and their results."""
        ids = [self.call_id(NAME, at) for at in range(len(arguments))]
        functions = [{"name": NAME, "arguments": dumps(a) if strings else a} for a in arguments]
        calls = [
            {"id": call_id, "type": "function", "function": function}
            for call_id, function in zip(ids, functions, strict=True)
        ]
        return [
            say("user", _QUESTION),
            say("assistant", text) | {"tool_calls": calls},
            *(say("tool", _RESULT) | {"name": NAME, "tool_call_id": call_id} for call_id in ids),
        ]

    def _exchange(self, arguments: list[Json], strings: bool, text: str = "") -> str:
        """Return an old turn with these calls, from the end of the question to the first result."""
        messages = [*self._turn(arguments, strings, text), say("assistant", "a"), say("user", "a")]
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
