"""A loaded model, with the fastest route through it that gives mlx-lm's own results."""

import functools
import hashlib
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
import transformers
from mlx_lm import utils

from kvmem_core.backends.memory.allowance import Share
from kvmem_core.backends.select import select_backend
from kvmem_core.cache.spec import CacheSpec
from kvmem_core.config import Config
from kvmem_core.errors import UnsupportedModelError, summary
from kvmem_core.gil import collector_paused
from kvmem_core.model.files import locate, sampling_defaults, weight_files
from kvmem_core.model.fingerprint import Memo, code_hash, fingerprint, folder_stamps
from kvmem_core.model.layer_map import LayerMap
from kvmem_core.model.network import Network, Route
from kvmem_core.model.probe import Probe
from kvmem_core.model.weights import shared_weights
from kvmem_core.vision.family import Tower
from kvmem_core.vision.sight import Sight

log = logging.getLogger("kvmem")

_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "n_positions", "seq_length")
_DEFAULT_CONTEXT = 32768


class Model:
    """One engine's model. Create and use it on one thread: lazy arrays cannot cross threads."""

    def __init__(self, name: str, config: Config, memo: Memo) -> None:
        self.name = name
        self._config = config
        self._memo = memo
        self.backend = select_backend(config.kernels)
        trust = config.trust_remote_code
        self.folder = locate(name, trust_remote_code=trust, revision=config.revision)
        self.sampling_defaults = sampling_defaults(self.folder)
        memory = self.backend.usable_memory()
        self._failures: dict[Route, str] = {}  # why each route that was tried failed the probe
        try:
            self._load_files()
            settings = self.weights.settings
            settings = settings | (settings.get("text_config") or {})
            self.context_length = config.context_length or _context_length(settings)
            self._probe = Probe(self.weights, settings.get("vocab_size") or len(self.tokenizer))
            self._choose_route(settings.get("num_attention_heads") or 0)
        except UnsupportedModelError as error:
            raise UnsupportedModelError(f"kvmem cannot run {name!r}: {error}") from error
        except Exception as error:  # mlx-lm, transformers and model code raise anything
            cause = f"{type(error).__name__}: {error}"
            raise UnsupportedModelError(f"cannot load {name!r}: {cause}") from error
        self.signature = self._probe.signature
        self.vocab_size = self._probe.vocab_size
        self.share = Share(memory, self.weights, config.memory_budget)
        self.sight = Sight(self.folder, self.weights.settings, config.image_sources)

    @functools.cached_property
    def tower(self) -> Tower:
        """It loads at the first image that is not cached."""
        family = self.sight.family
        try:
            files = (mx.load(str(path)) for path in weight_files(self.folder))
            weights = {name: array for file in files for name, array in file.items()}
            return family.load_tower(weights, self.backend)
        except Exception as error:  # a checkpoint may lack the tower, or have another
            cause = f"the vision tower of {self.name!r} cannot load: {summary(error)}"
            raise UnsupportedModelError(cause) from error

    def spec(self, bits: int) -> CacheSpec:
        """Describe what the model caches, when pages are packed to this many bits."""
        return self._layers(bits).spec

    def network(self, bits: int) -> Network:
        """Make a network with empty page pools of its own."""
        return Network(self.weights, self._layers(bits), self.route, self.backend)

    def content_hash(self) -> str:
        """Hash the weights, the adapter, the config, the tokenizer and the codec."""
        spec = self.spec(self._config.kv_bits)
        folders = [folder for folder in (self.folder, self._config.adapter_path) if folder]
        # Field by field: stored caches depend on this hash, and the spec's classes may change.
        codec = [
            (g.layers, g.kv_heads, g.key_dim, g.value_dim, g.dtype, g.bits, g.window, g.latent)
            for g in spec.groups
        ]
        state = [(field.shape, field.dtype) for field in spec.state]
        parts = ([fingerprint(folder, self._memo) for folder in folders], codec, state)
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def slow_paths(self) -> list[str]:
        """Describe each kind of layer or weight that misses this backend's fast path."""
        route = self.route
        found = self.backend.slow_weights(self.weights.module)
        for group in self.spec(self._config.kv_bits).groups:
            if cause := self.backend.slow_attention(group):
                layers = f"{group.layers} x attention (heads of {group.key_dim})"
                found.append(f"{layers}: MLX's own, since {cause}")
        if not route.paged_decode:
            found.append("attention: the model's own, so agents decode one at a time")
        elif not route.mixed and self.spec(16).state:
            found.append("recurrent layers: mlx-lm's own, with a pass for each prefill chunk")
        elif not route.mixed:
            found.append("attention: a pass for each prefill chunk, and drafts for a lone agent")
        if failure := self._failures.get(replace(route, shortcuts=True)):
            found.append(f"{self.backend.shortcuts}: MLX's own, since ours failed: {failure}")
        if self.backend.replays and not route.replays:
            failure = self._failures.get(replace(route, replays=True), "see above")
            found.append(f"steps are built anew each time: {failure}")
        return found

    def close(self) -> None:
        """Give this engine's memory budget back to the others."""
        self.share.close()

    def _load_files(self) -> None:
        """A large tokenizer takes as long to parse as the weights take to read."""
        config = self._config
        code_hash()  # now: beside the tokenizer, each file that it reads would wait for the GIL
        with collector_paused(), ThreadPoolExecutor(1, "kvmem-tokenizer") as thread:
            tokenizer = thread.submit(_load_tokenizer, self.folder, config.trust_remote_code)
            self.weights = shared_weights(self.folder, config, self.backend, tokenizer.exception)
            if config.wire_weights:
                self.backend.wire(self.weights)
        self.tokenizer = tokenizer.result()

    def _layers(self, bits: int) -> LayerMap:
        return LayerMap(self._probe.caches, self.weights.dtype, bits, latent=self.route.latent)

    def _choose_route(self, heads: int) -> None:
        self.route = Route()
        for route in self._routes(self.spec(self._config.kv_bits)):
            if self._passes(route, heads):
                break
        else:
            raise UnsupportedModelError(f"with our cache, {self._failures[route]}")
        if route.shortcuts and route.mixed and self.backend.replays:
            replays = self._passes(replace(route, replays=True), heads)
            self.route = replace(route, replays=replays)
        if not route.paged_decode:
            log.warning(
                "%s does not fit the batched attention kernels, so its agents take turns and "
                "decode more slowly. They are cached and resume as usual.",
                self.name,
            )

    def _passes(self, route: Route, heads: int) -> bool:
        """Switch to a route, and return whether it passes the probe."""
        self.route = route

        def check() -> str:
            self._probe.check(self.network(self._config.kv_bits), heads)
            return "passed"

        try:
            self._memo(f"probe {route} {self._probe_key}", check)  # a failure is not remembered
        except Exception as error:
            log.debug("%s failed the probe", route, exc_info=True)
            self._failures[route] = summary(error)
        return route not in self._failures

    @functools.cached_property
    def _probe_key(self) -> str:
        """Name all that the probe's result depends on, so that a later start can skip it."""
        config = self._config
        files = folder_stamps(self.folder, config.adapter_path)
        code = code_hash(), mx.__version__, mlx_lm.__version__, self.backend.identity()
        return repr((files, self._probe.signature, config.kv_bits, code))

    def _routes(self, spec: CacheSpec) -> Iterator[Route]:
        """List the routes that might suit this model, fastest first."""
        routes = [Route(), Route(mixed=False)]
        if spec.groups and all(group.kv_heads == 1 for group in spec.groups):
            if self.backend.absorbs_chunks:
                routes.append(Route(latent=True))
            routes.append(Route(paged_prefill=False, mixed=False, latent=True))
        routes.append(Route(paged_decode=False, paged_prefill=False, mixed=False))
        for route in routes:
            if self.backend.has_shortcuts(route.mixed):
                yield replace(route, shortcuts=True)
            yield route


def _load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    end_tokens = utils.load_config(folder).get("eos_token_id")
    return utils.load_tokenizer(folder, {"trust_remote_code": trust_remote_code}, end_tokens)


def _context_length(settings: dict[str, Any]) -> int:
    length = next((settings[name] for name in _CONTEXT_NAMES if settings.get(name)), None)
    model_type = settings["model_type"]
    if not length and model_type in transformers.CONFIG_MAPPING:
        # A config may leave out what equals its class's default, as Gemma 3's does.
        defaults = transformers.CONFIG_MAPPING[model_type]().get_text_config()
        length = getattr(defaults, "max_position_embeddings", None)
    scaling = settings.get("rope_scaling") or {}
    if length and "yarn" in (scaling.get("type"), scaling.get("rope_type")):
        # Qwen's docs tell users to add YaRN scaling, and to leave the config's length as it is.
        original = scaling.get("original_max_position_embeddings") or 0
        length = max(length, original * scaling.get("factor", 1))
    return int(length or _DEFAULT_CONTEXT)
