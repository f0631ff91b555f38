"""A model's chat template, and what it was found to accept."""

import datetime
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvmem_core.chat.lazy import lazy
from kvmem_core.chat.values import Json
from kvmem_core.errors import InvalidRequestError, UnsupportedModelError
from kvmem_core.options import Options

PLAIN_STOP = "\nUser:"

# transformers gives a template a function that reads the clock, and we cannot pass another. This
# macro hides it, so that `template_date` holds and all the renderings of one request agree.
_DATES = "kvmem_dates"
_STRFTIME_NOW = (
    "{% macro strftime_now(format) %}{% set out = namespace(text=format) %}"
    "{% for code, value in kvmem_dates %}{% set out.text = out.text.replace(code, value) %}"
    "{% endfor %}{{ out.text }}{% endmacro %}\n"
)
_DATE_CODES = [
    f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBcCdDeFGhHIjklmMprRSTuUVwWxXyYzZ"
]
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
        self._sources = {name: _with_our_clock(source) for name, source in named.items()}
        self.has_clock = "strftime_now" in self.source or "date_string" in self.source
        self._probe_date = self.date_variables(datetime.datetime.now())
        self._blocks = False
        if not self.plain and not self.shows("user"):
            # Templates of vision models take only lists of blocks.
            self._blocks = True
            if not self.shows("user"):
                self.plain, self._blocks = True, False
        if self.plain:
            adds_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id
            self._sources = {"default": "{{ bos_token }}" + _PLAIN if adds_bos else _PLAIN}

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
        return variables | given

    def date_variables(self, now: datetime.datetime) -> Json:
        """Return the variables that tell the template the date, by each route that it may take."""
        if not self.has_clock:
            return {}
        codes = [(code, now.strftime(code)) for code in _DATE_CODES]
        return {
            _DATES: [("%%", "\0"), *codes, ("\0", "%")],
            "date_string": now.strftime("%d %b %Y"),  # without it, Llama 3.1 prints a fixed date
        }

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
            extra |= self._probe_date
        extra |= variables or {}
        if self._blocks:
            messages = [message | {"content": _listed(message["content"])} for message in messages]
        try:
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=generate, **extra
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InvalidRequestError(
                f"the model's chat template cannot render these messages: {error}"
            ) from error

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

    def writes_images(self, marker: str) -> bool:
        """Whether it writes this marker, and nothing more, for an image block."""
        blocks = [{"type": "image"}, *_listed("probe")]
        return f"{marker}probe" in self.attempt([{"role": "user", "content": blocks}])

    @lazy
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


def _listed(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _with_our_clock(source: str) -> str:
    return _STRFTIME_NOW + source if "strftime_now" in source else source


def _from_file(tokenizer: Any) -> str | None:
    """Read chat_template.json, which transformers loads for a processor but not a tokenizer."""
    path = Path(tokenizer.name_or_path, "chat_template.json")
    if not tokenizer.name_or_path or not path.is_file():
        return None
    try:
        return str(json.loads(path.read_bytes())["chat_template"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UnsupportedModelError(f"{path} holds no chat template: {error!r}") from error
