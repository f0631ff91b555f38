"""A trained mixture of experts keeps the fast route, and answers as mlx-lm does."""

import mlx.core as mx
import pytest

from kvmem import Engine
from kvmem_core.model.files import locate
from tests.helpers import inside
from tests.tiny import Stock

GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.mark.slow
def test_routing_does_not_fail_the_probe_and_the_reply_is_mlx_lms():
    folder = str(locate(GRANITE_MOE))
    system = {"role": "system", "content": "Be brief."}
    messages = [system, {"role": "user", "content": "What is the capital of France?"}]
    with Engine(folder, disk_budget=0, kv_bits=16) as engine:
        route = inside(engine, lambda core: core.model.route)
        fast = inside(engine, lambda core: core.model.backend.has_shortcuts(mixed=True))
        reply = engine.chat(messages, max_tokens=10, temperature=0, top_logprobs=1)
    assert route.mixed and route.shortcuts == fast
    assert "Paris" in reply.text

    stock = Stock(folder)
    stock.model.set_dtype(mx.float32)  # MLX's CPU build multiplies experts in float32 only
    expected = stock.distributions(messages, reply)
    for step, logprobs in zip(reply.logprobs, expected, strict=True):
        assert step.logprob == pytest.approx(logprobs[step.token_id], abs=0.1)
