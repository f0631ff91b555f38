"""A model's chat template, and what it was found to accept."""

import datetime
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kvmem_core.chat.values import Json, dumps
from kvmem_core.errors import InvalidRequestError

# A template that printed today's date would void every cache at midnight. This is the date that
# Llama's templates print when they have no clock.
PINNED_DATE = datetime.datetime(2024, 7, 26)
PLAIN_STOP = "\nUser:"

_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_PLAIN = (
    "{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token or '' if message.role == 'assistant' else '' }}{{ '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


@dataclass(frozen=True)
class Capabilities:
    """Which shapes of history a template renders whole, in order and in place."""

    system: bool
    late_system: bool
    any_order: bool
    empty_reply: bool


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.plain = not tokenizer.has_chat_template
        given = tokenizer.chat_template
        named = given if isinstance(given, dict) else {"default": given} if given else {}
        self.source = "".join(named.values())
        self._sources = {name: _CLOCK.sub(_pinned, source) for name, source in named.items()}
        self._blocks = False
        if not self.plain and not self.shows("user"):
            # Templates of vision models take only lists of blocks.
            self._blocks = True
            if not self.shows("user"):
                self.plain, self._blocks = True, False
        if self.plain:
            adds_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id
            self._sources = {"default": "{{ bos_token }}" * adds_bos + _PLAIN}

    def render(
        self,
        messages: list[Json],
        tools: list[Json] | None = None,
        *,
        generate: bool = True,
        reasoning: bool | None = None,
    ) -> str:
        extra: Json = {"tools": tools} if tools else {}
        if reasoning is not None:
            extra["enable_thinking"] = reasoning
        if self._sources:
            name = "tool_use" if tools and "tool_use" in self._sources else "default"
            extra["chat_template"] = self._sources.get(name)
            if reasoning is not None:
                extra["thinking"] = reasoning  # DeepSeek's name for the switch
        if self._blocks:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        try:
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=generate, **extra
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InvalidRequestError(
                f"the model's chat template cannot render these messages: {error}"
            ) from error

    def attempt(self, messages: list[Json], tools: list[Json] | None = None) -> str:
        """Empty if the template refuses."""
        try:
            return self.render(messages, tools)
        except InvalidRequestError:
            return ""

    def shows(self, *roles: str) -> bool:
        texts = [f"probe{at}text" for at in range(len(roles))]
        text = self.attempt([say(role, text) for role, text in zip(roles, texts, strict=True)])
        return re.findall(r"probe\dtext", text) == texts

    @cached_property
    def capabilities(self) -> Capabilities:
        return Capabilities(
            system=self.shows("system", "user", "assistant", "user"),
            late_system=self.shows("system", "system", "user", "system", "assistant", "user")
            and self.shows("user", "system", "user"),
            any_order=self.shows("assistant", "user", "user", "assistant", "assistant", "user"),
            empty_reply=bool(
                self.attempt([say("user", "a"), say("assistant", ""), say("user", "a")])
            ),
        )


def say(role: str, content: str) -> Json:
    return {"role": role, "content": content}


def _pinned(call: re.Match[str]) -> str:
    return dumps(PINNED_DATE.strftime(call[2]))
