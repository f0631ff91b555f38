"""An mlx-lm module, loaded once for all the engines of a process that use the same files."""

import collections
import threading
import weakref
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm import utils

from kvmem_core.backends.interface import Backend
from kvmem_core.backends.shared.rebind import mix_in, rebind
from kvmem_core.config import Config
from kvmem_core.errors import UnsupportedModelError
from kvmem_core.model import recurrent, seam
from kvmem_core.model.fingerprint import stamps
from kvmem_core.model.layer_map import dtype_name

_loaded: weakref.WeakValueDictionary[str, "Weights"] = weakref.WeakValueDictionary()
_loading = threading.Lock()


class _Trunk:
    """Picks rows before the vocabulary projection, which would otherwise dominate a prefill."""

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self.pick(super().__call__(*args, **options))  # type: ignore[misc]

    def pick(self, hidden: Any) -> Any:
        if getattr(hidden, "ndim", 0) != 3 or (rows := vars(self).pop("rows", None)) is None:
            return hidden
        flat = hidden.reshape(-1, 1, hidden.shape[-1])
        return flat[rows if isinstance(hidden, np.ndarray) else mx.array(rows)]


class Weights:
    """The module, with our attention and the backend's weight products in it."""

    def __init__(self, folder: Path, config: Config, backend: Backend) -> None:
        module, self.settings = utils.load_model(folder, trust_remote_code=config.trust_remote_code)
        if adapter := config.adapter_path:
            if not (adapter / "adapter_config.json").is_file():
                raise UnsupportedModelError(
                    f"{adapter} is not a LoRA adapter: it has no adapter_config.json"
                )
            module = utils.load_adapters(module, str(adapter))
            module.eval()
        mx.eval(module)  # RoPE tables too: a lazy array cannot cross threads
        self.nbytes, self.dtype = _size_and_dtype(module)
        self.module, self._trunk, self._lock = module, module, threading.Lock()
        self._switch = backend.adopt(module)
        first = module.layers[0]
        for part in reversed(module.modules()):
            rebind(part, scaled_dot_product_attention=seam.attention)
            recurrent.attach(part)
            if any(isinstance(c, list) and c and c[0] is first for c in part.values()):
                self._trunk = part
        mix_in(self._trunk, _Trunk)

    def __call__(
        self, tokens: Any, caches: list[Any], shortcuts: bool = False, rows: list[int] | None = None
    ) -> Any:
        """Return the logits, of the given rows only if there are any. Engines take turns here."""
        with self._lock:
            self._switch.shortcuts = shortcuts
            recurrent.forget_read()
            vars(self._trunk)["rows"] = None if rows is None else np.array(rows or [0], np.int32)
            logits = self.module(tokens, cache=caches)
            return self._trunk.pick(logits)  # in case the trunk returned more than hidden states


def shared_weights(folder: Path, config: Config, backend: Backend) -> Weights:
    """Load a model's weights, unless an open engine has these very files loaded."""
    files = [stamps(sorted(f.glob("*.*"))) for f in (folder, config.adapter_path) if f]
    key = repr((folder.resolve(), files, config.trust_remote_code, backend.name))
    with _loading:
        return _loaded.get(key) or _loaded.setdefault(key, Weights(folder, config, backend))


def _size_and_dtype(module: Any) -> tuple[int, str]:
    arrays = [array for _, array in tree_flatten(module.parameters())]
    sizes: collections.Counter[str] = collections.Counter()
    for array in arrays:
        sizes[dtype_name(array)] += array.size * mx.issubdtype(array.dtype, mx.floating)
    return sum(array.nbytes for array in arrays), sizes.most_common(1)[0][0]
