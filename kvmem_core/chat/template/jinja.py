"""A model's chat template, and what it was found to accept."""

import datetime
import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from kvmem_core.chat.values import Json
from kvmem_core.errors import InvalidRequestError, UnsupportedModelError
from kvmem_core.options import Options

# A template that printed today's date would void every cache at midnight. This is the date that
# Llama's templates print when they have no clock.
PINNED_DATE = datetime.date(2024, 7, 26)
PLAIN_STOP = "\nUser:"

# A template cannot be given a function, so each call of the clock becomes a look-up by format.
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_DATES = "kvmem_dates"
# These would change what `apply_chat_template` does, or replace what kvmem gives the template.
_RESERVED = {
    *("self", "conversation", "conversations", "messages", "tools", "chat_template", "tokenize"),
    *("add_generation_prompt", "continue_final_message", "padding", "truncation", "max_length"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs"),
    *("strftime_now", "raise_exception", _DATES),
}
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
        given = tokenizer.chat_template if tokenizer.has_chat_template else _from_file(tokenizer)
        self.plain = not (tokenizer.has_chat_template or given)
        named = given if isinstance(given, dict) else {"default": given} if given else {}
        self.source = "".join(named.values())
        self._date_formats = {call[2] for call in _CLOCK.finditer(self.source)}
        self._sources = {k: _CLOCK.sub(rf"{_DATES}[\1\2\1]", source) for k, source in named.items()}
        self._blocks = False
        if not self.plain and not self.shows("user"):
            # Templates of vision models take only lists of blocks.
            self._blocks = True
            if not self.shows("user"):
                self.plain, self._blocks = True, False
        if self.plain:
            adds_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id
            self._sources = {"default": "{{ bos_token }}" * adds_bos + _PLAIN}

    def variables(self, options: Options, given: Json) -> Json:
        """Return the template's variables for a request. `given` is its `template_args`."""
        if reserved := sorted(given.keys() & _RESERVED):
            raise InvalidRequestError(f"template_args cannot set {reserved[0]!r}")
        variables: Json = {}
        if options.reasoning is not None:
            variables["enable_thinking"] = options.reasoning
            if self._sources:
                variables["thinking"] = options.reasoning  # DeepSeek's name for the switch
        effort = options.reasoning_effort
        # Most templates refuse an effort that means no reasoning, so the switch stands in for it.
        known = options.reasoning is not False or f"'{effort}'" in self.source.replace('"', "'")
        if effort and known and "reasoning_effort" in self.source:
            variables["reasoning_effort"] = effort
        if options.template_date and self._sources:
            variables[_DATES] = self._dates(options.template_date)
            variables["date_string"] = options.template_date.strftime("%d %b %Y")  # Llama 3.1
        return variables | given

    def render(
        self,
        messages: list[Json],
        tools: list[Json] | None = None,
        *,
        generate: bool = True,
        variables: Json | None = None,
    ) -> str:
        """Raises InvalidRequestError if the template refuses."""
        extra: Json = {"tools": tools} if tools else {}
        if self._sources:
            name = "tool_use" if tools and "tool_use" in self._sources else "default"
            extra["chat_template"] = self._sources.get(name)
            extra[_DATES] = self._dates(PINNED_DATE)
        extra |= variables or {}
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

    def _dates(self, date: datetime.date) -> dict[str, str]:
        return {form: date.strftime(form) for form in self._date_formats}

    def attempt(self, messages: list[Json], tools: list[Json] | None = None) -> str:
        """Return the rendered text, or nothing if the template refuses."""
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


def _from_file(tokenizer: Any) -> str | None:
    """Read chat_template.json, which transformers loads for a processor but not a tokenizer."""
    path = Path(tokenizer.name_or_path, "chat_template.json")
    if not tokenizer.name_or_path or not path.is_file():
        return None
    try:
        return str(json.loads(path.read_bytes())["chat_template"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UnsupportedModelError(f"{path} holds no chat template: {error!r}") from error
