"""Each family against transformers in float32, from an image's bytes to the logits."""

import functools
import json
import os
import shutil
import subprocess
import sys

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm import utils

from kvmem import Engine
from kvmem_core.bench.instruments import Instruments
from kvmem_core.model.model import Model
from kvmem_core.model.network import Route
from kvmem_core.model.weights import _classes
from tests import tiny
from tests.helpers import KERNELS, ROUNDING, inside, together
from tests.tiny import distributions, text
from tests.vision import reference
from tests.vision.families import KINDS, picture, user, write_settings
from tests.vision.pictures import tiles_run

pytestmark = pytest.mark.slow

WIDE = picture(96, 70, seed=1)
TALL = picture(61, 96, seed=2)
FIRST = user(text(30), WIDE, text(70, 1))
ANSWER = {"role": "assistant", "content": [{"type": "text", "text": "A map."}]}
CASES = {
    "one image": [FIRST],
    "follow-up": [FIRST, ANSWER, user(text(20, 2))],
    "second image": [FIRST, ANSWER, user(TALL, text(9, 3))],
    "other question": [user(text(30), WIDE, text(5, 4))],
    "two images": [user(TALL, WIDE, text(4, 5))],
    "text": [user(text(40, 6))],
}

ask = functools.partial(tiny.ask, reasoning=False)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A folder with each kind's model as transformers saves it, and with its results."""
    if not reference.TORCH.exists():
        required = os.environ.get("KVMEM_TEST_SERVICES")
        (pytest.fail if required else pytest.skip)("`python3 run slow` installs torch for this")
    root = tmp_path_factory.mktemp("published")
    for name, kind in KINDS.items():
        (write_settings(root / name, kind) / "cases.json").write_text(json.dumps(CASES))
    subprocess.run([sys.executable, "-P", reference.__file__, *root.iterdir()], check=True)
    return root


def distance(got, expected):
    """The worst token's error, relative to the spread of its logits."""
    return ((got - expected).std(-1) / expected.std(-1)).max()


def check(folder, case, reply):
    expected = np.load(folder / "expected.npz")
    assert reply.usage.prompt_tokens == len(expected[f"{case} prompt"])
    error = distance(distributions(reply)[: reference.REPLY_TOKENS], expected[case])
    print(f"{folder.name}, {case}: {error:.1e}")
    assert error < ROUNDING


def opened(folder, cache_dir, **options):
    engine = Engine(str(folder), cache_dir=cache_dir, kv_bits=16, **options)
    Instruments(engine).ignore_eos()
    return engine


def record_plans(engine):
    """A list that gains, for each step, each feed's start, length and placeholders."""
    plans = []

    def note(plan, _):
        feeds = plan.values()
        plans.append([(f.sequence.length, len(f.tokens), [*f.images]) for f in feeds])

    inside(engine, lambda core: core.observers).append(note)
    return plans


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("name", KINDS)
def test_cold_and_restored_and_in_a_batch(published, tmp_path, name, kernels):
    folder = published / name
    with opened(folder, tmp_path, kernels=kernels, prefill_chunk=64) as engine:
        plans = record_plans(engine)
        check(folder, "one image", ask(engine, CASES["one image"], agent="a"))
        runs = [image.placeholder for plan in plans for _, _, images in plan for image in images]
        assert runs[0].start < 64 < runs[0].end  # across a page, and a chunk if it may be cut

    with opened(folder, tmp_path, kernels=kernels) as engine:
        reply = ask(engine, CASES["follow-up"], agent="a")
        check(folder, "follow-up", reply)
        assert reply.usage.cached_tokens >= runs[-1].end
        assert tiles_run(engine) == 0
        check(folder, "second image", ask(engine, CASES["second image"], agent="a"))

        alone = ask(engine, CASES["text"], agent="b", max_tokens=48)
        plans = record_plans(engine)
        beside, two, other = together(
            engine,
            [
                functools.partial(ask, engine, CASES["text"], agent="c", max_tokens=48),
                functools.partial(ask, engine, CASES["two images"], agent="d"),
                functools.partial(ask, engine, CASES["other question"], agent="e"),
            ],
        )
        assert any(len(plan) > 1 and any(images for *_, images in plan) for plan in plans)
        check(folder, "two images", two)
        check(folder, "other question", other)
        check(folder, "text", beside)
        assert distance(distributions(beside), distributions(alone)) < ROUNDING


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "qwen3_vl"])
def test_over_dense_caches(published, tmp_path, name, monkeypatch):
    """This is the route of a model that fails the probe on every other."""
    dense = Route(paged_decode=False, paged_prefill=False, mixed=False)
    monkeypatch.setattr(Model, "_routes", lambda self, spec: [dense])
    with opened(published / name, tmp_path, prefill_chunk=64) as engine:
        check(published / name, "two images", ask(engine, CASES["two images"]))


