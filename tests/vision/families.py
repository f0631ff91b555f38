"""Each family that sees, at a tiny size, in files like those that its publisher ships."""

import base64
import copy
import io
import json
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import numpy as np
import transformers
from mlx.utils import tree_flatten
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from kvmem_core.model.weights import _classes
from kvmem_core.vision import gemma4, qwen
from tests.chat.families import TEMPLATES
from tests.tiny import VOCABULARY


class Kind(NamedTuple):
    template: str
    controls: list[
        str
    ]  # its control tokens, which take the ids from 258 on. The first ends a reply.
    names: dict[str, str]  # the tokenizer's names for some of them
    processor: dict
    config: dict


_TEXT = json.loads("""{
    "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "head_dim": 64,
    "num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-6, "pad_token_id": 0,
    "bos_token_id": 1, "eos_token_id": 258, "max_position_embeddings": 8192}""")
_TEXT["vocab_size"] = VOCABULARY
_VISION = json.loads("""{
    "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2,
    "patch_size": 4}""")
_CENTRED = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_EXPERTS = json.loads("""{
    "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96,
    "shared_expert_intermediate_size": 64, "decoder_sparse_step": 1, "mlp_only_layers": [],
    "norm_topk_prob": true}""")


def _smolvlm(model_type, template, tile, tiles, fold):
    places = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    controls = ["<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"]
    sizes = {"size": {"longest_edge": tile * tiles}, "max_image_size": {"longest_edge": tile}}
    config = {
        "model_type": model_type,
        "image_token_id": 259,
        "pad_token_id": 0,
        "scale_factor": fold,
        "tie_word_embeddings": False,
        "text_config": _TEXT | {"model_type": "llama", "rope_theta": 100000},
        "vision_config": _VISION | {"image_size": tile},
    }
    return Kind(template, [*controls, "<|im_start|>", *places], {}, _CENTRED | sizes, config)


def _qwen(model_type, template, text, taps, tied=False):
    controls = ["<|im_end|>", "<|image_pad|>", "<|video_pad|>", "<|vision_start|>"]
    controls += ["<|vision_end|>", "<|im_start|>"]
    processor = {"patch_size": 4, "size": {"shortest_edge": 1024, "longest_edge": 1 << 24}}
    text = text | {"model_type": f"{model_type}_text"}
    vision = json.loads("""{
        "depth": 3, "hidden_size": 64, "intermediate_size": 96, "num_heads": 2, "patch_size": 4,
        "out_hidden_size": 64, "num_position_embeddings": 49}""")
    config = {
        "model_type": model_type,
        "image_token_id": 259,
        "video_token_id": 260,
        "vision_start_token_id": 261,
        "vision_end_token_id": 262,
        "tie_word_embeddings": tied,
        "text_config": _TEXT | text | ({"tie_word_embeddings": True} if tied else {}),
        "vision_config": vision | {"model_type": model_type, "deepstack_visual_indexes": taps},
    }
    return Kind(template, controls, {}, _CENTRED | processor, config)


