"""What LangChain may assume of the model."""

from typing import Any

from kvmem._settings import Settings, backend

_LIMIT = "max_input_tokens"
CAPABILITIES = {
    "text_inputs": True,
    "text_outputs": True,
    "temperature": True,
    "tool_calling": True,
    "tool_choice": True,
    "structured_output": True,
    "image_inputs": False,
    "audio_inputs": False,
    "video_inputs": False,
    "pdf_inputs": False,
}


class Profile(dict[str, Any]):
    """A profile that loads the model when `max_input_tokens` is read, and not before."""

    settings: Settings

    def __missing__(self, key: str) -> int:
        if key != _LIMIT:
            raise KeyError(key)
        return backend(self.settings).context_length

    def __contains__(self, key: object) -> bool:
        return key == _LIMIT or super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401
