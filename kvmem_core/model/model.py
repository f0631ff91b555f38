"""A loaded model, with the fastest route through it that gives mlx-lm's own results."""

import collections
import dataclasses
import functools
import hashlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm import utils

from kvmem_core.cache.spec import GroupSpec
from kvmem_core.config import Config
from kvmem_core.errors import UnsupportedModelError
from kvmem_core.kernels import device, tuning
from kvmem_core.kernels.base import GroupKernels
from kvmem_core.kernels.portable import PortableKernels, Strategy
from kvmem_core.model import seam
from kvmem_core.model.files import locate
from kvmem_core.model.fingerprint import Memo, fingerprint
from kvmem_core.model.layout import Layout, dtype_name, read_layout
from kvmem_core.model.network import Head, Network, Route
from kvmem_core.model.probe import Probe

log = logging.getLogger("kvmem")

_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "n_positions", "seq_length")
_DEFAULT_CONTEXT = 32768
_MIN_CACHE_BYTES = 256 << 20


class Model:
    """Create and use it on one thread: MLX's lazy arrays cannot cross threads."""

    def __init__(self, name: str, config: Config, memo: Memo) -> None:
        self.name = name
        self.kernels = device.choose_kernels(config.kernels)
        self._config = config
        self._memo = memo
        self._folder = locate(name, trust_remote_code=config.trust_remote_code)
        device.prepare()
        memory = device.usable_memory()
        try:
            self._load()
            self._choose_route()
        except UnsupportedModelError as error:
            raise UnsupportedModelError(f"kvmem cannot run {name!r}: {error}") from error
        except Exception as error:  # mlx-lm, transformers and model code raise anything
            cause = f"{type(error).__name__}: {error}"
            raise UnsupportedModelError(f"cannot load {name!r}: {cause}") from error
        self.spare_memory = max(memory - self.weight_bytes, _MIN_CACHE_BYTES)
        self.signature = self._probe.signature
        self.vocab_size = self._probe.vocab_size

    def layout(self, bits: int) -> Layout:
        return read_layout(self._probe.caches, self._dtype, bits, latent=self._latent)

    def network(self, bits: int) -> Network:
        """With empty pools of its own."""
        layout = self.layout(bits)
        kernels = [self._tuned_kernels(group) for group in layout.spec.groups]
        return self._network(layout, kernels)

    def content_hash(self) -> str:
        """Covers the weights, the adapter, the config, the tokenizer and the codec."""
        spec = self.layout(self._config.kv_bits).spec
        folders = [folder for folder in (self._folder, self._config.adapter_path) if folder]
        # Spelt out, since stored tags depend on it and the spec's classes may change.
        codec = [
            (g.layers, g.kv_heads, g.key_dim, g.value_dim, g.dtype, g.bits, g.window, g.latent)
            for g in spec.groups
        ]
        state = [(field.shape, field.dtype) for field in spec.state]
        parts = ([fingerprint(folder, self._memo) for folder in folders], codec, state)
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def _load(self) -> None:
        trust = self._config.trust_remote_code
        module, settings = utils.load_model(self._folder, trust_remote_code=trust)
        if adapter := self._config.adapter_path:
            module = _with_adapter(module, adapter)
        self.tokenizer = utils.load_tokenizer(
            self._folder, {"trust_remote_code": trust}, settings.get("eos_token_id")
        )
        self._settings = settings | (settings.get("text_config") or {})
        self.model_type: str = settings["model_type"]
        self.context_length: int = _context_length(self._settings)
        weights = [array for _, array in tree_flatten(module.parameters())]
        self.weight_bytes: int = sum(array.nbytes for array in weights)
        sizes: collections.Counter[str] = collections.Counter()
        for array in weights:
            if mx.issubdtype(array.dtype, mx.floating):
                sizes[dtype_name(array)] += array.size
        self._dtype = sizes.most_common(1)[0][0]
        del weights  # the CPU layers replace them, and must not find them held here
        self._shortcuts: Callable[[bool], None] = lambda on: None
        if self.kernels == "cpu":
            from kvmem_core.model import cpu

            self._shortcuts = functools.partial(setattr, cpu.accelerate(module), "host_arrays")
        elif self.kernels == "cuda":
            from kvmem_core.kernels.cuda import driver
            from kvmem_core.model import cuda

            accelerated = cuda.accelerate(module, driver.current_device())
            self._shortcuts = functools.partial(setattr, accelerated, "shortcuts")
            if cuda.leaves_quantized_weights(module):
                _explain_first_start(self._memo, self.name)
        seam.attach(module)
        self._head = Head(module)
        self._module = module

    def _choose_route(self) -> None:
        self._probe = Probe(self._module, self._settings.get("vocab_size") or len(self.tokenizer))
        self._latent = False
        failures = []
        for route, latent, shortcuts in self._routes():
            self.route, self._latent, self.shortcuts = route, latent, shortcuts
            layout = self.layout(self._config.kv_bits)
            kernels = [device.make_kernels(self.kernels, group) for group in layout.spec.groups]
            try:
                self._shortcuts(shortcuts)
                network = self._network(layout, kernels)
                errors = self._probe.errors(network)
                self._shortcuts(False)  # judging may run mlx-lm's own cache
                self._probe.judge(errors, {group.dtype for group in layout.spec.groups})
                self._shortcuts(shortcuts)
            except Exception as error:  # noqa: BLE001  a handle can break model code in any way
                log.debug("%s failed the probe: %r", self.route, error)
                failures.append(str(error).partition("\n")[0])
                continue
            if not self.route.paged_decode:
                log.warning(
                    "%s does not fit the batched attention kernels, so its agents take turns and "
                    "decode more slowly. Results and the cache are not affected.",
                    self.name,
                )
            return
        raise UnsupportedModelError(f"with our cache, {failures[-1]}")

    def _network(self, layout: Layout, kernels: list[GroupKernels]) -> Network:
        return Network(
            self._module,
            self._head,
            layout,
            self.route,
            kernels,
            taped=self.kernels == "cpu" and self.shortcuts,
            starts_early=self.kernels == "cuda",
        )

    def _routes(self) -> Iterator[tuple[Route, bool, bool]]:
        """Best first: a route, whether to read the caches as latent, whether to take shortcuts.

        Those are host arrays on a CPU, and our own weight products on CUDA.
        """
        spec = self.layout(self._config.kv_bits).spec
        routes = [] if spec.state else [(Route(), False)]
        routes.append((Route(mixed=False), False))
        if spec.groups and all(group.kv_heads == 1 for group in spec.groups):
            routes.append((Route(paged_prefill=False, mixed=False), True))
        routes.append((Route(paged_decode=False, paged_prefill=False, mixed=False), False))
        for route, latent in routes:
            if self.kernels == "cuda" or (self.kernels == "cpu" and route.mixed):
                yield route, latent, True
            yield route, latent, False

    def _tuned_kernels(self, group: GroupSpec) -> GroupKernels:
        kernels = device.make_kernels(self.kernels, group)
        if device.kind() == "metal" and group.bits < 16 and not group.latent:
            heads = max(self._settings.get("num_attention_heads") or 0, group.kv_heads)

            def fastest() -> str:
                seconds = tuning.time_strategies(group, heads - heads % group.kv_heads)
                return min(seconds, key=seconds.__getitem__, default="dequantize")

            # Remembered, so that the same stored bytes keep giving the same logits.
            key = f"strategy {mx.__version__} {heads} {dataclasses.astuple(group)}"
            cast(PortableKernels, kernels).strategy = cast(Strategy, self._memo(key, fastest))
        return kernels


def _with_adapter(module: Any, folder: Path) -> Any:
    if not (folder / "adapter_config.json").is_file():
        raise UnsupportedModelError(
            f"{folder} is not a LoRA adapter: it has no adapter_config.json"
        )
    module = utils.load_adapters(module, str(folder))
    module.eval()
    mx.eval(module.parameters())
    return module


def _context_length(settings: dict[str, Any]) -> int:
    length = next((settings[name] for name in _CONTEXT_NAMES if settings.get(name)), None)
    scaling = settings.get("rope_scaling") or {}
    if length and "yarn" in (scaling.get("type"), scaling.get("rope_type")):
        # Qwen's way to a longer context adds the scaling and leaves the length as it was.
        original = scaling.get("original_max_position_embeddings") or 0
        length = max(length, original * scaling.get("factor", 1))
    return int(length or _DEFAULT_CONTEXT)


def _explain_first_start(memo: Memo, name: str) -> None:
    def explain() -> str:
        log.warning(
            "MLX compiles its kernels for these quantized weights on first use, over a minute for "
            "each shape. They are kept, so later starts are quick."
        )
        return "explained"

    memo(f"first start {mx.__version__} {name}", explain)
