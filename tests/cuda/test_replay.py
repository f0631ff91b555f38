"""Replayed steps give mlx-lm's logits, and code that cannot be replayed is not."""

import functools

import mlx.core as mx
import numpy as np
import pytest

from kvmem import Engine
from kvmem_core.backends.cuda import matmul
from kvmem_core.backends.cuda.replay import program, replayer
from kvmem_core.backends.cuda.replay.recording import Frame
from kvmem_core.backends.cuda.replay.replayer import GraphReplayer
from kvmem_core.backends.cuda.replay.table import JobQueue
from kvmem_core.backends.cuda.replay.trace import trace
from kvmem_core.engine import speculation
from tests.helpers import check, follow_up, inside, together
from tests.tiny import Stock, ask, conversation, distributions, text

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def exact_stock(folder):
    """In float32 on the CPU, where MLX needs no compiling for quantized weights."""
    stock = Stock(folder)
    stock.model.set_dtype(mx.float32)
    return stock


@pytest.mark.parametrize(
    "architecture, options",
    [
        ("qwen3", {"bits": 4}),
        ("qwen3_5", {}),
        slow("llama", {"tie_word_embeddings": True}),
        slow("qwen2", {"bits": 8}),
        slow("phi3", {}),
        slow("gemma3_text", {}),
        slow("gemma4", {}),
        slow("lfm2", {}),
        slow("ministral3", {}),
        slow("qwen3_moe", {"bits": 4}),
        slow("gpt_oss", {"bits": 4}),
        slow("qwen3_next", {"bits": 4}),
        slow("granitemoehybrid", {"bits": 4}),
        slow("nemotron_h", {}),
        slow("glm4_moe", {"bits": 4}),
    ],
    ids=str,
)
def test_a_batch_drafts_and_a_restart(tiny, tmp_path, monkeypatch, architecture, options):
    costs = [1.0] * len(speculation.WIDTHS)
    monkeypatch.setattr(speculation.StepCosts, "relative", lambda self, shape: costs)
    folder = tiny(architecture, dtype="float16", **options)
    prompts = [conversation(text(length, length), "so") for length in (26, 50)]
    start = functools.partial(Engine, folder, cache_dir=tmp_path, kernels="cuda", kv_bits=16)
    sampled = {"max_tokens": 12, "temperature": 1, "seed": 1}
    sampled["logit_bias"] = dict.fromkeys(range(64, 90), 30)  # letters, which a history keeps
    with start() as engine:
        assert inside(engine, lambda core: core.model.slow_paths()) == []
        calls = [
            functools.partial(ask, engine, p, agent=p[0]["content"], **sampled) for p in prompts
        ]
        replies = together(engine, calls)
        replies.append(calls[0]())  # which drafts from the first
        assert replies[2].usage.accepted_tokens
        assert len(inside(engine, lambda core: core.runner.network.replayer._graphs)) > 2
        check(engine)
    prompts += [prompts[0], follow_up(prompts[0], replies[2], "and?")]
    with start() as engine:
        replies.append(ask(engine, prompts[3], agent=prompts[0][0]["content"]))
    assert replies[3].cache.source == "disk"
    stock = exact_stock(folder)
    with mx.stream(mx.cpu):
        assert max(map(stock.error, prompts, replies)) < 0.02


@pytest.mark.parametrize("architecture", [slow("qwen3"), slow("qwen3_next")])
def test_chunks_of_near_lengths_share_one_graph(tiny, architecture):
    folder = tiny(architecture, dtype="float16", bits=4)
    prompts = [conversation(text(length, length), "so") for length in (40, 43)]
    with Engine(folder, disk_budget=0, kernels="cuda", kv_bits=16, speculate=False) as engine:
        replies = [ask(engine, prompt, max_tokens=2) for prompt in prompts]
        graphs = inside(engine, lambda core: list(core.runner.network.replayer._graphs))
    long = [frame.rows for frame in graphs if frame.rows > 16]
    assert long in ([64], [96])  # a hybrid stops at the page's end, for a checkpoint
    with mx.stream(mx.cpu):
        assert max(map(exact_stock(folder).error, prompts, replies)) < 0.02


