"""Write a well-known model's architecture with random weights, for timing without a download.

    python -m benchmarks.shapes llama-3.1-8b FOLDER [--bits 4]

Speed and memory depend on the shapes alone. The tokenizer is borrowed from a small model.
"""

import argparse
import copy
import json
import shutil
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm import utils

from kvmem_core.cli.common import CPU_MODEL
from kvmem_core.model.files import locate

SHAPES: dict[str, dict[str, Any]] = {
    "llama-3.1-8b": json.loads("""{
        "model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
        "vocab_size": 128256, "rms_norm_eps": 1e-5, "rope_theta": 500000.0,
        "max_position_embeddings": 131072, "tie_word_embeddings": false,
        "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0,
            "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}}"""),
    "qwen3-4b": json.loads("""{
        "model_type": "qwen3", "hidden_size": 2560, "intermediate_size": 9728, "head_dim": 128,
        "num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8,
        "vocab_size": 151936, "rms_norm_eps": 1e-6, "rope_theta": 5000000.0,
        "max_position_embeddings": 262144, "tie_word_embeddings": true}"""),
    "qwen3.5-4b": json.loads("""{"model_type": "qwen3_5", "text_config": {
        "model_type": "qwen3_5_text", "hidden_size": 2560, "intermediate_size": 9216,
        "num_hidden_layers": 32, "num_attention_heads": 16, "num_key_value_heads": 4,
        "head_dim": 256, "linear_num_value_heads": 32, "linear_num_key_heads": 16,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128, "vocab_size": 248320,
        "max_position_embeddings": 262144, "tie_word_embeddings": true}}"""),
    # A third of its 48 layers.
    "qwen3-30b-a3b-16": json.loads("""{
        "model_type": "qwen3_moe", "hidden_size": 2048, "intermediate_size": 6144, "head_dim": 128,
        "num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 4,
        "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
        "decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": true,
        "vocab_size": 151936, "rms_norm_eps": 1e-6, "rope_theta": 10000000.0,
        "max_position_embeddings": 262144, "tie_word_embeddings": false}"""),
    "gpt-oss-20b": json.loads("""{
        "model_type": "gpt_oss", "hidden_size": 2880, "intermediate_size": 2880, "head_dim": 64,
        "num_hidden_layers": 24, "num_attention_heads": 64, "num_key_value_heads": 8,
        "num_local_experts": 32, "num_experts_per_tok": 4, "sliding_window": 128,
        "vocab_size": 201088, "max_position_embeddings": 131072, "rope_theta": 150000,
        "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0,
            "original_max_position_embeddings": 4096}}"""),
    # Five of Nemotron 3 Nano's 52 layers, and three of GLM-4.7-Flash's 47, for a CPU.
    "nemotron-3-nano-5": json.loads("""{
        "model_type": "nemotron_h", "hidden_size": 2688, "intermediate_size": 1856, "head_dim": 128,
        "num_hidden_layers": 5, "hybrid_override_pattern": "MEM*E", "num_attention_heads": 32,
        "num_key_value_heads": 2, "mamba_num_heads": 64, "mamba_head_dim": 64, "n_groups": 8,
        "ssm_state_size": 128, "conv_kernel": 4, "n_routed_experts": 128, "n_shared_experts": 1,
        "num_experts_per_tok": 6, "moe_intermediate_size": 1856, "n_group": 1, "topk_group": 1,
        "moe_shared_expert_intermediate_size": 3712, "routed_scaling_factor": 2.5,
        "norm_topk_prob": true, "attention_bias": false, "mamba_proj_bias": false,
        "mlp_bias": false, "use_bias": false, "use_conv_bias": true, "layer_norm_epsilon": 1e-5,
        "vocab_size": 131072, "max_position_embeddings": 262144}"""),
    "glm-4.7-flash-3": {"model_type": "glm4_moe_lite", "num_hidden_layers": 3},
    # Three models of about 0.6B for a CPU: dense, with the gated delta rule, and with Mamba-2.
    "small-dense": json.loads("""{
        "model_type": "qwen3", "hidden_size": 1024, "intermediate_size": 4864, "head_dim": 128,
        "num_hidden_layers": 24, "num_attention_heads": 16, "num_key_value_heads": 4,
        "vocab_size": 49152, "rms_norm_eps": 1e-6, "rope_theta": 1000000.0,
        "max_position_embeddings": 32768, "tie_word_embeddings": true}"""),
    "small-delta": json.loads("""{"model_type": "qwen3_5", "text_config": {
        "model_type": "qwen3_5_text", "hidden_size": 1024, "intermediate_size": 3584,
        "num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2,
        "head_dim": 256, "linear_num_value_heads": 16, "linear_num_key_heads": 16,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128, "vocab_size": 49152,
        "max_position_embeddings": 32768, "tie_word_embeddings": true}}"""),
    "small-mamba": json.loads("""{
        "model_type": "granitemoehybrid", "hidden_size": 1024, "intermediate_size": 4608,
        "num_hidden_layers": 24, "num_attention_heads": 16, "num_key_value_heads": 4,
        "mamba_n_heads": 32, "mamba_d_head": 64, "mamba_d_state": 128, "mamba_d_conv": 4,
        "mamba_n_groups": 1, "mamba_proj_bias": false, "mamba_conv_bias": true,
        "attention_bias": false, "embedding_multiplier": 12, "attention_multiplier": 0.015625,
        "logits_scaling": 6, "residual_multiplier": 0.22, "position_embedding_type": "nope",
        "vocab_size": 49152, "rms_norm_eps": 1e-5, "max_position_embeddings": 32768}""")
    | {"layer_types": (["mamba"] * 7 + ["attention"]) * 3},
    "gemma-3-12b": json.loads("""{
        "model_type": "gemma3_text", "hidden_size": 3840, "intermediate_size": 15360,
        "num_hidden_layers": 48, "num_attention_heads": 16, "num_key_value_heads": 8,
        "head_dim": 256, "vocab_size": 262208, "sliding_window": 1024,
        "sliding_window_pattern": 6, "max_position_embeddings": 131072,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0}}"""),
    "deepseek-v2-lite": json.loads("""{
        "model_type": "deepseek_v2", "hidden_size": 2048, "intermediate_size": 10944,
        "moe_intermediate_size": 1408, "num_hidden_layers": 27, "num_attention_heads": 16,
        "num_key_value_heads": 16, "n_shared_experts": 2, "n_routed_experts": 64,
        "num_experts_per_tok": 6, "first_k_dense_replace": 1, "topk_method": "greedy",
        "kv_lora_rank": 512, "q_lora_rank": null, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "qk_nope_head_dim": 128, "vocab_size": 102400, "max_position_embeddings": 163840,
        "rope_scaling": {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096,
            "beta_fast": 32, "beta_slow": 1, "mscale": 0.707, "mscale_all_dim": 0.707}}"""),
}


