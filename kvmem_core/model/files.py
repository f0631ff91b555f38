"""Finding a model's files, here or on the Hugging Face hub, and reading its sampling defaults."""

import contextlib
import functools
import json
import logging
import os
from pathlib import Path
from typing import Any

from kvmem_core.errors import InvalidRequestError, UnsupportedModelError
from kvmem_core.model import mistakes
from kvmem_core.options import Options

log = logging.getLogger("kvmem")

WEIGHTS_PATTERN = "model*.safetensors"  # mlx-lm loads every file that matches
_INDEX = "model.safetensors.index.json"
_PATTERNS = ["*.json", WEIGHTS_PATTERN, "*.model", "*.tiktoken", "*.txt", "*.jinja"]
_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


def locate(model: str, *, trust_remote_code: bool = False, revision: str | None = None) -> Path:
    """Return the model's folder. One that is already downloaded needs no network call."""
    folder = Path(os.path.expanduser(model))
    if not os.path.isdir(folder):
        mistakes.check_hub_id(model)
        patterns = [*_PATTERNS, "*.py"] if trust_remote_code else _PATTERNS
        folder = _from_hub(model, patterns, revision)
    elif revision:
        raise UnsupportedModelError(f"revision is for a hub id, and {model!r} is a local folder")
    mistakes.check_files(model, folder, weight_files(folder))
    return folder


def peek_config(model: str, revision: str | None = None) -> dict[str, Any]:
    """Read a model's config.json, and download nothing more. Loading reports any problem."""
    import huggingface_hub

    path = Path(os.path.expanduser(model), "config.json")
    try:
        if not path.parent.is_dir():
            cached = huggingface_hub.try_to_load_from_cache(model, path.name, revision=revision)
            fetch = functools.partial(huggingface_hub.hf_hub_download, revision=revision)
            path = Path(cached if isinstance(cached, str) else fetch(model, path.name))
        return dict(json.loads(path.read_bytes()))
    except Exception:  # noqa: BLE001  the hub's client raises its transport's errors too
        return {}


def weight_files(folder: Path) -> list[Path]:
    """Return the files that hold a model's weights. A folder may also hold those of another save.

    The index decides. Converted models often carry an index of files that they never had.
    """
    named = _indexed_files(folder)
    missing = [path.name for path in named if not path.is_file()]
    if len(missing) == len(named):
        return sorted(folder.glob(WEIGHTS_PATTERN))
    if missing:
        raise UnsupportedModelError(f"{missing[0]} is missing, which {_INDEX} names")
    return named


def sampling_defaults(folder: Path) -> dict[str, Any]:
    """Return the request options that the model's generation_config.json recommends.

    A file or a value that cannot be used is left out with a warning: the model still runs.
    """
    path = folder / "generation_config.json"
    try:
        settings = dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        log.warning("%s is ignored: %s", path, error)
        return {}
    defaults = {}
    for name in settings.keys() & _SAMPLING:
        # Some write top_k=-1 for no limit.
        if settings[name] is not None and (name, settings[name]) != ("top_k", -1):
            try:
                defaults[name] = getattr(Options.parse({name: settings[name]}), name)
            except InvalidRequestError as error:
                log.warning("A value in %s is ignored: %s", path, error)
    if settings.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults


def _indexed_files(folder: Path) -> list[Path]:
    index = folder / _INDEX
    if not index.is_file():
        return []
    try:
        return sorted(
            {folder / name for name in json.loads(index.read_bytes())["weight_map"].values()}
        )
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UnsupportedModelError(f"{index} cannot be read: {error!r}") from error


def _from_hub(model: str, patterns: list[str], revision: str | None) -> Path:
    import huggingface_hub

    download = functools.partial(
        huggingface_hub.snapshot_download, model, revision=revision, allow_patterns=patterns
    )
    # It may not be downloaded yet, or only in part.
    with contextlib.suppress(OSError, ValueError, UnsupportedModelError):
        folder = Path(download(local_files_only=True))
        mistakes.check_files(model, folder, weight_files(folder))
        return folder
    try:
        return Path(download())
    except Exception as error:  # the hub's client raises its transport's errors too
        if type(error) is huggingface_hub.errors.RepositoryNotFoundError:
            cause = "Hugging Face has no such model, or it is private and needs `hf auth login`"
        else:
            cause = " ".join(str(error).split())  # all of it: the advice to log in comes last
        raise UnsupportedModelError(
            f"model {model!r} could not be downloaded, and {mistakes.no_folder(model)}. "
            f"{cause.rstrip('.')}. {mistakes.ADVICE}"
        ) from error
