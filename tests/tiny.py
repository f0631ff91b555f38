"""Real architectures at a tiny size, with random weights and one token for each byte."""

import copy
import json
import random
import string
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm import utils
from mlx_lm.models import cache
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY = 320
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# The reply follows a think block that the history does not show, so it has to be prefilled again.
THINKING = CHATML.replace("assistant\n", "assistant\n(hm)")

BASE = json.loads("""{
    "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 64,
    "num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-5, "rope_theta": 10000,
    "max_position_embeddings": 8192, "tie_word_embeddings": false}""")
_EXPERTS = json.loads("""{
    "num_experts": 4, "num_local_experts": 4, "n_routed_experts": 4, "num_experts_per_tok": 4,
    "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64, "n_shared_experts": 1,
    "decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": true}""")
_LATENT = _EXPERTS | json.loads("""{
    "kv_lora_rank": 64, "q_lora_rank": 64, "qk_rope_head_dim": 32, "qk_nope_head_dim": 64,
    "v_head_dim": 64, "num_key_value_heads": 4, "first_k_dense_replace": 1}""")
_DELTA = json.loads("""{
    "linear_num_value_heads": 2, "linear_num_key_heads": 1, "linear_key_head_dim": 32,
    "linear_value_head_dim": 32, "linear_conv_kernel_dim": 4, "full_attention_interval": 2,
    "partial_rotary_factor": 0.25}""")
_GEMMA = {"sliding_window": 32, "sliding_window_pattern": 2, "query_pre_attn_scalar": 64}
_YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 2048}
_POSITION_SCALING = json.loads("""{
    "rope_theta": 10000, "llama_4_scaling_beta": 0.3, "original_max_position_embeddings": 32}""")
_MAMBA = json.loads("""{
    "mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 32, "mamba_d_conv": 4,
    "mamba_n_groups": 1, "mamba_proj_bias": false, "mamba_conv_bias": true}""")

