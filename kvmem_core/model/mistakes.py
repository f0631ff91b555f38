"""What to tell a user whose model is one that kvmem cannot read."""

import difflib
import os
import re
from pathlib import Path

from kvmem_core.errors import UnsupportedModelError

ADVICE = (
    "kvmem reads safetensors weights, from a Hugging Face id or a local folder. Try "
    "mlx-community/Qwen3-4B-Instruct-2507-4bit, or search https://huggingface.co/mlx-community "
    "for your model"
)

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_HUB_PAGE = re.compile(r"(?:https?://)?(?:huggingface\.co|hf\.co)/([\w.-]+/[\w.-]+)")
_HOSTED = re.compile(
    r"((openai|anthropic|google|gemini|azure)[/:])?((chat)?gpt-[3-9]|o[1-9]\b|claude-|gemini-)"
)
_OLLAMA = re.compile(r"ollama(_chat)?[/:].+|[\w./-]+:[\w.-]+")
_GGUF = re.compile(r"gguf(:[\w.-]+)?$", re.IGNORECASE)
_SHARD = re.compile(r"(.+)-(\d+)-of-(\d+)\.safetensors")
_LFS_POINTER = b"version https://git-lfs"


def check_hub_id(model: str) -> None:
    """Raise if `model`, which is not a folder, cannot be a hub id either. Nothing is fetched."""
    path = Path(os.path.expanduser(model))
    page = _HUB_PAGE.match(model)
    if _GGUF.search(model):
        problem = "is in GGUF, the format of llama.cpp and Ollama"
    elif os.path.exists(path):
        raise UnsupportedModelError(f"{model!r} is a file; give the folder of the whole model")
    elif page:
        raise UnsupportedModelError(f"{model!r} is a web address; give the id alone: {page[1]}")
    elif _HOSTED.match(model):
        problem = "is a hosted model, whose weights are not published"
    elif _OLLAMA.fullmatch(model):
        problem = "looks like one of Ollama's names"
    elif not _HUB_ID.fullmatch(model):
        problem = f"is not a Hugging Face id, and {no_folder(model)}"
    else:
        return
    raise UnsupportedModelError(f"{model!r} {problem}. {ADVICE}")


def no_folder(model: str) -> str:
    """Say where the folder was looked for, and name a similar one beside it."""
    path = Path(os.path.abspath(os.path.expanduser(model)))
    try:
        neighbours = [entry.name for entry in path.parent.iterdir() if entry.is_dir()]
    except (OSError, ValueError):
        neighbours = []
    similar = difflib.get_close_matches(path.name, neighbours, 1)
    hint = f" (did you mean {path.parent / similar[0]}?)" if similar else ""
    return f"there is no folder {path}{hint}"


def check_files(model: str, folder: Path, weights: list[Path]) -> None:
    """Raise if the model's folder lacks a file, or holds a placeholder for one."""
    if not weights and any(folder.glob("*.gguf")):
        raise UnsupportedModelError(f"{model!r} holds GGUF files only. {ADVICE}")
    if not (folder / "config.json").is_file():
        raise UnsupportedModelError(f"{model!r} is not a model: it has no config.json. {ADVICE}")
    if not weights:
        raise UnsupportedModelError(f"{model!r} has no model*.safetensors file. {ADVICE}")
    for path in (*weights, *_all_shards(weights)):
        if not path.is_file():
            raise UnsupportedModelError(f"{model!r} lacks {path.name}. Download the model again")
    for path in (*weights, *folder.glob("tokenizer.*")):
        if _is_lfs_pointer(path):
            raise UnsupportedModelError(
                f"{path} is a Git LFS pointer, not the file itself. In that folder, run: "
                "git lfs install && git lfs pull"
            )


def _all_shards(weights: list[Path]) -> list[Path]:
    """Return the files that a name such as model-00001-of-00002.safetensors implies."""
    shard = _SHARD.fullmatch(weights[0].name)
    if not shard or len(weights) >= int(shard[3]):
        return []
    stem, number, total = shard.groups()
    numbers = range(1, int(total) + 1)
    names = (f"{stem}-{n:0{len(number)}}-of-{total}.safetensors" for n in numbers)
    return [weights[0].with_name(name) for name in names]


def _is_lfs_pointer(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(_LFS_POINTER)) == _LFS_POINTER
    except OSError:
        return False  # loading it reports the cause
