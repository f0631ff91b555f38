"""Finding a model's files, on this machine or on the Hugging Face hub."""

import contextlib
import functools
import os
from pathlib import Path

from kvmem_core.errors import UnsupportedModelError

_PATTERNS = ["*.json", "model*.safetensors", "*.model", "*.tiktoken", "*.txt", "*.jinja"]


def locate(model: str, *, trust_remote_code: bool = False, revision: str | None = None) -> Path:
    """Return the model's folder. One that is already downloaded needs no network call."""
    folder = Path(os.path.expanduser(model))
    if not os.path.isdir(folder):
        if os.path.exists(folder):
            raise UnsupportedModelError(f"{model!r} is a file; give the folder of an MLX model")
        folder = _from_hub(model, _PATTERNS + ["*.py"] * trust_remote_code, revision)
    elif revision:
        raise UnsupportedModelError(f"revision is for a hub id, and {model!r} is a local folder")
    if not (folder / "config.json").is_file():
        raise UnsupportedModelError(f"{model!r} is not a model: it has no config.json")
    return folder


def _from_hub(model: str, patterns: list[str], revision: str | None) -> Path:
    import huggingface_hub

    download = functools.partial(
        huggingface_hub.snapshot_download, model, revision=revision, allow_patterns=patterns
    )
    with contextlib.suppress(OSError, ValueError):  # not downloaded yet, or only in part
        folder = Path(download(local_files_only=True))
        if any(folder.glob("model*.safetensors")):
            return folder
    try:
        return Path(download())
    except Exception as error:  # the hub's client raises its transport's errors too
        cause = " ".join(str(error).split())  # all of it: the advice to log in comes last
        raise UnsupportedModelError(
            f"model {model!r} is not a local folder and could not be downloaded: {cause}"
        ) from error
