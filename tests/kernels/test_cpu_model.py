"""Accelerated models against stock mlx-lm, on tiny random ones of real architectures."""

import importlib
import sys

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tuner.utils import linear_to_lora_layers

pytest.importorskip("numba")
if sys.platform != "linux":
    pytest.skip("the CPU kernels are for Linux", allow_module_level=True)

from kvmem_core.backends.cpu import product, target
from kvmem_core.backends.cpu.host import HostArray
from kvmem_core.backends.cpu.layers import accelerate
from kvmem_core.backends.shared.rebind import rebind

TOKENS = mx.array([[3, 99, 14, 15, 92, 65, 35, 0, 79]])
COMMON = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 100,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
LONG = {"type": "longrope", "short_factor": [1.0] * 6, "long_factor": [1.5] * 6}
EXPERTS = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2}
DENSE = [
    ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8.0}, "mlp_bias": True}),
    ("llama", {"rope_traditional": True, "tie_word_embeddings": False}),
    ("qwen2", {"rope_scaling": YARN}),
    ("qwen3", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
    ("phi3", {"rope_scaling": LONG, "partial_rotary_factor": 0.75}),
    ("smollm3", {"no_rope_layer_interval": 2}),
    ("gemma3_text", {"sliding_window_pattern": 2}),
]
MOE = {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}
OTHERS = [
    ("qwen3_moe", {**EXPERTS, **MOE, "moe_intermediate_size": 64}),
    ("gpt_oss", {**EXPERTS, "sliding_window": 4}),
    ("gemma2", {}),
    ("seed_oss", {}),  # multiplies by the embedding's weight itself
]


@pytest.fixture(autouse=True)
def on_the_cpu():
    """On an NVIDIA GPU, MLX would compile each quantized product of the reference first."""
    with mx.stream(mx.cpu):
        yield


@pytest.fixture(autouse=True)
def unrounded_inputs(monkeypatch):
    """The bfloat16 dot product would hide small errors. It has its own test, as an operation."""
    monkeypatch.setattr(target, "BFLOAT_DOT", False)
    monkeypatch.setattr(product, "plan", product.ProductPlan)  # not one cached from before


def build(name, options, dtype=mx.bfloat16, bits=None, lora=False):
    mx.random.seed(0)
    code = importlib.import_module(f"mlx_lm.models.{name}")
    model = code.Model(code.ModelArgs.from_dict({"model_type": name, **COMMON, **options}))
    if bits:
        model.set_dtype(dtype)
        nn.quantize(model, 64 if bits == 4 else 32, bits)
    if lora:
        linear_to_lora_layers(model, 2, {"rank": 4, "scale": 2.0, "dropout": 0.0})

    def vary(x):  # norms start as ones, and biases and half of each adapter as zeros
        if x.dtype == mx.uint32:
            return x
        return (x + 0.05 * mx.random.normal(x.shape) if x.min() == x.max() else x).astype(dtype)

    model.update(tree_map(vary, model.parameters()))
    model.eval()
    return model


def stock(*args, **options):
    model = build(*args, **options)
    model.set_dtype(mx.float32)
    return model


def assert_close(got, expected):
    np.testing.assert_allclose(np.asarray(got), np.array(expected), atol=2e-4, rtol=2e-4)


def prefill_and_decode(model):
    cache = make_prompt_cache(model)
    return mx.concatenate(
        [model(TOKENS[:, :-1], cache=cache), model(TOKENS[:, -1:], cache=cache)], 1
    )


@pytest.mark.parametrize("name, options", DENSE + OTHERS)
def test_mlx_arrays_and_stock_caches_give_stock_logits(name, options):
    model = build(name, options)
    accelerate(model)
    assert_close(prefill_and_decode(model), prefill_and_decode(stock(name, options)))


class RowCache:
    """Holds nothing, and gives each row a position of its own."""

    offset = mx.array([5, 0, 700, 6, 7, 8, 90, 1, 2], mx.int32)

    def make_mask(self, *args, **options):
        return None

    def update_and_fetch(self, keys, values):
        return keys, values


def mix(queries, keys, values, **_):
    """In attention's place: it depends on both rotations, and takes either kind of array."""
    heads = [0, 0, 1, 1]
    return queries * keys[:, heads] + values[:, heads] + queries


@pytest.mark.parametrize("name, options", DENSE + OTHERS[:1])
def test_host_arrays_give_stock_logits(name, options):
    model, reference = build(name, options), stock(name, options)
    fast = accelerate(model)
    fast.shortcuts = True
    logits = model(TOKENS)
    assert isinstance(logits, HostArray)
    assert_close(logits, reference(TOKENS))

    for module in model.modules() + reference.modules():
        if "q_proj" in module or "qkv_proj" in module:
            rebind(module, scaled_dot_product_attention=mix)
    expected = reference(TOKENS.T, cache=[RowCache()] * 2)
    np.testing.assert_allclose(
        np.asarray(model(TOKENS.T, cache=[RowCache()] * 2)), expected, atol=2e-3
    )
    fast.shortcuts = False
    assert isinstance(model(TOKENS.T, cache=[RowCache()] * 2), mx.array)


@pytest.mark.parametrize("name, options", [DENSE[0], OTHERS[0]])
@pytest.mark.parametrize(
    "bits, lora", [(4, False), (8, False), (6, False), (4, True), (None, True)]
)
def test_quantized_weights_and_adapters(name, options, bits, lora):
    model = build(name, options, bits=bits, lora=lora)
    size = sum(array.nbytes for _, array in tree_flatten(model.parameters()))
    fast = accelerate(model)
    moved = [
        m for part in model.modules() if "_weights" in vars(part) for m in part._weights.matrices
    ]
    held = sum(x.nbytes for x in moved + [array for _, array in tree_flatten(model.parameters())])
    assert size <= held < 1.2 * size  # the vocabulary is padded to a whole panel
    expected = stock(name, options, bits=bits, lora=lora)(TOKENS)
    assert_close(model(TOKENS), expected)
    fast.shortcuts = True
    assert_close(model(TOKENS), expected)


def test_another_model_is_untouched():
    other = build(*OTHERS[0], bits=4)
    classes, logits = [type(module) for module in other.modules()], other(TOKENS)
    mx.eval(logits)
    accelerate(build(*OTHERS[0])).shortcuts = True
    assert [type(module) for module in other.modules()] == classes
    assert mx.array_equal(other(TOKENS), logits)
    assert other(TOKENS).dtype == mx.bfloat16


def test_a_moved_weight_can_be_read_and_replaced():
    model = build(*DENSE[0])
    layer = model.layers[0].mlp.up_proj
    weight = layer.weight
    accelerate(model)
    assert "weight" not in layer
    assert mx.array_equal(layer.weight, weight)
    layer.weight = mx.zeros_like(weight)
    assert_close(layer(mx.ones(64)), layer.bias.astype(mx.float32))
