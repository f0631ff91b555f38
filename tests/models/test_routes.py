"""Models as people download them keep the CPU's fast route, and `doctor` names any that do not."""

import functools

import mlx.core as mx
import pytest

from kvmem import Engine
from tests.helpers import KERNELS, follow_up, inside, record_batches, together
from tests.tiny import SPARSE, Stock, ask, conversation, text

pytestmark = pytest.mark.skipif("cpu" not in KERNELS, reason="needs the CPU kernels")


def slow_paths(engine):
    lines = inside(engine, lambda core: core.model.slow_paths())
    return [line for line in lines if "a tape cannot follow" not in line]


@pytest.mark.parametrize("architecture", SPARSE)
def test_a_mixture_of_experts_in_4_bits_takes_the_fast_route(tiny, architecture):
    folder = tiny(architecture, dtype="bfloat16", bits=4, **SPARSE[architecture])
    with Engine(folder, disk_budget=0) as engine:
        assert slow_paths(engine) == []


@pytest.mark.parametrize("architecture", SPARSE)
def test_each_token_gets_its_own_experts(tiny, tmp_path, architecture):
    """In float32, since rounding would tip some token to another expert."""
    folder = tiny(architecture, bits=8, **SPARSE[architecture])
    prompts, stock = [conversation(text(150), "so"), conversation("", "hi")], Stock(folder)
    for _ in ("cold", "restarted"):
        with Engine(folder, cache_dir=tmp_path, kv_bits=16, prefill_chunk=64) as engine:
            batches = record_batches(engine)
            calls = [functools.partial(ask, engine, p, max_tokens=8) for p in prompts]
            replies = together(engine, calls)
            assert slow_paths(engine) == [] and max(map(len, batches)) == 2
        assert max(map(stock.error, prompts, replies)) < 1e-4
        prompts = [follow_up(p, reply, "and?") for p, reply in zip(prompts, replies, strict=True)]
    assert replies[0].cache.source == "disk"


@pytest.mark.parametrize("architecture", ["deepseek_v3", "glm4_moe_lite"])
def test_a_latent_prefill_runs_no_product_in_mlx(tiny, monkeypatch, architecture):
    with Engine(tiny(architecture, dtype="bfloat16", bits=4), disk_budget=0) as engine:
        monkeypatch.setattr(mx, "quantized_matmul", None)
        assert ask(engine, conversation(text(300), "so")).usage.completion_tokens == 3


def test_a_fast_route_that_fails_the_probe_is_named_with_its_cause(tiny, stock, monkeypatch):
    from kvmem_core.backends.cpu import elementwise

    relu2 = elementwise.relu2
    wrong = lambda x: relu2(x) * (1 if isinstance(x, mx.array) else 9)  # noqa: E731
    monkeypatch.setattr(elementwise, "relu2", wrong)
    folder, prompt = tiny("nemotron_h", **SPARSE["nemotron_h"]), conversation(text(20), "so")
    with Engine(folder, disk_budget=0) as engine:
        reply, (cause, _) = ask(engine, prompt), slow_paths(engine)
    assert "recurrent layers" in cause and "differ from mlx-lm's" in cause
    assert stock(folder).error(prompt, reply) < 0.02
