"""What LangChain may assume of the model."""

from typing import ClassVar

from kvmem._settings import Facts, backend, sees

CAPABILITIES = {
    "text_inputs": True,
    "text_outputs": True,
    "temperature": True,
    "tool_calling": True,
    "tool_choice": True,
    "structured_output": True,
    "audio_inputs": False,
    "video_inputs": False,
    "pdf_inputs": False,
}


class Profile(Facts):
    """A profile that loads the model when `max_input_tokens` is read, and not before."""

    ASKED: ClassVar = {
        "max_input_tokens": lambda settings: backend(settings).context_length,
        "image_inputs": sees,
        "image_tool_message": sees,
    }
