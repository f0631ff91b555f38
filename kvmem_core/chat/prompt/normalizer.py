"""Reshapes any history into one that a given template accepts.

What becomes of a message depends only on the messages before it and on the results that answer
it, so a longer history starts with the same text as a shorter one.
"""

import json
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvmem_core.chat.prompt.messages import call_entry
from kvmem_core.chat.template import builtin
from kvmem_core.chat.template.jinja import Capabilities, say
from kvmem_core.chat.template.markup import Markup, ToolFormat
from kvmem_core.chat.values import Json, dumps

# Goes before a call's name with the text beside the call, in hex, which no template changes.
_BESIDE = "beside" + secrets.token_hex(12)


@dataclass(frozen=True)
class Normalizer:
    """Writes the parts that the template lacks into the text of ordinary turns."""

    markup: Markup
    capabilities: Capabilities
    tool_format: ToolFormat
    escape: Callable[[Any], Any]

    def arrange(self, messages: list[Json], tools: list[Json]) -> tuple[list[Json], list[Json]]:
        """Return the messages and the tools to hand to the template."""
        tools = [
            tool | {"function": {key: self.escape(v) for key, v in tool["function"].items()}}
            for tool in tools
        ]
        turns = self._turns(_results_before_notes(messages))
        lists = "tools" in self.tool_format.builtin_parts
        if tools and (lists or self.tool_format.instructions):
            system = turns.pop(0)["content"] if turns[0]["role"] == "system" else ""
            listing = builtin.listing(tools) if lists else ""
            turns.insert(0, say("system", _join(system, listing, self.tool_format.instructions)))
        turns = self._place_systems(turns)
        if not self.capabilities.any_order:
            turns = _alternating(turns)
        return turns, [] if lists else tools

    def completed(self, rendered: str) -> str:
        """Put text before its calls, where the template would drop it or end the turn with it."""
        if _BESIDE not in rendered:
            return rendered
        spell, channels = self.markup.vocabulary.spell, self.markup.channels
        opening = spell(self.tool_format.syntax.open)

        def insert(found: re.Match[str]) -> str:
            text = bytes.fromhex(found[1]).decode()
            if channels:
                text = spell(channels.aside) + text + spell(channels.end + channels.restart)
            elif not self.tool_format.syntax.trigger:
                text += "\n"
            return text + opening

        rendered = re.sub(f"{re.escape(opening)}{_BESIDE}([0-9a-f]*)_", insert, rendered)
        return re.sub(f"{_BESIDE}[0-9a-f]*_", "", rendered)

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
                turn = self._turn(message)
                if turn["role"] == "assistant" and not self.capabilities.empty_reply:
                    turn["content"] = turn["content"] or " "
                turns.append(turn)
            at = end
        return turns

    def _turn(self, message: Json) -> Json:
        """Return a message's role and text, and its reasoning if the template takes any."""
        markup, text, name = self.markup, message["content"], message.get("name", "user")
        thought = message.get("reasoning_content", "")
        if message["role"] == "user" and name != "user":
            text = f"{name}: {text}"
        elif message["role"] == "assistant":
            # Templates look for a think block in the text, but cannot find one that is escaped.
            opener, closer = map(markup.vocabulary.spell, (markup.think_open, markup.think_close))
            block, closed, answer = text.lstrip().partition(closer)
            if closed and block.startswith(opener):
                text, thought = answer.lstrip(), thought or block.removeprefix(opener).strip()
        turn = say(message["role"], self.escape(text))
        if thought and markup.reasoning_field:
            turn[markup.reasoning_field] = self.escape(thought)
        return turn

    def _exchange(self, message: Json, results: list[Json], first_number: int) -> list[Json]:
        form, turn = self.tool_format, self._turn(message)
        functions = [
            (self.escape(function["name"]), self.escape(json.loads(function["arguments"])))
            for function in (call["function"] for call in message["tool_calls"])
        ]
        answers, strays = _match(message["tool_calls"], results)
        ids = [
            self.markup.call_id(name, first_number + at) for at, (name, _) in enumerate(functions)
        ]
        # Most templates pair results with calls by position, so none may be left out.
        replies = [
            say("tool", self.escape(answers[at]["content"]) if at in answers else "")
            | {"name": name, "tool_call_id": ids[at]}
            for at, (name, _) in enumerate(functions)
        ]
        if "calls" in form.builtin_parts:
            written = builtin.calls(form.syntax, self.markup.vocabulary.spell, functions)
            turn["content"] = "\n".join(filter(None, [turn["content"], written]))
            if "results" in form.builtin_parts:
                replies, strays = [], [*answers.values(), *strays]
            return [turn, *replies, *self._plain_results(strays)]

        calls = [
            call_entry(call_id, name, dumps(arguments) if form.string_arguments else arguments)
            for call_id, (name, arguments) in zip(ids, functions, strict=True)
        ]
        if turn["content"] and not form.text_beside_calls:
            first = calls[0]["function"]
            first["name"] = f"{_BESIDE}{turn['content'].encode().hex()}_{first['name']}"
            turn["content"] = ""
        turns, size = [], 1 if form.syntax.between is None else len(calls)
        for at in range(0, len(calls), size):
            turns.append(
                (say("assistant", "") if at else turn) | {"tool_calls": calls[at : at + size]}
            )
            turns += replies[at : at + size]
        return turns + self._plain_results(strays)

    def _plain_results(self, results: list[Json]) -> list[Json]:
        texts = [self.escape(result["content"]) for result in results]
        return [say("user", builtin.results(texts))] if texts else []

    def _place_systems(self, turns: list[Json]) -> list[Json]:
        capabilities = self.capabilities
        if capabilities.system and capabilities.late_system:
            return turns
        count = next((at for at, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
        rest = self._without_notes(turns[count:])
        if not count:
            return rest
        text = _join(*(turn["content"] for turn in turns[:count]))
        if capabilities.system:
            return [say("system", text), *rest]
        if rest and rest[0]["role"] == "user":
            text = _join(text, rest.pop(0)["content"])
        return [say("user", text), *rest]

    def _without_notes(self, turns: list[Json]) -> list[Json]:
        """Show each late system message in another role, without ending a tool loop."""
        shown: list[Json] = []
        in_loop = False
        for turn in turns:
            if turn["role"] != "system":
                in_loop = turn["role"] == "tool"
                shown.append(turn)
                continue
            note = f"System: {turn['content']}"
            form = self.markup.loop_note if in_loop else "user"
            if form == "tagged" and self.capabilities.any_order:
                shown.append(say("user", builtin.tagged_as_result(note)))
            elif form == "user":
                shown.append(say("user", note))
            else:
                shown[-1] = shown[-1] | {"content": _join(shown[-1]["content"], note)}
        return shown


def _results_before_notes(messages: list[Json]) -> list[Json]:
    """Move a system note that stands between a call and its results to just after them."""
    ordered: list[Json] = []
    notes: list[Json] = []
    awaited = 0
    for message in messages:
        if message["role"] == "system" and awaited > 0:
            notes.append(message)
        elif message["role"] == "tool" and awaited > 0:
            ordered.append(message)
            awaited -= 1
        else:
            ordered += [*notes, message]
            notes = []
            awaited = len(message.get("tool_calls", ()))
    return ordered + notes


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
