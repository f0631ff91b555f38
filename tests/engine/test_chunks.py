"""A prefill that is cut short for the sake of other agents gives the same logits."""

import pytest

from kvmem import Engine
from tests.helpers import ROUNDING, follow_up, inside, record_batches, together
from tests.tiny import ask, conversation, text


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "qwen3_5"])
def test_short_chunks_across_a_page_give_stock_logits(tiny, stock, tmp_path, kind):
    options = {"kv_bits": 16, "prefill_chunk": 64, "speculate": False}
    with Engine(tiny(kind), cache_dir=tmp_path, **options) as engine:
        inside(engine, lambda core: setattr(core.scheduler, "long_context", 32))
        first = conversation(text(300), "hello")
        messages = follow_up(first, ask(engine, first, agent="long"), text(450, 1))
        talk = conversation("Be brief.", "hi")
        engine.flush()
        batches = record_batches(engine)
        _, reply = together(
            engine,
            [
                lambda: engine.chat(talk, agent="short", max_tokens=40, logit_bias={100: 100}),
                lambda: ask(engine, messages, agent="long"),
            ],
        )
        assert reply.usage.cached_tokens >= 300
        assert stock(tiny(kind)).error(messages, reply) < ROUNDING
    pieces = [count for batch in batches for start, count in batch if start >= 300 and count > 1]
    assert sum(count < 8 for count in pieces) > 30
