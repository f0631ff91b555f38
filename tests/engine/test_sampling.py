import mlx.core as mx
import numpy as np
import pytest

from kvmem_core.model import sampling
from kvmem_core.options import Options

CHANCES = np.array([0.05, 0.5, 0.15, 0.3], np.float32)


@pytest.fixture(params=["cpu", "metal"], autouse=True)
def library(request, monkeypatch):
    """Both the NumPy code and the MLX code, wherever the test runs."""
    monkeypatch.setattr(sampling.device, "kind", lambda: request.param)


def draw(samplers, mask=None, logits=None):
    rows = np.tile(np.log(CHANCES) if logits is None else logits, (len(samplers), 1))
    drawn = sampling.Draw(mx.array(rows), [sampling.Row(*row, mask) for row in enumerate(samplers)])
    return list(map(drawn.wait().take, range(len(samplers))))


@pytest.mark.parametrize(
    "options, mask, expected",
    [
        ({}, None, CHANCES),
        ({"temperature": 0.5}, None, CHANCES**2),
        ({"temperature": 0}, None, [0, 1, 0, 0]),
        ({"top_k": 3}, None, [0, 0.5, 0.15, 0.3]),
        ({"top_p": 0.7}, None, [0, 0.5, 0, 0.3]),
        ({"top_p": 0}, None, [0, 1, 0, 0]),
        ({"min_p": 0.2}, None, [0, 0.5, 0.15, 0.3]),
        ({"logit_bias": {0: np.log(4), 1: -100}}, None, [0.2, 0, 0.15, 0.3]),
        ({"logit_bias": {0: 100, 1: -100}}, np.array([False, True, False, False]), [0, 1, 0, 0]),
        ({"top_k": 2}, np.array([True, False, True, True]), [0, 0, 0.15, 0.3]),
    ],
)
def test_tokens_come_with_their_probabilities(options, mask, expected):
    options = {"temperature": 1} | options
    samplers = [sampling.Sampler(Options(**options, seed=seed)) for seed in range(2000)]
    seen = np.bincount([s.token for s in draw(samplers, mask)], minlength=4) / 2000
    np.testing.assert_allclose(seen, np.divide(expected, sum(expected)), atol=0.035)
    assert not seen[np.equal(expected, 0)].any()


def test_penalties_move_on_and_logprobs_stay_the_models_own():
    sampler = sampling.Sampler(Options(temperature=0, presence_penalty=2, top_logprobs=2))
    samples = [draw([sampler])[0] for _ in range(3)]
    assert [sample.token for sample in samples] == [1, 3, 2]
    assert samples[2].logprob.logprob == pytest.approx(np.log(0.15))
    assert samples[2].logprob.top == pytest.approx({1: np.log(0.5), 3: np.log(0.3)})


def test_repetition_penalty_scales_the_prompts_and_the_replys_tokens_in_its_own_row():
    def tokens(logits):
        penalised = sampling.Sampler(Options(temperature=0, repetition_penalty=2), prompt=[0, 0])
        samplers = [penalised, sampling.Sampler(Options(temperature=0), prompt=[0])]
        steps = [draw(samplers, logits=np.array(logits, np.float32)) for _ in range(3)]
        return [[step[row].token for step in steps] for row in range(2)]

    assert tokens([4, 3, 2.5, 1.9]) == [[1, 2, 0], [0, 0, 0]]  # a positive logit is divided
    assert tokens([-1, -1.2, -1.5, -2.1]) == [[1, 2, 0], [0, 0, 0]]  # a negative one multiplied


def test_a_kept_bias_never_outlives_its_mask_or_hides_a_penalty():
    def fixed(*allowed):
        mask = np.isin(np.arange(4), allowed)
        mask.flags.writeable = False
        return mask

    low, high, changing = fixed(0, 2), fixed(0, 3), np.ones(4, bool)
    sampler = sampling.Sampler(Options(temperature=0, logit_bias={0: 0.1}))
    masks = (low, low, high, None, low, changing)
    assert [draw([sampler], mask)[0].token for mask in masks] == [2, 2, 3, 1, 2, 1]
    changing[1] = False
    assert draw([sampler], changing)[0].token == 3
    sampler = sampling.Sampler(Options(temperature=0, presence_penalty=2))
    assert [draw([sampler], low)[0].token for _ in range(2)] == [2, 0]


@pytest.mark.parametrize("value, finite", [(np.nan, False), (np.inf, False), (-np.inf, True)])
def test_broken_logits_are_noticed(value, finite):
    logits = np.array([0, value, 1, 2], np.float32)
    assert draw([sampling.Sampler(Options())], logits=logits)[0].finite == finite
