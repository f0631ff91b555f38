"""Local text embeddings. fastembed runs the model, on ONNX Runtime."""

import json
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kvmem_core import limits
from kvmem_core.errors import InvalidRequestError, UnsupportedModelError, summary

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"

_PIECE_CHARS = 200_000  # several windows of any model
_WEIGHTS = "onnx/model.onnx"
_POOLINGS = {
    "pooling_mode_mean_tokens": "MEAN",
    "pooling_mode_cls_token": "CLS",
    "pooling_mode_lasttoken": "LAST_TOKEN",
}

# A model stays loaded while an embedder holds it. The last one to be loaded also stays until an
# embedder closes it, since many programs build a new embedder for every call.
_loaded: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_latest: dict[str, Any] = {}
_loading = threading.Lock()


class _Window(NamedTuple):
    """As much of a text as fits the model's context."""

    row: int  # the text's index
    text: str
    tokens: int


class Embedder:
    """A local embedding model. It needs the extra `embeddings`.

    `model` is a name on fastembed's list, or the Hugging Face id or folder of a
    sentence-transformers model with ONNX weights. It defaults to `KVMEM_EMBEDDING_MODEL`, and then
    to all-MiniLM-L6-v2. Embedders of one model share one loaded copy.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None) -> None:
        self.model = self.resolve(model)
        self._held: Any = None
        self.dimensions: int = self._runner().embedding_size

    @staticmethod
    def resolve(model: str | os.PathLike[str] | None = None) -> str:
        """Return the name of the model that `Embedder(model)` would load."""
        return os.fspath(model or os.environ.get("KVMEM_EMBEDDING_MODEL") or DEFAULT_MODEL)

    def embed(self, texts: Sequence[str], *, query: bool = False) -> NDArray[np.float32]:
        """Return one row of unit length for each text.

        A text beyond the model's context is embedded in windows, and gets their mean, weighted by
        length. `query=True` marks search queries, which some models treat differently.
        """
        runner = self._runner()
        windows = self._windows(texts)
        run = runner.query_embed if query else runner.passage_embed
        vectors = run([window.text for window in windows])
        rows = np.zeros((len(texts), self.dimensions), np.float32)
        for window, vector in zip(windows, vectors, strict=True):
            rows[window.row] += window.tokens * vector
        return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-12)

    def count_tokens(self, texts: Sequence[str]) -> int:
        """Count the tokens that `embed` would read for these texts."""
        return sum(window.tokens for window in self._windows(texts))

    def close(self) -> None:
        """Free the model, unless another embedder uses it. A later call loads it again."""
        self._held = None
        _latest.pop(self.model, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[type[Self], tuple[str]]:
        """Copy and pickle the name alone."""
        return type(self), (self.model,)

    def _runner(self) -> Any:
        runner = self._held
        if runner is None:
            runner = self._held = _shared(self.model)
        return runner

    def _windows(self, texts: Sequence[str]) -> list[_Window]:
        """Cut each text into windows. fastembed would drop all but the first."""
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise InvalidRequestError("texts must be a list of strings")
        if sum(map(len, texts)) > limits.MAX_PROMPT_CHARS:
            raise InvalidRequestError(f"texts have more than {limits.MAX_PROMPT_CHARS} characters")
        tokenizer = self._runner().model.tokenizer
        return [window for row, text in enumerate(texts) for window in _cut(tokenizer, row, text)]


def _cut(tokenizer: Any, row: int, text: str) -> Iterator[_Window]:
    """Tokenize a piece at a time: a whole text would take hundreds of times its size in memory."""
    start = 0
    while True:
        end = start + _PIECE_CHARS
        piece = text[start:end].encode(errors="replace").decode()  # half an emoji stops a tokenizer
        first = tokenizer.encode(piece)
        encodings = [first, *first.overflowing]
        spans = list(map(_span, encodings)) if len(encodings) > 1 else [(0, len(piece))]
        if end < len(text) and len(encodings) > 1:
            # The last window is cut short, so the next piece starts with it.
            encodings.pop()
            end = start + max(spans.pop()[0], 1)
        for encoding, (left, right) in zip(encodings, spans, strict=True):
            yield _Window(row, piece[left:right], sum(encoding.attention_mask))
        if end >= len(text):
            return
        start = end


def _shared(model: str) -> Any:
    with _loading:
        runner = _loaded.get(model)
        if runner is None:
            runner = _loaded[model] = _load(model)
            _latest.clear()
            _latest[model] = runner
        return runner


def _span(encoding: Any) -> tuple[int, int]:
    spans = [span for span in encoding.offsets if span != (0, 0)]  # special tokens have no span
    return spans[0][0], spans[-1][1]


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
        # A fresh name each time: fastembed refuses one that it has seen, even in a failed load.
        name = f"kvmem/{len(listed)}"
        TextEmbedding.add_custom_model(name, PoolingType(pooling), True, ModelSource(model), size)
        return TextEmbedding(name, HF_HUB_CACHE, specific_model_path=str(folder))
    except Exception as error:  # the hub's transport and ONNX Runtime raise their own classes
        cause = summary(error)
        raise UnsupportedModelError(f"cannot load embedding model {model!r}: {cause}") from error


def _locate(model: str) -> Path:
    """Find the model's folder. One that is already downloaded needs no network."""
    import huggingface_hub

    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder
    cached = huggingface_hub.try_to_load_from_cache(model, _WEIGHTS)
    if isinstance(cached, str):
        return Path(cached).parent.parent
    # The weights come last, so that finding them means that the download is complete.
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
