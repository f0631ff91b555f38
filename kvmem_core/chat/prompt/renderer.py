"""Clean messages to the tokens of a prompt, and to the prefixes that later prompts will share."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kvmem_core.cache.keys import common_length
from kvmem_core.chat.prompt.encoder import Tokens
from kvmem_core.chat.prompt.normalizer import Normalizer
from kvmem_core.chat.prompt.pictures import Pictures
from kvmem_core.chat.template.jinja import Template, say
from kvmem_core.chat.template.markup import Markup
from kvmem_core.chat.values import Json, dumps
from kvmem_core.errors import InvalidRequestError

# Stands for text that is not known yet.
_GAP = "gap" + secrets.token_hex(12)


@dataclass(frozen=True)
class Renderer:
    """One request's tools and switches, applied to any list of messages."""

    template: Template
    markup: Markup
    pictures: Pictures
    normalizer: Normalizer
    tools: list[Json]
    variables: Json

    def fallbacks(self) -> Iterator["Renderer"]:
        """Yield ever plainer renderers, for a history or a schema that the template refuses."""
        strict = replace(self.template.capabilities, late_system=False, any_order=False)
        printable = list(map(_with_printed_defaults, self.tools))
        yield replace(self, tools=printable)
        own = self.normalizer.tool_format
        for form in dict.fromkeys([own, self.markup.with_own_listing(own), self.markup.builtin]):
            normalizer = replace(self.normalizer, capabilities=strict, tool_format=form)
            yield replace(self, normalizer=normalizer)

    def text(self, messages: list[Json], *, generate: bool = True) -> str:
        turns, tools = self.normalizer.arrange(self.pictures.marked(messages), self.tools)
        if all(turn["role"] == "system" for turn in turns) and not self._shows_alone(tools):
            turns.append(say("user", ""))
        rendered = self.pictures.render(turns, tools, generate, self.variables)
        return self.normalizer.completed(rendered)

    def keeps_old_reasoning(self) -> bool:
        reply = say("assistant", "a") | {"reasoning_content": _GAP}
        try:
            return _GAP in self.text([say("user", "a"), reply, say("user", "a")])
        except InvalidRequestError:
            return False

    def differs_with(self, variables: Json, system: list[Json]) -> bool:
        """Whether a prompt with these system messages would differ under other variables."""
        messages = [*system, say("user", "a")]
        other = replace(self, variables=variables)
        try:
            return self.text(messages) != other.text(messages)
        except InvalidRequestError:
            return False

    def continuation(self, messages: list[Json]) -> str:
        """Up to the last character of the last message, even if the template would trim it."""
        last = messages[-1] | {"content": messages[-1]["content"] + _GAP}
        return self._before_gap(self.text([*messages[:-1], last], generate=False))

    def prefix(self, messages: list[Json], role: str, opening: str = "") -> Tokens:
        """What every prompt starts with that goes on with a message of this role and opening."""
        following = [say(role, opening + _GAP)]
        if role == "assistant":
            following.append(say("user", "a"))
        tokens = self.pictures.encode(self._before_gap(self.text(messages + following)))
        # A last token of text might merge with the text that follows.
        settled = len(tokens) and int(tokens[-1]) in self.markup.vocabulary.symbols
        return tokens if settled else tokens[:-1]

    def shared(self, tokens: Tokens, messages: list[Json], role: str, opening: str = "") -> int:
        try:
            return common_length(tokens, self.prefix(messages, role, opening))
        except InvalidRequestError:
            return 0

    def settled(self, tokens: Tokens, messages: list[Json]) -> int:
        """How many tokens stay as they are, whoever speaks next."""
        try:
            bare = self.pictures.encode(self.text(messages, generate=False))
        except InvalidRequestError:
            bare = tokens
        # A reply may make the template rewrite the turn. A second user message may be merged in.
        last = messages[-1]["role"]
        replied = last == "tool" or (last == "user" and self.template.capabilities.any_order)
        following = self.shared(tokens, messages, "assistant" if replied else "user")
        return min(common_length(tokens, bare), following)

    def _shows_alone(self, tools: list[Json]) -> bool:
        """Many templates show the system text only as a part of the first user message."""
        return _GAP in self.template.attempt([say("system", _GAP)], tools)

    @staticmethod
    def _before_gap(text: str) -> str:
        before, found, _ = text.partition(_GAP)
        if not found:
            raise InvalidRequestError("the model's chat template leaves out the last message")
        return before


def _with_printed_defaults(tool: Json) -> Json:
    """gpt-oss's template joins the default of an enum or a oneOf to a string, whatever its type."""
    parameters = tool["function"]["parameters"]
    listed = {
        name: node | {"default": dumps(node["default"])}
        for name, node in (parameters.get("properties") or {}).items()
        if isinstance(node, dict)
        and node.keys() & {"enum", "oneOf"}
        and not isinstance(node.get("default", ""), str)
    }
    if not listed:
        return tool
    parameters = parameters | {"properties": parameters["properties"] | listed}
    return tool | {"function": tool["function"] | {"parameters": parameters}}
