"""The text half of SmolVLM and Idefics3. It is a Llama, but mlx-lm does not know their files."""

from typing import Any

import transformers
from mlx_lm.models import llama

MODEL_TYPES = ("idefics3", "smolvlm")


class ModelArgs:
    @staticmethod
    def from_dict(config: dict[str, Any]) -> Any:
        # A config may leave out what equals its class's default.
        text = transformers.LlamaConfig.from_dict(config["text_config"]).to_dict()
        text["rope_theta"] = text["rope_parameters"]["rope_theta"]
        text["rope_scaling"] = text["rope_parameters"]
        text["tie_word_embeddings"] = config.get("tie_word_embeddings", False)
        return llama.ModelArgs.from_dict(text)


class Model(llama.Model):
    def sanitize(self, weights: dict[str, Any]) -> dict[str, Any]:
        """Take the publisher's names or mlx-community's, and leave the tower's weights unread."""
        text = {}
        for name, array in weights.items():
            name = name.removeprefix("model.")
            if name.startswith(("vision_model.", "connector.")):
                continue
            name = name.removeprefix("text_model.").removeprefix("language_model.")
            text[name if name.startswith("lm_head.") else f"model.{name}"] = array
        return super().sanitize(text)