def build(config: dict[str, Any], bits: int | None) -> tuple[Any, dict[str, Any]]:
    model_class, args_class = utils._get_classes(config)
    mx.set_cache_limit(1 << 30)
    mx.random.seed(0)
    model = model_class(args_class.from_dict(copy.deepcopy(config)))
    for module in model.modules():
        if type(module).__name__ == "MoEGate":
            # These start as zeros, which would send every token to the same experts.
            module.weight = mx.random.normal(module.weight.shape, scale=0.02)
    model.set_dtype(mx.bfloat16)
    if bits:
        model, config = utils.quantize_model(model, config, 64, bits)
    for _, weight in tree_flatten(model.parameters()):
        mx.eval(weight)  # one at a time, since each is drawn in float32
    return model, config


def write(config: dict[str, Any], folder: Path, tokenizer: str, bits: int | None = None) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for path in [*locate(tokenizer).glob("tokenizer*.json"), *locate(tokenizer).glob("*.jinja")]:
        shutil.copyfile(path, folder / path.name)
    model, config = build(config, bits)
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))
    (folder / "config.json").write_text(json.dumps(config))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--bits", type=int)
    parser.add_argument("--tokenizer", default=CPU_MODEL)
    args = parser.parse_args()
    write(SHAPES[args.shape], args.folder, args.tokenizer, args.bits)


if __name__ == "__main__":
    main()
