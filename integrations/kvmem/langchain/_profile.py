"""What LangChain may assume of the model."""

from typing import Any

from kvmem._adapter import backend
from kvmem._settings import Settings

_LIMIT = "max_input_tokens"
CAPABILITIES = {
    **dict.fromkeys(("text_inputs", "text_outputs", "temperature"), True),
    **dict.fromkeys(("tool_calling", "tool_choice", "structured_output"), True),
    **dict.fromkeys(("image_inputs", "audio_inputs", "video_inputs", "pdf_inputs"), False),
}


class Profile(dict[str, Any]):
    """Only the loaded model knows its context length, so that entry is found when it is read."""

    settings: Settings

    def __missing__(self, key: str) -> int:
        if key != _LIMIT:
            raise KeyError(key)
        return backend(self.settings).context_length

    def __contains__(self, key: object) -> bool:
        return key == _LIMIT or super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401
