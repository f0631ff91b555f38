"""Model tags: which caches were computed by the same arithmetic."""

import contextlib
import hashlib
import json
from dataclasses import dataclass

import numpy as np

from kvmem_core.errors import DamageError
from kvmem_core.store.text_files import MODELS, TextFiles, seal, unseal

# Relative. Rounding in 16 bits stays well below this; another formula lands far above it.
PROBE_TOLERANCE = 0.05


@dataclass(frozen=True)
class ModelRecord:
    name: str
    base: str  # a hash of the weights, the config, the tokenizer and the codec
    probe: list[float]  # a sample of the logits for a fixed input

    def agrees_with(self, other: "ModelRecord") -> bool:
        if self.base != other.base or len(self.probe) != len(other.probe):
            return False
        gap = np.linalg.norm(np.subtract(self.probe, other.probe))
        return bool(gap <= PROBE_TOLERANCE * np.linalg.norm(self.probe))

    @property
    def own_tag(self) -> str:
        return hashlib.sha256(json.dumps([self.base, self.probe]).encode()).hexdigest()[:32]


def agreeing_tags(files: TextFiles, model: ModelRecord) -> list[str]:
    tags = (path.removeprefix(f"{MODELS}/") for path in files.sizes(MODELS))
    known = {tag: read(files, tag) for tag in tags if "." not in tag}
    return [tag for tag, other in known.items() if other and other.agrees_with(model)]


def read(files: TextFiles, tag: str) -> ModelRecord | None:
    with contextlib.suppress(DamageError):
        return ModelRecord(**unseal(files.read(f"{MODELS}/{tag}")))
    return None


def register(files: TextFiles, tag: str, model: ModelRecord) -> None:
    if not read(files, tag):
        files.write(f"{MODELS}/{tag}", seal(vars(model)))
