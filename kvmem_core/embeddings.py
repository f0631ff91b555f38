"""Local text embeddings. fastembed runs the model, on ONNX Runtime."""

import json
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvmem_core.errors import InvalidRequestError, UnsupportedModelError, summary

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"

_WEIGHTS = "onnx/model.onnx"
_POOLINGS = {
    "pooling_mode_mean_tokens": "MEAN",
    "pooling_mode_cls_token": "CLS",
    "pooling_mode_lasttoken": "LAST_TOKEN",
}

_loaded: dict[str, Any] = {}
_loading = threading.Lock()


class Embedder:
    """A local embedding model. It needs the extra `embeddings`.

    `model` is a name on fastembed's list, or the Hugging Face id or folder of a
    sentence-transformers model with ONNX weights. It defaults to `KVMEM_EMBEDDING_MODEL`, and then
    to all-MiniLM-L6-v2. A process loads each model once, however many embedders use it.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None) -> None:
        self.model = os.fspath(model or os.environ.get("KVMEM_EMBEDDING_MODEL") or DEFAULT_MODEL)
        with _loading:
            if self.model not in _loaded:
                _loaded[self.model] = _load(self.model)
        self.dimensions: int = _loaded[self.model].embedding_size

    def embed(self, texts: Sequence[str], *, query: bool = False) -> NDArray[np.float32]:
        """Return one row of unit length for each text.

        A text beyond the model's context is embedded in windows, and gets their mean, weighted by
        length. `query=True` marks search queries, which some models treat differently.
        """
        runner, split = _loaded[self.model], self._split(texts)
        windows = [(row, *window) for row, windows in enumerate(split) for window in windows]
        run = runner.query_embed if query else runner.passage_embed
        rows = np.zeros((len(split), self.dimensions), np.float32)
        for (row, _, tokens), vector in zip(windows, run([w[1] for w in windows]), strict=True):
            rows[row] += tokens * vector
        return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-12)

    def count_tokens(self, texts: Sequence[str]) -> int:
        """Count the tokens that `embed` would read for these texts."""
        return sum(tokens for windows in self._split(texts) for _, tokens in windows)

    def _split(self, texts: Sequence[str]) -> list[list[tuple[str, int]]]:
        """Cut each text into windows, with their token counts. fastembed would drop the rest."""
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise InvalidRequestError("texts must be a list of strings")
        tokenizer, split = _loaded[self.model].model.tokenizer, []
        for given in texts:
            text = given.encode(errors="replace").decode()  # half an emoji stops the tokenizer
            first = tokenizer.encode(text)
            parts = [first, *first.overflowing]
            pieces = [_span(text, part) for part in parts] if len(parts) > 1 else [text]
            tokens = [sum(part.attention_mask) for part in parts]
            split.append(list(zip(pieces, tokens, strict=True)))
        return split


def _span(text: str, encoding: Any) -> str:
    spans = [span for span in encoding.offsets if span != (0, 0)]  # special tokens have no span
    return text[spans[0][0] : spans[-1][1]]


def _load(model: str) -> Any:
    try:
        from fastembed import TextEmbedding
        from fastembed.common.model_description import ModelSource, PoolingType
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"local embeddings need {error.name}. In your clone of kvmem, run: "
            'pip install ".[embeddings]" (the extra is kvmem[embeddings])',
            name=error.name,
        ) from error
    from huggingface_hub.constants import HF_HUB_CACHE

    listed = {entry["model"].lower() for entry in TextEmbedding.list_supported_models()}
    try:
        if model.lower() in listed:
            return TextEmbedding(model, HF_HUB_CACHE)  # fastembed's own default is under /tmp
        folder = _locate(model)
        pooling = "MEAN" if model == DEFAULT_MODEL else _pooling(folder)
        size = _read(folder / "config.json")["hidden_size"]
        # fastembed cannot forget a name, and a load that failed may be tried again.
        name = f"kvmem/{len(listed)}"
        TextEmbedding.add_custom_model(name, PoolingType(pooling), True, ModelSource(model), size)
        return TextEmbedding(name, HF_HUB_CACHE, specific_model_path=str(folder))
    except Exception as error:  # the hub's transport and ONNX Runtime raise their own classes
        cause = summary(error)
        raise UnsupportedModelError(f"cannot load embedding model {model!r}: {cause}") from error


def _locate(model: str) -> Path:
    """Find the model's folder. One that is already downloaded needs no network."""
    import huggingface_hub

    if (folder := Path(model).expanduser()).is_dir():
        return folder
    if isinstance(cached := huggingface_hub.try_to_load_from_cache(model, _WEIGHTS), str):
        return Path(cached).parent.parent
    # The weights come last, so that they stand for a whole download.
    huggingface_hub.snapshot_download(model, allow_patterns="*.json")
    return Path(huggingface_hub.snapshot_download(model, allow_patterns=f"{_WEIGHTS}*"))


def _pooling(folder: Path) -> str:
    """Read how the model pools its tokens. A guess would give plausible, wrong vectors."""
    steps = [module["type"].rpartition(".")[2] for module in _read(folder / "modules.json")]
    settings = _read(folder / "1_Pooling/config.json")
    modes = [name for name, on in settings.items() if name.startswith("pooling_mode") and on]
    if extra := set(steps) - {"Transformer", "Pooling", "Normalize"}:
        raise ValueError(f"it has a step that fastembed does not run: {min(extra)}")
    if len(modes) != 1 or modes[0] not in _POOLINGS:
        raise ValueError(f"it pools in a way that fastembed does not: {modes}")
    return _POOLINGS[modes[0]]


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes())
