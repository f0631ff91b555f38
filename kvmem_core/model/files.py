"""Finding a model's files, on this machine or on the Hugging Face hub."""

import os
from pathlib import Path

from kvmem_core.errors import UnsupportedModelError

_PATTERNS = ["*.json", "model*.safetensors", "*.model", "*.tiktoken", "*.txt", "*.jinja"]


def locate(model: str, *, trust_remote_code: bool = False) -> Path:
    """A model that is already downloaded is used as it is, with no network call."""
    folder = Path(os.path.expanduser(model))
    if not os.path.isdir(folder):
        if os.path.exists(folder):
            raise UnsupportedModelError(f"{model!r} is a file; give the folder of an MLX model")
        folder = _from_hub(model, _PATTERNS + ["*.py"] * trust_remote_code)
    if not (folder / "config.json").is_file():
        raise UnsupportedModelError(f"{model!r} is not a model: it has no config.json")
    return folder


def _from_hub(model: str, patterns: list[str]) -> Path:
    import huggingface_hub

    try:
        folder = Path(
            huggingface_hub.snapshot_download(model, allow_patterns=patterns, local_files_only=True)
        )
        if any(folder.glob("model*.safetensors")):
            return folder
    except (OSError, ValueError):
        pass  # not downloaded yet, or only in part
    try:
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=patterns))
    except Exception as error:  # the hub's client raises its transport's errors too
        cause = str(error).strip().partition("\n")[0]
        raise UnsupportedModelError(
            f"model {model!r} is not a local folder and could not be downloaded: {cause}"
        ) from error
