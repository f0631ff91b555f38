"""The options of `ChatOpenAI` and `ChatOllama`, in kvmem's terms."""

from collections.abc import Mapping
from typing import Any

from kvmem.langchain._errors import InvalidRequestError

_ALIASES = {
    "max_completion_tokens": "max_tokens",
    "model_name": "model",
    "num_ctx": "context_length",
    "num_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
    "request_timeout": "timeout",
    "safety_identifier": "user",
    "stop_sequences": "stop",
}


def translated_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options under kvmem's names, with those of `model_kwargs` among the rest."""
    options = dict(given)
    nested = options.pop("model_kwargs", None) or {}
    if not isinstance(nested, Mapping):
        raise InvalidRequestError(f"model_kwargs must be a dict of options, not {nested!r}")
    for name, value in nested.items():
        if options.get(name) is not None:
            raise InvalidRequestError(f"{name} is given twice: by itself, and in model_kwargs")
        options[name] = value
    if options.get("num_predict") in (-1, -2):  # Ollama's values for no limit
        options["num_predict"] = None
    if output := options.pop("format", None):  # Ollama takes "json" or a schema
        options["response_format"] = {"type": "json_object"} if output == "json" else output
    return {_ALIASES.get(name, name): value for name, value in options.items()}