def _gemma3():
    names = {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"}
    text = {"sliding_window": 48, "sliding_window_pattern": 2, "query_pre_attn_scalar": 64}
    text["model_type"] = "gemma3_text"
    text["rope_scaling"] = {"factor": 8.0, "rope_type": "linear"}
    config = {
        "model_type": "gemma3",
        "boi_token_index": 259,
        "eoi_token_index": 260,
        "image_token_index": 261,
        "mm_tokens_per_image": 81,
        "vocab_size": VOCABULARY,
        "text_config": _TEXT | text,
        "vision_config": _VISION | {"image_size": 72, "vision_use_head": False},
    }
    controls = ["<end_of_turn>", *names.values(), "<start_of_turn>"]
    return Kind("gemma3", controls, names, {"size": {"height": 72, "width": 72}}, config)


def _gemma4(text, vision, model_type="gemma4"):
    names = {"boi": "<|image>", "eoi": "<image|>", "image": "<|image|>"}
    names |= {"boa": "<|audio>", "eoa": "<audio|>", "audio": "<|audio|>"}
    text = text | json.loads("""{
        "sliding_window": 48, "global_head_dim": 128, "final_logit_softcapping": 30.0,
        "use_double_wide_mlp": false, "tie_word_embeddings": true}""")
    text["model_type"] = f"{model_type}_text"
    text["layer_types"] = ["sliding_attention", "full_attention"] * 2
    vision = vision | {"num_key_value_heads": 2, "head_dim": 24, "position_embedding_size": 420}
    config = {
        "model_type": model_type,
        "boi_token_id": 259,
        "eoi_token_id": 260,
        "image_token_id": 261,
        "vocab_size": VOCABULARY,
        "text_config": _TEXT | text | {"vocab_size_per_layer_input": VOCABULARY},
        "vision_config": _VISION | vision | {"patch_size": 2},
    }
    controls = ["<turn|>", *names.values(), "<|turn>", "<|channel>", "<channel|>", "<|video|>"]
    return Kind("gemma4", controls, names, {"patch_size": 2, "max_soft_tokens": 140}, config)


_QWEN3_5 = json.loads("""{
    "head_dim": 256, "full_attention_interval": 2, "linear_num_value_heads": 2,
    "linear_num_key_heads": 1, "linear_key_head_dim": 32, "linear_value_head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000, "mrope_interleaved": true,
        "mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}}""")
_QWEN3_VL = json.loads("""{
    "head_dim": 128, "rope_theta": 10000, "rope_scaling": {"rope_type": "default",
        "mrope_interleaved": true, "mrope_section": [24, 20, 20]}}""")
_LARGE_GEMMA = json.loads("""{
    "hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "attention_k_eq_v": true,
    "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision",
    "enable_moe_block": true, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 96}""")

KINDS = {
    "smolvlm": _smolvlm("idefics3", "smolvlm", tile=48, tiles=2, fold=2),
    "smolvlm2": _smolvlm("smolvlm", "smolvlm_v2", tile=110, tiles=1, fold=3),  # 27.5 patches
    "qwen3_5": _qwen("qwen3_5", "qwen3_5_nothink", _QWEN3_5, [], tied=True),
    "qwen3_6_moe": _qwen("qwen3_5_moe", "qwen3_6", _QWEN3_5 | _EXPERTS, []),
    "gemma4_e": _gemma4(
        {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2},
        {"use_clipped_linears": True},
    ),
    "gemma4": _gemma4(_LARGE_GEMMA, {"standardize": True}),
    "gemma4_12b": _gemma4(
        _LARGE_GEMMA | {"enable_moe_block": False},
        {"mm_embed_dim": 96, "output_proj_dims": 96},
        "gemma4_unified",
    ),
    "gemma3": _gemma3(),
    "qwen3_vl": _qwen("qwen3_vl", "qwen3_vl", _QWEN3_VL, [0, 1]),
    "qwen3_vl_moe": _qwen("qwen3_vl_moe", "qwen3_vl", _QWEN3_VL | _EXPERTS, [0, 2]),
}


def write_settings(folder, kind):
    """Write all of a model but its weights. Its tokens are bytes, and runs of newlines."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ", "ĊĊĊ"]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("Ċ", "Ċ"), ("ĊĊ", "Ċ")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*kind.controls, "<bos>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<bos>",
        "eos_token": kind.controls[0],
        "extra_special_tokens": {f"{name}_token": token for name, token in kind.names.items()},
        "chat_template": (TEMPLATES / f"{kind.template}.jinja").read_text(),
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "preprocessor_config.json").write_text(json.dumps(kind.processor))
    (folder / "config.json").write_text(json.dumps(kind.config))
    return folder


def tower_weights(config):
    """Random weights for a tower of Qwen or Gemma 4, as mlx-community names them."""
    module = qwen if config["model_type"].startswith("qwen") else gemma4
    settings = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))
    weights = tree_flatten(module._Tower(settings).parameters())
    return {f"vision_tower.{name}": weight for name, weight in weights}


def build(folder, name, tower=True):
    """Write a model of Qwen or Gemma 4 without torch, and return its folder as a string."""
    config = copy.deepcopy(KINDS[name].config)
    model_class, args_class = _classes(config)
    mx.random.seed(0)
    weights = dict(tree_flatten(model_class(args_class.from_dict(config)).parameters()))
    weights |= tower_weights(KINDS[name].config) if tower else {}
    mx.save_safetensors(str(write_settings(folder, KINDS[name]) / "model.safetensors"), weights)
    return str(folder)


def picture(width, height, seed=0):
    """Return an image block, of blotches of colour."""
    colours = np.random.default_rng(seed).integers(0, 256, (9, 11, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(colours).resize((width, height)).save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def user(*parts):
    blocks = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": "user", "content": blocks}