ARCHITECTURES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": _EXPERTS,
    "phi3": {"hidden_size": 192, "num_attention_heads": 2},  # heads of 96, which need padding
    "gemma3_text": _GEMMA,
    "gemma3": _GEMMA,
    "gemma4": _GEMMA
    | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 128}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2}
    | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY},
    "gemma3n": _GEMMA
    | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "rope_local_base_freq": 10000}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2, "laurel_rank": 16}
    | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY}
    | {"activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0], "final_logit_softcapping": 30.0}
    | {"altup_num_inputs": 2, "altup_coef_clip": 120.0, "altup_correct_scale": True}
    | {"altup_active_idx": 0},
    "gpt_oss": _EXPERTS | {"sliding_window": 32},
    "deepseek_v2": _LATENT
    | {"qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128, "rope_scaling": _YARN},
    "deepseek_v3": _LATENT,
    "glm4_moe_lite": _LATENT,
    "qwen3_5": _DELTA,
    "qwen3_next": _DELTA | _EXPERTS,
    "lfm2": {"layer_types": ["conv", "full_attention"], "norm_eps": 1e-5, "conv_bias": False}
    | {"conv_L_cache": 3, "block_dim": 64, "block_multiple_of": 64}
    | {"block_ffn_dim_multiplier": 1, "block_auto_adjust_ff_dim": False},
    "granitemoehybrid": _EXPERTS
    | _MAMBA
    | {"layer_types": ["mamba", "attention"], "attention_bias": False}
    | {"embedding_multiplier": 1, "attention_multiplier": 0.25, "logits_scaling": 1}
    | {"residual_multiplier": 1, "shared_intermediate_size": 64},
    "nemotron_h": json.loads("""{
        "hybrid_override_pattern": ["M", "*", "-"], "num_hidden_layers": 3, "mamba_num_heads": 4,
        "mamba_head_dim": 32, "ssm_state_size": 32, "conv_kernel": 4, "n_groups": 2,
        "attention_bias": false, "mamba_proj_bias": false, "mlp_bias": false, "use_bias": false,
        "use_conv_bias": true, "layer_norm_epsilon": 1e-5}"""),
    "glm4_moe": _EXPERTS
    | json.loads("""{
        "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0, "first_k_dense_replace": 1,
        "rope_scaling": null, "use_qk_norm": true, "attention_bias": true,
        "partial_rotary_factor": 0.5}"""),
    "ministral3": {"rope_parameters": _POSITION_SCALING},
    "gemma2": {},
}
# Those above use all their experts, so that no rounding changes a choice. These use two of eight.
_TWO_OF_EIGHT = json.loads("""{
    "num_experts": 8, "num_local_experts": 8, "n_routed_experts": 8, "num_experts_per_tok": 2,
    "moe_intermediate_size": 64, "n_shared_experts": 1, "norm_topk_prob": true}""")
_OWN_SETTINGS = json.loads("""{
    "qwen3_moe": {}, "qwen3_next": {}, "gpt_oss": {}, "glm4_moe": {}, "glm4_moe_lite": {},
    "deepseek_v3": {"n_group": 2, "topk_group": 1},
    "gemma4": {"enable_moe_block": true, "top_k_experts": 2},
    "minimax": {"shared_intermediate_size": 64, "rotary_dim": 32},
    "ernie4_5_moe": {"use_bias": false, "moe_num_experts": 8, "moe_k": 2},
    "nemotron_h": {"hybrid_override_pattern": "M*E", "moe_shared_expert_intermediate_size": 64,
        "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5}}""")
SPARSE = {name: _TWO_OF_EIGHT | own for name, own in _OWN_SETTINGS.items()}
_WRAPPED = ("gemma3", "gemma3n", "gemma4", "qwen3_5", "llama4")


def build(folder, model_type="llama", *, dtype="float32", seed=0, bits=None, **changes):
    """Write a model into `folder`, and return the folder's path as a string."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    write_tokenizer(folder, changes.pop("chat_template", CHATML))
    top = {"model_type": model_type, "vocab_size": VOCABULARY}
    config = BASE | ARCHITECTURES.get(model_type, {}) | top | changes
    if model_type in _WRAPPED:
        config = top | {"text_config": config | {"model_type": f"{model_type}_text"}}
    model_class, args_class = utils._get_classes(config)
    mx.random.seed(seed)
    model = model_class(args_class.from_dict(copy.deepcopy(config)))
    # Sharper attention than the default gives, so that a wrong key or position shows.
    louder = ("q_proj.weight", "k_proj.weight", "o_proj.weight", "qkv_proj.weight")
    weights = tree_flatten(model.parameters())
    model.load_weights([(n, w * 2 if n.endswith(louder) else w) for n, w in weights])
    # Some routers start as zeros, which would send every token to the same experts.
    blank = [(n, w.shape) for n, w in weights if n.endswith("gate.weight") and not w.any()]
    model.load_weights([(n, mx.random.normal(shape) / 8) for n, shape in blank], strict=False)
    if model_type.startswith(("gemma3n", "gemma4")):  # no attention scale; training puts one here
        model.load_weights([(n, w / 8) for n, w in weights if "k_norm" in n], strict=False)
    elif model_type.startswith("gemma"):  # its norms scale by 1 + weight
        model.load_weights([(n, w * 0) for n, w in weights if "norm" in n], strict=False)
    model.set_dtype(getattr(mx, dtype))
    if bits:
        model, config = utils.quantize_model(model, config, 64, bits)
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def write_tokenizer(folder, chat_template=CHATML):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: id for id, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    settings["chat_template"] = chat_template
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def text(length, seed=0):
    """Exactly `length` tokens."""
    return "".join(random.Random(seed).choices(string.ascii_lowercase, k=length))


def conversation(system, *turns):
    roles = ("user", "assistant")
    rest = [{"role": roles[index % 2], "content": turn} for index, turn in enumerate(turns)]
    return [{"role": "system", "content": system}, *rest]


def ask(engine, messages, **options):
    """A short greedy reply, with the whole distribution of each token."""
    defaults = {"max_tokens": 3, "temperature": 0, "top_logprobs": VOCABULARY}
    return engine.chat(messages, **defaults | options)


def distributions(reply):
    return np.array([[step.top[id] for id in range(len(step.top))] for step in reply.logprobs])


class Stock:
    """mlx-lm as it comes, in one pass from an empty cache."""

    def __init__(self, folder, **options):
        self.model, self.tokenizer = utils.load(folder, **options)

    def logits(self, tokens):
        # Without a cache, Gemma 3n's layers would not share their keys.
        return self.model(tokens, cache=cache.make_prompt_cache(self.model))

    def distributions(self, messages, reply):
        prompt = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        assert len(prompt) == reply.usage.prompt_tokens
        tokens = prompt + [step.token_id for step in reply.logprobs[:-1]]
        logits = self.logits(mx.array([tokens]))[0, len(prompt) - 1 :].astype(mx.float32)
        return np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))

    def error(self, messages, reply):
        """The worst token's distance from the stock logits, relative to their spread."""
        expected = self.distributions(messages, reply)
        return float(((distributions(reply) - expected).std(-1) / expected.std(-1)).max())


class Packing(Stock):
    """mlx-lm over a cache that loses what 4-bit pages lose, for a prefill in chunks of one page."""

    def __init__(self, folder, latent):
        super().__init__(folder)
        self._latent = latent

    def logits(self, tokens):
        caches = [
            c if isinstance(c, cache.ArraysCache) else _PackingCache(self._latent)
            for c in cache.make_prompt_cache(self.model)
        ]
        pages = range(0, tokens.shape[1], 64)
        return mx.concatenate([self.model(tokens[:, n : n + 64], cache=caches) for n in pages], 1)


class _PackingCache(cache.KVCache):
    def __init__(self, latent):
        super().__init__()
        self._latent = latent

    def update_and_fetch(self, keys, values):
        if self.offset > 64:  # the first page stays exact
            page = ..., slice(self.offset - 64, self.offset), slice(None)
            self.keys[page] = _on_grid(self.keys[page], axis=-2)
            groups = mx.split(self.values[page], [*range(64, values.shape[-1], 64)], axis=-1)
            groups = [_on_grid(group, axis=-2 if self._latent else -1) for group in groups]
            self.values[page] = mx.concatenate(groups, axis=-1)
        return super().update_and_fetch(_rounded(keys), _rounded(values))


def _rounded(x):
    """To the dtype of a page, which is bfloat16 for a float32 model."""
    return x.astype(mx.bfloat16).astype(x.dtype) if x.dtype == mx.float32 else x


def _on_grid(x, axis):
    low = x.min(axis, keepdims=True)
    step = _rounded((x.max(axis, keepdims=True) - low) / 15)
    return low + step * mx.clip(mx.round((x - low) / step), 0, 15)
