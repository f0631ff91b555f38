"""Which models see. A family's code is imported only at the first image."""

import importlib
from pathlib import Path
from typing import Any

from kvmem_core.vision.family import Family

# The module and the class for each `model_type`.
_FAMILIES = {
    "gemma3": ("gemma3", "Gemma3"),
    "gemma4": ("gemma4", "Gemma4"),
    "gemma4_unified": ("gemma4_unified", "Gemma4Unified"),
    "idefics3": ("smolvlm", "SmolVLM"),
    "qwen3_5": ("qwen", "Qwen"),
    "qwen3_5_moe": ("qwen", "Qwen"),
    "qwen3_vl": ("qwen", "Qwen"),
    "qwen3_vl_moe": ("qwen", "Qwen"),
    "smolvlm": ("smolvlm", "SmolVLM"),
}


def has_tower(config: dict[str, Any]) -> bool:
    """Whether a model was made to see, whether or not kvmem can run its tower."""
    return bool(config.get("vision_config"))


def is_supported(config: dict[str, Any]) -> bool:
    return has_tower(config) and config.get("model_type") in _FAMILIES


def load_family(folder: Path, config: dict[str, Any]) -> Family:
    module, name = _FAMILIES[config["model_type"]]
    family = getattr(importlib.import_module(f"kvmem_core.vision.{module}"), name)
    return family(folder, config)
