"""Layers that read other layers' keys do not run for the tokens of a prefill."""

import io

import mlx.core as mx
import pytest
from mlx import nn
from mlx_lm.models.cache import make_prompt_cache

from kvmem import Engine
from tests.helpers import KERNELS, ROUNDING, inside
from tests.tiny import Stock, ask, conversation, text

# Gemma 4 E2B's plan: 35 layers, of which every fifth is global and the last 20 share keys.
E2B = {"num_hidden_layers": 35, "num_kv_shared_layers": 20}
E2B["layer_types"] = (*["sliding_attention"] * 4, "full_attention") * 7


def test_a_prefill_does_no_more_products_than_mlx_lm(tiny, monkeypatch):
    def counted(layer, x):
        long_products.append(x.size > x.shape[-1])
        return mx.stop_gradient(multiply(layer, x))  # which marks it in a graph

    long_products, multiply = [], nn.Linear.__call__
    monkeypatch.setattr(nn.Linear, "__call__", counted)
    folder, messages = tiny("gemma4", **E2B), conversation(text(50), "so")
    with Engine(folder, disk_budget=0, kernels="portable", kv_bits=16) as engine:
        long_products.clear()
        reply = ask(engine, messages, max_tokens=1)
        ours = sum(long_products)
    # mlx-lm evaluates only the caches of a prefill, so count the products that they depend on.
    stock = Stock(folder)
    caches, graph = make_prompt_cache(stock.model), io.StringIO()
    stock.model(mx.ones((1, reply.usage.prompt_tokens - 1), mx.int32), cache=caches)
    mx.export_to_dot(graph, *(array for cache in caches for array in cache.state[:2]))
    theirs = graph.getvalue().count('"StopGradient"')
    assert theirs <= ours <= 1.1 * theirs
    assert stock.error(messages, reply) < ROUNDING


def test_weights_that_the_model_replaces_at_each_call_stay_evaluated(tiny):
    def operations(core):
        graph = io.StringIO()
        mx.export_to_dot(graph, core.model.weights.module.layers[-1].altup.correction_coefs.weight)
        return graph.getvalue().count("shape=rectangle")

    with Engine(tiny("gemma3n"), disk_budget=0, kernels="portable") as engine:
        engine.prime(conversation(text(20), "so"), agent="a")  # no result needs the last layer
        assert inside(engine, operations) == 0


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("architecture", ["gemma4", "gemma3n"])
def test_a_prompt_of_several_long_chunks_is_right(tiny, stock, architecture, kernels):
    folder, messages = tiny(architecture), conversation(text(200), "so")
    with Engine(folder, disk_budget=0, kernels=kernels, kv_bits=16, prefill_chunk=128) as engine:
        assert stock(folder).error(messages, ask(engine, messages)) < ROUNDING
