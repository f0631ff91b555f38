"""Where the text that kvmem adds to a prompt goes: its hints, and the volatile text.

It all goes into the last message, so the history before it stays cached.
"""

from kvmem_core.chat.prompt.volatile import system_prompt
from kvmem_core.chat.spec import OutputSpec
from kvmem_core.chat.template.jinja import say
from kvmem_core.chat.values import Json


def schema_opening(messages: list[Json], spec: OutputSpec) -> str:
    """The text that goes before a last user message: the schema, which many inputs may share."""
    if spec.schema is None or messages[-1]["role"] != "user":
        return ""
    return f"{spec.hint}\n\n"


def with_additions(
    messages: list[Json], spec: OutputSpec, moved: str, continues: bool
) -> list[Json]:
    """Return the messages as the model sees them in this one request."""
    messages = list(messages)
    opening = schema_opening(messages, spec)
    if spec.hint and not opening and not continues:
        if messages[-1]["role"] == "assistant":
            messages.append(say("user", spec.hint))
        else:
            messages[-1] = _around(messages[-1], after=f"\n\n{spec.hint}")
    if moved:
        # In the assistant's own message, the model would take it for its own words.
        last = max(at for at, message in enumerate(messages) if message["role"] != "assistant")
        if last < len(system_prompt(messages)):
            messages[last] = _around(messages[last], after=f"\n\n{moved}")
        else:
            messages[last] = _around(messages[last], before=f"{moved}\n\n")
    if opening:
        messages[-1] = _around(messages[-1], before=opening)
    return messages


def _around(message: Json, before: str = "", after: str = "") -> Json:
    return message | {"content": before + message["content"] + after}
