"""An mlx-lm module, loaded once for all the engines of a process that use the same files."""

import collections
import contextlib
import glob
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm import utils

from kvmem_core.backends.interface import Backend, Source
from kvmem_core.backends.shared.rebind import mix_in, rebind
from kvmem_core.config import Config
from kvmem_core.errors import UnsupportedModelError
from kvmem_core.model import recurrent, rope, seam, smolvlm
from kvmem_core.model.files import WEIGHTS_PATTERN, weight_files
from kvmem_core.model.fingerprint import code_hash, folder_stamps, stamps
from kvmem_core.model.images import ImageRows, showing
from kvmem_core.model.layer_map import dtype_name

Wait = Callable[[], object]

_loaded: weakref.WeakValueDictionary[str, "Weights"] = weakref.WeakValueDictionary()
_loading = threading.Lock()


class _Trunk:
    """Mixed into the module that holds the layers, to drop the rows whose logits nobody wants.

    Projecting every row of a prefill onto the vocabulary would take most of its time.
    """

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self.pick(super().__call__(*args, **options))  # type: ignore[misc]

    def pick(self, hidden: Any) -> Any:
        """Keep the wanted rows. Only the first call of a pass that gets a plain array does so."""
        if getattr(hidden, "ndim", 0) != 3:
            return hidden
        rows = vars(self).pop("rows", None)
        if rows is None:
            return hidden
        flat = hidden.reshape(-1, 1, hidden.shape[-1])
        return flat[rows if isinstance(hidden, np.ndarray) else mx.array(rows)]


class Weights:
    """The module, with our attention and the backend's weight products in it."""

    def __init__(self, folder: Path, config: Config, backend: Backend, wait: Wait) -> None:
        source = _source(folder, config)  # before any file is opened, in case one is replaced
        with _without_strays(folder) as view:
            module, self.settings = utils.load_model(
                view,
                lazy=True,
                get_model_classes=_classes,
                trust_remote_code=config.trust_remote_code,
            )
        if config.adapter_path:
            module = _with_adapter(module, config.adapter_path)
        self.module = module
        self.nbytes, self.dtype = _size_and_dtype(module)
        self._lock = threading.Lock()
        self._replaced: list[tuple[Any, mx.array]] | None = None  # found by the first call
        for submodule in module.modules():
            rope.attach(submodule)
        self._switch = backend.adopt(module, source, wait)
        mx.eval(module)  # RoPE tables too: a lazy array cannot cross threads
        for submodule in module.modules():
            rebind(submodule, scaled_dot_product_attention=seam.attention)
            recurrent.attach(submodule)
        self._trunk = _owner_of_layers(module)
        mix_in(self._trunk, _Trunk)

    def __call__(
        self,
        tokens: Any,
        caches: list[Any],
        shortcuts: bool = False,
        rows: list[int] | None = None,
        images: Sequence[ImageRows] = (),
    ) -> Any:
        """Return the logits of the given rows, or of all. Engines that share weights take turns."""
        with self._lock:
            self._switch.shortcuts = shortcuts
            recurrent.forget_read()
            # A pass that needs no logits keeps one row, since kernels take no empty array.
            vars(self._trunk)["rows"] = None if rows is None else np.array(rows or [0], np.int32)
            with showing(self._trunk, images) if images else contextlib.nullcontext():
                logits = self._run(tokens, caches)
            return self._trunk.pick(logits)  # in case the trunk returned more than hidden states

    def _run(self, tokens: Any, caches: list[Any]) -> Any:
        # Gemma 3n replaces some weights at each call, by lazy clipped copies. Left in place, those
        # would chain up, and belong to a trace or a thread that has ended.
        if self._replaced is None:
            before = [(layer, layer.get("weight")) for layer in self.module.modules()]
            logits = self.module(tokens, cache=caches)
            changed = [layer for layer, weight in before if layer.get("weight") is not weight]
            self._replaced = [(layer, layer["weight"]) for layer in changed]
            mx.eval([weight for _, weight in self._replaced])
            return logits
        try:
            return self.module(tokens, cache=caches)
        finally:
            for layer, weight in self._replaced:
                layer["weight"] = weight


def shared_weights(folder: Path, config: Config, backend: Backend, wait: Wait) -> Weights:
    """Load a model's weights, unless an open engine has these very files loaded."""
    files = folder_stamps(folder, config.adapter_path)
    key = repr((files, config.trust_remote_code, backend.name))
    with _loading:
        return _loaded.get(key) or _loaded.setdefault(key, Weights(folder, config, backend, wait))


def _source(folder: Path, config: Config) -> Source | None:
    if not config.disk_budget:
        return None
    files = folder_stamps(folder, config.adapter_path), stamps(weight_files(folder))
    code = code_hash(), mx.__version__, mlx_lm.__version__, config.trust_remote_code
    return Source(folder, repr((files, code)))


def _classes(config: dict[str, Any]) -> tuple[Any, Any]:
    if config["model_type"] in smolvlm.MODEL_TYPES:
        return smolvlm.Model, smolvlm.ModelArgs
    if config["model_type"].startswith("qwen3_vl") and "text_config" in config:
        # The larger models state this only at the top, where mlx-lm does not look.
        tied = config.get("tie_word_embeddings", False)
        config["text_config"].setdefault("tie_word_embeddings", tied)
    return utils._get_classes(config)


@contextlib.contextmanager
def _without_strays(folder: Path) -> Iterator[Path]:
    """Yield a folder in which mlx-lm finds the model's own weights, and no others."""
    files = weight_files(folder)
    _check_disjoint(files)
    # mlx-lm puts the folder's name into its pattern, where a bracket would match nothing.
    if sorted(glob.glob(str(folder / WEIGHTS_PATTERN))) == list(map(str, files)):
        yield folder
        return
    with tempfile.TemporaryDirectory() as links:
        for path in folder.iterdir():
            if path.suffix != ".safetensors":
                Path(links, path.name).symlink_to(path.absolute())
        for number, path in enumerate(files):
            Path(links, f"model-{number}.safetensors").symlink_to(path.absolute())
        yield Path(links)


def _check_disjoint(files: list[Path]) -> None:
    """Refuse two files with one weight: mlx-lm would take whichever it happens to read last."""
    owners: dict[str, Path] = {}
    for path in files:
        for name in mx.load(str(path)):  # this reads only the header
            if owners.setdefault(name, path) != path:
                raise UnsupportedModelError(
                    f"{owners[name].name} and {path.name} both hold {name}. Remove the files that "
                    "are left from another save"
                )


def _with_adapter(module: Any, adapter: Path) -> Any:
    if not (adapter / "adapter_config.json").is_file():
        raise UnsupportedModelError(
            f"{adapter} is not a LoRA adapter: it has no adapter_config.json"
        )
    module = utils.load_adapters(module, str(adapter))
    module.eval()
    return module


def _owner_of_layers(module: Any) -> Any:
    first_layer = module.layers[0]
    for submodule in module.modules():
        lists = (child for child in submodule.values() if isinstance(child, list) and child)
        if any(layers[0] is first_layer for layers in lists):
            return submodule
    return module


def _size_and_dtype(module: Any) -> tuple[int, str]:
    """Return the weights' bytes, and the float dtype that most of them have."""
    arrays = [array for _, array in tree_flatten(module.parameters())]
    sizes: collections.Counter[str] = collections.Counter()
    for array in arrays:
        if mx.issubdtype(array.dtype, mx.floating):
            sizes[dtype_name(array)] += array.size
    return sum(array.nbytes for array in arrays), sizes.most_common(1)[0][0]