def community_weights(folder):
    """Name and arrange the weights as mlx-community's files do."""
    text_model, config = utils.load_model(folder, get_model_classes=_classes)
    weights = dict(tree_flatten(text_model.parameters()))
    if "scale_factor" in config:  # SmolVLM
        weights = {f"language_model.{n.removeprefix('model.')}": w for n, w in weights.items()}
    for name, weight in mx.load(str(folder / "model.safetensors")).items():
        name = name.removeprefix("model.").replace("visual.", "vision_tower.")
        if name.startswith(("vision_", "connector.", "embed_vision.", "multi_modal_")):
            if config["model_type"] == "gemma3" and ".vision_model." not in name:
                name = name.replace("vision_tower.", "vision_tower.vision_model.")
            weights[name] = mx.moveaxis(weight, 1, -1) if weight.ndim > 3 else weight
    return weights


def copy_with(folder, to, weights, **settings):
    shutil.copytree(folder, to)
    mx.save_safetensors(str(to / "model.safetensors"), weights, {"format": "mlx"})
    config = json.loads((folder / "config.json").read_text())
    (to / "config.json").write_text(json.dumps(config | settings))
    return to


@pytest.mark.parametrize("name", KINDS)
def test_mlx_communitys_layout_plain_and_quantized(published, tmp_path, name):
    def reply_of(label, weights, **settings):
        folder = copy_with(published / name, tmp_path / label, weights, **settings)
        with opened(folder, tmp_path / "cache") as engine:
            return ask(engine, CASES["one image"])

    weights = community_weights(published / name)
    check(published / name, "one image", reply_of("plain", weights))

    packed = dict(weights)
    rounded = dict(weights)
    for key, weight in weights.items():
        layer = key.removesuffix(".weight")
        if layer != key and weight.ndim == 2 and weight.shape[1] % 32 == 0:
            codes, scales, biases = mx.quantize(weight, 32, 4)
            packed |= {key: codes, f"{layer}.scales": scales, f"{layer}.biases": biases}
            rounded[key] = mx.dequantize(codes, scales, biases, 32, 4)
    assert any("vision" in key and key.endswith(".scales") for key in packed)
    quantized = reply_of("packed", packed, quantization={"group_size": 32, "bits": 4})
    assert (
        distance(distributions(quantized), distributions(reply_of("rounded", rounded))) < ROUNDING
    )


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("name", ["gemma4_e", "gemma4_12b", "gemma3", "qwen3_vl"])
def test_weights_of_16_bits(published, tmp_path, name, kernels):
    weights = {n: w.astype(mx.bfloat16) for n, w in community_weights(published / name).items()}
    folder = copy_with(published / name, tmp_path / "model", weights)
    with opened(folder, tmp_path / "cache", kernels=kernels) as engine:
        got = distributions(ask(engine, CASES["other question"], max_tokens=1))
    expected = np.load(folder / "expected.npz")["other question"][:1]
    assert distance(got, expected) < 0.06
