"""Any history, reshaped into one that a given template accepts.

What becomes of a message depends only on the messages before it and on the results that answer
it, so a longer history starts with the same text as a shorter one.
"""

import json
from collections.abc import Callable
from typing import Any

from kvmem_core.chat.template import builtin
from kvmem_core.chat.template.jinja import Capabilities, say
from kvmem_core.chat.template.markup import Markup, NativeTools
from kvmem_core.chat.values import Json, dumps


class Normalizer:
    """With no `native` tools, calls and results are written into the text of ordinary turns."""

    def __init__(
        self,
        markup: Markup,
        capabilities: Capabilities,
        native: NativeTools | None,
        escape: Callable[[Any], Any],
    ) -> None:
        self.native = native
        self._markup = markup
        self._capabilities = capabilities
        self._escape = escape
        self._think = tuple(map(markup.vocabulary.spell, (markup.think_open, markup.think_close)))

    def arrange(self, messages: list[Json], tools: list[Json]) -> tuple[list[Json], list[Json]]:
        """The messages and the tools to hand to the template."""
        tools = [
            tool | {"function": {key: self._escape(v) for key, v in tool["function"].items()}}
            for tool in tools
        ]
        turns = self._turns(messages)
        if tools and not self.native:
            system = turns.pop(0)["content"] if turns[0]["role"] == "system" else ""
            turns.insert(0, say("system", _join(system, builtin.instructions(tools))))
            tools = []
        turns = self._place_systems(turns)
        return (turns if self._capabilities.any_order else _alternating(turns)), tools

    def _turns(self, messages: list[Json]) -> list[Json]:
        turns: list[Json] = []
        at = calls = 0
        while at < len(messages):
            message = messages[at]
            end = at + 1
            if message["role"] == "tool" or "tool_calls" in message:
                while end < len(messages) and messages[end]["role"] == "tool":
                    end += 1
            if message["role"] == "tool":
                turns += self._plain_results(messages[at:end])
            elif "tool_calls" in message:
                turns += self._exchange(message, messages[at + 1 : end], calls)
                calls += len(message["tool_calls"])
            else:
                blank = (
                    "" if self._capabilities.empty_reply or message["role"] != "assistant" else " "
                )
                turns.append(say(message["role"], self._text(message) or blank))
            at = end
        return turns

    def _text(self, message: Json) -> str:
        text, name = message["content"], message.get("name", "user")
        if message["role"] == "user" and name != "user":
            text = f"{name}: {text}"
        elif message["role"] == "assistant" and text.lstrip().startswith(self._think[0]):
            # Templates drop old reasoning, but could not find it once it is escaped.
            _, closed, answer = text.partition(self._think[1])
            text = answer.lstrip() if closed else text
        return self._escape(text)

    def _exchange(self, message: Json, results: list[Json], first_number: int) -> list[Json]:
        text = self._text(message)
        functions = [
            (self._escape(function["name"]), self._escape(json.loads(function["arguments"])))
            for function in (call["function"] for call in message["tool_calls"])
        ]
        answers, strays = _match(message["tool_calls"], results)
        if self.native is None:
            written = "\n".join(filter(None, [text, builtin.calls(functions)]))
            return [say("assistant", written), *self._plain_results([*answers.values(), *strays])]

        calls, replies = [], []
        for at, (name, arguments) in enumerate(functions):
            call_id = self._markup.call_id(name, first_number + at)
            given = dumps(arguments) if self.native.string_arguments else arguments
            function = {"name": name, "arguments": given}
            calls.append({"id": call_id, "type": "function", "function": function})
            # Most templates pair results with calls by position, so none may be left out.
            content = self._escape(answers[at]["content"]) if at in answers else ""
            replies.append(say("tool", content) | {"name": name, "tool_call_id": call_id})
        turns = []
        if text and not self.native.text_beside_calls:
            turns.append(say("assistant", text))
            text = ""
        size = 1 if self.native.syntax.between is None else len(calls)
        for at in range(0, len(calls), size):
            turns.append(
                say("assistant", "" if at else text) | {"tool_calls": calls[at : at + size]}
            )
            turns += replies[at : at + size]
        return turns + self._plain_results(strays)

    def _plain_results(self, results: list[Json]) -> list[Json]:
        texts = [self._escape(result["content"]) for result in results]
        return [say("user", builtin.results(texts))] if texts else []

    def _place_systems(self, turns: list[Json]) -> list[Json]:
        capabilities = self._capabilities
        if capabilities.system and capabilities.late_system:
            return turns
        count = next((at for at, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
        rest = [
            say("user", f"System: {turn['content']}") if turn["role"] == "system" else turn
            for turn in turns[count:]
        ]
        if not count:
            return rest
        text = _join(*(turn["content"] for turn in turns[:count]))
        if capabilities.system:
            return [say("system", text), *rest]
        if rest and rest[0]["role"] == "user":
            text = _join(text, rest.pop(0)["content"])
        return [say("user", text), *rest]


def _match(calls: list[Json], results: list[Json]) -> tuple[dict[int, Json], list[Json]]:
    """Results by the position of their call, in the calls' order, and those that answer none."""
    waiting: dict[str, list[int]] = {}
    for at, call in enumerate(calls):
        waiting.setdefault(call["id"], []).append(at)
    answers, strays = {}, []
    for result in results:
        if places := waiting.get(result.get("tool_call_id", "")):
            answers[places.pop(0)] = result
        else:
            strays.append(result)
    for at in range(len(calls)):
        if strays and at not in answers:
            answers[at] = strays.pop(0)
    return dict(sorted(answers.items())), strays


def _alternating(turns: list[Json]) -> list[Json]:
    """Merging beats filler turns, from which a model would learn to say nothing."""
    merged: list[Json] = []
    for turn in turns:
        role, before = turn["role"], merged[-1]["role"] if merged else "system"
        if role == before and role in ("user", "assistant"):
            merged[-1] = turn | {"content": _join(merged[-1]["content"], turn["content"])}
            continue
        if (before, role) == ("system", "assistant"):
            merged.append(say("user", ""))
        elif (before, role) == ("tool", "user"):
            merged.append(say("assistant", "Noted."))
        merged.append(turn)
    return merged


def _join(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