def test_a_request_traces_nothing_and_seals_its_pages_between_replays(tiny, tmp_path, monkeypatch):
    folder, prompt = tiny("qwen3", dtype="float16"), conversation(text(140, 1), "so")
    start = functools.partial(Engine, folder, cache_dir=tmp_path, kernels="cuda", speculate=False)
    start().close()  # so that the next start skips the probe, which would trace
    started, launch = [], JobQueue.start
    monkeypatch.setattr(JobQueue, "start", lambda *a: started.append(a[1].name) or launch(*a))
    with start() as engine:
        monkeypatch.setattr(replayer, "trace", None)
        reply = ask(engine, prompt, max_tokens=2)
    assert any("seal" in name for name in started)
    with mx.stream(mx.cpu):
        assert exact_stock(folder).error(prompt, reply) < 0.06  # the second token reads 4-bit pages


def test_a_graph_outlives_a_resize_of_the_pools(tiny):
    prompt, folder = conversation(text(140, 1), "so"), tiny("qwen3", dtype="float16")

    def move_pools(core):
        for pool in core.pages.pools:
            pool.resize(pool.capacity + 3)
        return set(core.runner.network.replayer._graphs)

    with Engine(folder, disk_budget=0, kernels="cuda", speculate=False) as engine:
        ask(engine, prompt, max_tokens=1)
        before = ask(engine, prompt, max_tokens=3)
        graphs = inside(engine, move_pools)
        after = ask(engine, prompt, max_tokens=3)
        assert graphs and inside(engine, move_pools) == graphs
    np.testing.assert_array_equal(distributions(after), distributions(before))


@pytest.mark.parametrize(
    "code",
    [
        lambda x: x + x[:1],
        lambda x: x - x.mean(axis=0),
        lambda x: x * mx.arange(len(x))[:, None],
        lambda x: mx.concatenate([x[1:], x[:1]]),
        lambda x: x[::-1],
        lambda x: x.T.reshape(x.shape),
        lambda x: mx.cumsum(x, axis=1),
    ],
)
def test_code_that_mixes_tokens_or_is_unknown_is_refused(device, code):
    def run(tokens, positions, recorder):
        return code(tokens * mx.array(np.arange(10, dtype=np.float32)))

    with pytest.raises(TypeError, match=r"mixes the tokens|uses MLX's Scan"):
        program.Program(device, trace(run))


def test_a_norm_and_what_follows_it_are_one_kernel(device):
    weight = mx.array(np.linspace(1, 2, 64, dtype=np.float32))

    def run(tokens, positions, recorder):
        x = mx.fast.rms_norm((tokens * weight).reshape(-1, 2, 1, 32), weight[:32], 1e-6)
        x = mx.fast.rope(x, 16, traditional=True, base=100.0, scale=1.0, offset=positions)
        return x.reshape(len(x), -1)

    assert len(program.Program(device, trace(run)).launches(Frame(3, ()))) == 1


def test_a_wrong_replay_fails_the_probe_and_the_replies_are_right(tiny, monkeypatch):
    from kvmem_core.backends.cuda.replay import fuse

    monkeypatch.setitem(fuse._FORMULAS, "Sigmoid", "-4 * {}")
    folder, prompt = tiny("qwen3", dtype="float16", bits=4), conversation(text(20), "so")
    with Engine(folder, disk_budget=0, kernels="cuda") as engine:
        reply = ask(engine, prompt)
        [line] = inside(engine, lambda core: core.model.slow_paths())
    assert "differ from mlx-lm's" in line
    with mx.stream(mx.cpu):
        assert exact_stock(folder).error(prompt, reply) < 0.02


@pytest.mark.slow
def test_a_wrong_product_for_chunks_fails_the_probe(tiny, monkeypatch):
    def too_few_tokens(*args):
        right = command(*args)
        *outputs, tokens, inputs = right.scalars
        return right._replace(scalars=[*outputs, min(tokens, 16), inputs])

    command = matmul.command
    monkeypatch.setattr(GraphReplayer, "takes_chunks", True)
    folder = tiny("qwen3", dtype="float16", bits=4)
    with Engine(folder, disk_budget=0, kernels="cuda") as engine:
        assert inside(engine, lambda core: core.model.route.replays)
    monkeypatch.setattr(matmul, "command", too_few_tokens)
    with Engine(folder, disk_budget=0, kernels="cuda") as engine:
        assert not inside(engine, lambda core: core.model.route.replays)
