"""A taped decode gives the bits of an untaped one, and code that peeks is never taped."""

import functools
import shutil
import tempfile
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from kvmem import Engine
from tests.helpers import KERNELS, inside, together
from tests.tiny import ask, conversation, distributions, text

pytestmark = pytest.mark.skipif("cpu" not in KERNELS, reason="needs the CPU kernels")

PROMPTS = [conversation(text(50 + 200 * n, n), "go on") for n in range(3)]


def talk(folder, taped, change=None):
    """Three replies of unequal length, which cross pages. Also the batch sizes with a tape."""
    # A copy, since engines on the same files share the module that `change` alters.
    with (
        tempfile.TemporaryDirectory() as own,
        Engine(
            shutil.copytree(folder, Path(own, "model")), disk_budget=0, speculate=False
        ) as engine,
    ):
        network = inside(engine, lambda core: core.runner.network)
        replayer = network.replayer
        network.replayer = replayer if taped else None
        if change:
            change(network._weights.module)
        calls = [
            functools.partial(ask, engine, messages, max_tokens=count, temperature=1, seed=2)
            for messages, count in zip(PROMPTS, (70, 9, 20), strict=True)
        ]
        logits = np.concatenate(list(map(distributions, together(engine, calls))))
        return logits, {
            rows for rows, tape in replayer._tapes.items() if tape
        } if replayer else set()


@pytest.mark.parametrize(
    "architecture, options, sizes",
    [
        ("llama", {"dtype": "bfloat16"}, {1, 2, 3}),
        ("llama", {"dtype": "bfloat16", "bits": 4}, {1, 2, 3}),
        ("qwen2", {}, {1, 2, 3}),
        ("qwen3", {}, {1, 2, 3}),
        ("gemma3_text", {}, {1, 2, 3}),
        ("phi3", {}, {1, 2, 3}),
        ("qwen3_5", {}, {1, 2, 3}),
        ("lfm2", {}, {1, 2, 3}),
        ("granitemoehybrid", {"num_local_experts": 0}, {1, 2, 3}),
        ("nemotron_h", {}, {1, 2, 3}),
        ("qwen3_moe", {}, set()),
    ],
)
def test_a_tape_changes_no_bit(tiny, architecture, options, sizes):
    folder = tiny(architecture, **options)
    logits, taped = talk(folder, taped=True)
    assert taped == sizes
    np.testing.assert_array_equal(logits, talk(folder, taped=False)[0])


@pytest.mark.parametrize(
    "factor",
    [
        lambda x, cache: 2.0 if np.array(cache.offset).max() > 100 else 1.0,
        lambda x, cache: 2.0 if mx.all(mx.array(cache.offset == 110)) else 1.0,
        lambda x, cache: 2.0 if x[0, 0, 0] > 0 else 1.0,
        lambda x, cache: float(np.asarray(x).std()),
    ],
    ids=["a late position", "one position", "a value", "all values"],
)
def test_code_that_looks_at_a_step_is_not_taped(tiny, factor):
    def change(model):
        block = model.layers[0]
        stock = type(block)

        def call(self, x, mask, cache):
            return stock.__call__(self, x * factor(x, cache), mask, cache)

        block.__class__ = type("Peeking", (stock,), {"__call__": call})

    assert talk(tiny(), taped=True, change=change)[1] == set()
