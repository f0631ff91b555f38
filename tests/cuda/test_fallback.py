"""A launch that the device refuses costs speed, and no request."""

import functools

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn

from kvmem import Engine
from kvmem_core.backends.cuda import layers, paged
from tests.helpers import together
from tests.tiny import ask, conversation, text


def test_steps_that_our_kernels_cannot_launch_run_in_mlx(tiny, stock, monkeypatch, caplog):
    def refuse(*args, **options):
        raise RuntimeError("too many resources requested for launch")

    folder, prompt = tiny("qwen3", dtype="float16"), conversation(text(20), "so")
    with Engine(folder, disk_budget=0, kernels="cuda", kv_bits=16) as engine:
        monkeypatch.setattr(paged.PagedAttention, "table", refuse)
        reply = ask(engine, prompt)
    assert stock(folder).error(prompt, reply) < 0.005
    assert caplog.text.count("ran in MLX's slower ones: ") == 1


@pytest.mark.parametrize("channels", [4, 16, 20])
def test_narrow_rope_rotates_many_rows_as_mlx_does_on_the_cpu(device, channels):
    x = mx.random.normal((300, 4, 1, 32), key=mx.random.key(0))
    with mx.stream(mx.cpu):
        expected = np.array(nn.RoPE(channels)(x, offset=mx.arange(300)))
    rope = nn.RoPE(channels)
    layers.accelerate(rope, device)
    np.testing.assert_allclose(rope(x, offset=mx.arange(300)), expected, atol=1e-3)


@pytest.mark.skipif(not mx.cuda.is_available(), reason="the emulator refuses no launch")
def test_a_batch_that_cuda_refuses_does_not_fail_its_requests(tiny, stock, monkeypatch):
    monkeypatch.setattr("kvmem_core.backends.shared.rope._WIDE_ROPE", 0)  # so blocks get too deep
    folder = tiny("qwen2", dtype="float16", seed=3)
    prompts = [conversation(text(100, seed), "so") for seed in range(2)]
    with Engine(folder, disk_budget=0, kernels="cuda", kv_bits=16) as engine:
        replies = together(engine, [functools.partial(ask, engine, p) for p in prompts])
    assert max(map(stock(folder).error, prompts, replies)) < 0.005
