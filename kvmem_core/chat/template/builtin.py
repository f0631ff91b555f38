"""The parts of tool calling that kvmem supplies where a template lacks them."""

from collections.abc import Callable

from kvmem_core.chat.template.syntax import Fields, Syntax
from kvmem_core.chat.values import Json, dumps

Mark = Callable[[str], str]

PYTHONIC_TAG = "<|tool_call_start|>"
JSON_TAG = "<tool_call>"
_OPEN, _MIDDLE, _CLOSE = JSON_TAG + '\n{"name": "', '", "arguments": ', "}\n</tool_call>"


def syntax(mark: Mark) -> Syntax:
    """One block holds all calls. Offered a second, a small model repeats its call without end."""
    return Syntax(mark(_OPEN), _MIDDLE, '}\n{"name": "', mark(_CLOSE), mark(JSON_TAG))


def hermes(mark: Mark) -> Syntax:
    """A block for each call, as templates such as SmolLM3's describe but do not write."""
    return Syntax(mark(_OPEN), _MIDDLE, mark(f"{_CLOSE}\n{_OPEN}"), mark(_CLOSE), mark(JSON_TAG))


def pythonic(mark: Mark) -> Syntax:
    """A list of Python calls, as LFM2 writes them."""
    fields = Fields(('="', "="), ('", ', ", "), ('"', ""), "(", quoted=True)
    tag = mark(PYTHONIC_TAG)
    return Syntax(tag + "[", "(", "), ", mark(")]<|tool_call_end|>"), tag, fields)


def calls(syntax: Syntax, spell: Mark, functions: list[tuple[str, Json]]) -> str:
    """Write calls in one of the syntaxes above."""

    def call(name: str, arguments: Json) -> str:
        if syntax.fields is None:
            return syntax.head(name) + dumps(arguments)
        values = (dumps(v) if isinstance(v, str) else repr(v) for v in arguments.values())
        return syntax.head(name) + ", ".join(map("{}={}".format, arguments, values))

    return spell(
        syntax.open + (syntax.between or "").join(call(*f) for f in functions) + syntax.close
    )


def listing(tools: list[Json]) -> str:
    return "You can call these tools:\n" + "\n".join(dumps(tool["function"]) for tool in tools)


def instructions(example: str, *, one_block: bool) -> str:
    how = "write each call on its own line" if one_block else "write"
    return f"If you need no tool, just answer. To call tools, {how}:\n{example}"


def tagged_as_result(text: str) -> str:
    """Qwen's templates do not take a user message in these tags for a new question."""
    return f"<tool_response>\n{text}\n</tool_response>"


def results(contents: list[str]) -> str:
    """In words: a small model copies tags, and calls again unless it is asked for the answer."""
    return "".join(f"I ran it and got: {text}\n" for text in contents) + "So what is the answer?"
