"""Which models load, by which path, and whose caches they may read."""

import gc
import json
import shutil
import weakref
from pathlib import Path

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm import utils
from mlx_lm.models import llama
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tuner.utils import linear_to_lora_layers

from kvmem import ContextLengthError, Engine, UnsupportedModelError
from kvmem_core.backends.portable import batched, codec
from kvmem_core.backends.portable.group import _Pass
from kvmem_core.model import probe
from tests.helpers import KERNELS, ROUNDING, inside
from tests.tiny import Stock, ask, build, conversation, text

MESSAGES = conversation(text(150), "hello")


def turn(folder, cache_dir, **options):
    with Engine(folder, cache_dir=cache_dir, **options) as engine:
        return ask(engine, MESSAGES, agent="a")


def test_unknown_models(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    broken = Path(shutil.copytree(tiny(), tmp_path / "broken"))
    (broken / "model.safetensors").write_bytes(b"not weights")
    novel = Path(shutil.copytree(tiny(), tmp_path / "novel"))
    (novel / "config.json").write_text('{"model_type": "not_yet_invented"}')
    for model, cause in [
        ("nobody/no-such-model", "nobody/no-such-model"),
        ("/no/such/folder", "there is no folder"),
        (tmp_path, "no config.json"),
        (broken / "config.json", "is a file"),
        (broken, "cannot load"),
        (novel, "not_yet_invented"),
        (None, "hub id or a folder"),
    ]:
        with pytest.raises(UnsupportedModelError, match=cause):
            Engine(model, disk_budget=0)


def test_a_cache_kind_that_we_cannot_store_is_refused(tmp_path):
    extra = {"attention_chunk_size": 32, "interleave_moe_layer_step": 9, "use_qk_norm": False}
    extra |= {"attention_bias": False, "intermediate_size_mlp": 64, "rope_scaling": None}
    folder = build(
        tmp_path, "llama4", num_hidden_layers=4, num_experts_per_tok=1, num_local_experts=2, **extra
    )
    with pytest.raises(UnsupportedModelError, match="ChunkedKVCache"):
        Engine(folder, disk_budget=0)


@pytest.mark.parametrize(
    "architecture, changes",
    [("gemma2", {}), ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}})],
)
def test_the_slow_path_is_announced_and_right(tmp_path, caplog, architecture, changes):
    folder = build(tmp_path / "model", architecture, **changes)
    reply = turn(folder, tmp_path / "cache", kv_bits=16, kernels="portable")
    assert "decode more slowly" in caplog.text
    assert Stock(folder).error(MESSAGES, reply) < ROUNDING


def test_the_probe_catches_kernels_that_are_wrong(tiny, stock, tmp_path, monkeypatch, caplog):
    attend, fetch = _Pass.attend, _Pass.fetch
    monkeypatch.setattr(_Pass, "attend", lambda self, n, q, scale, s: attend(self, n, q, scale / 2))
    reply = turn(tiny(), tmp_path, kv_bits=16, kernels="portable")
    assert "decode more slowly" in caplog.text
    assert stock(tiny()).error(MESSAGES, reply) < ROUNDING
    monkeypatch.setattr(_Pass, "fetch", lambda *args: [x[:, ::-1] for x in fetch(*args)])
    with pytest.raises(UnsupportedModelError, match="differ from mlx-lm"):
        Engine(tiny(), disk_budget=0, kernels="portable")


@pytest.mark.skipif("cpu" not in KERNELS, reason="only these round keys that mlx-lm keeps exact")
def test_the_probe_allows_for_a_model_that_amplifies_rounding(tiny, monkeypatch, caplog):
    from kvmem_core.backends.cpu.group import _Pass

    folder = tiny(dtype="bfloat16")
    monkeypatch.setattr(probe, "_TOLERANCE", 0)
    Engine(folder, disk_budget=0, kernels="cpu").close()
    assert not caplog.text
    attend = _Pass.attend
    monkeypatch.setattr(_Pass, "attend", lambda self, n, q, k, s: attend(self, n, q, k * 0.9, s))
    Engine(folder, disk_budget=0, kernels="cpu").close()
    assert "decode more slowly" in caplog.text


@pytest.mark.parametrize("kernels", KERNELS)
def test_closing_frees_the_weights_at_once(tmp_path, kernels):
    gc.disable()
    try:
        own = build(tmp_path / "model")  # whose weights no other engine shares
        with Engine(own, cache_dir=tmp_path / "cache", kernels=kernels) as engine:
            ask(engine, MESSAGES)
            layer = inside(
                engine, lambda core: weakref.ref(core.model.weights.module.layers[0].mlp.up_proj)
            )
        assert layer() is None
    finally:
        gc.enable()


def test_mlx_lm_is_left_as_it_was(tiny, tmp_path):
    before = dict(vars(llama)), dict(vars(llama.Attention))
    turn(tiny(), tmp_path)
    assert (dict(vars(llama)), dict(vars(llama.Attention))) == before


def test_a_copy_of_the_model_hits_and_any_change_misses(tiny, tmp_path):
    cache, copy = tmp_path / "cache", Path(shutil.copytree(tiny(), tmp_path / "copy"))
    turn(tiny(), cache)
    assert turn(copy, cache).cache.source == "disk"
    # One weight, in place: the size and the probe's result stay as they were.
    weights = bytearray((copy / "model.safetensors").read_bytes())
    weights[-4] ^= 1
    (copy / "model.safetensors").write_bytes(weights)
    for reply in [turn(copy, cache), turn(tiny(), cache, kv_bits=8), turn(tiny(seed=1), cache)]:
        assert (reply.cache.match, reply.usage.cached_tokens) == ("miss", 0)
        assert "model changed" in reply.cache.reason
    assert turn(tiny(), cache).cache.source == "disk"


def test_new_arithmetic_in_mlx_lm_is_a_miss(tiny, tmp_path, monkeypatch):
    turn(tiny(), tmp_path, kernels="portable")
    assert turn(tiny(), tmp_path, kernels=KERNELS[-1]).cache.source == "disk"
    monkeypatch.setattr(llama, "swiglu", lambda gate, x: gate * x)
    assert turn(tiny(), tmp_path, kernels="portable").cache.match == "miss"


@pytest.mark.parametrize("kernels", KERNELS)
def test_a_lora_adapter_applies_and_enters_the_tag(tiny, tmp_path, kernels):
    model, _ = utils.load(tiny())
    settings = {"num_layers": 2, "lora_parameters": {"rank": 4, "scale": 2.0, "dropout": 0.0}}
    linear_to_lora_layers(model, 2, settings["lora_parameters"])
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    shapes = {name: w.shape for name, w in tree_flatten(model.parameters()) if "lora" in name}
    options = {"kv_bits": 16, "kernels": kernels}
    turn(tiny(), tmp_path / "cache", **options)
    for _ in range(2):  # retrained in place
        weights = {name: mx.random.normal(shape) / 10 for name, shape in shapes.items()}
        mx.save_safetensors(str(adapter / "adapters.safetensors"), weights)
        reply = turn(tiny(), tmp_path / "cache", adapter_path=adapter, **options)
        assert reply.cache.match == "miss"
        assert Stock(tiny(), adapter_path=str(adapter)).error(MESSAGES, reply) < ROUNDING
    with pytest.raises(UnsupportedModelError, match="not a LoRA adapter"):
        Engine(tiny(), disk_budget=0, adapter_path=tmp_path)


def test_the_probe_reads_packed_pages(tiny, stock, tmp_path, monkeypatch, caplog):
    products, pack = batched._products, codec.pack
    swapped = lambda shape, fields, *rest: products(shape, fields[3:] + fields[:3], *rest)  # noqa: E731
    monkeypatch.setattr(batched, "_products", swapped)
    monkeypatch.setattr(batched, "compiled", batched.compiled.__wrapped__)
    reply = turn(tiny(), tmp_path, kv_bits=8, kernels="portable")
    assert "decode more slowly" in caplog.text
    assert stock(tiny()).error(MESSAGES, reply) < 0.03
    monkeypatch.setattr(codec, "pack", lambda spec, x: pack(spec, [x[0], x[1] * 1.1]))
    with pytest.raises(UnsupportedModelError, match="packed pages is off by"):
        Engine(tiny(), disk_budget=0, kernels="portable")


@pytest.mark.parametrize(
    "architecture, expected", [("gemma3", 131072), ("gemma3_text", 131072), ("gemma2", 8192)]
)
def test_a_length_that_the_config_leaves_out_is_its_class_default(
    tiny, tmp_path, architecture, expected
):
    folder = Path(shutil.copytree(tiny(architecture), tmp_path / "model"))
    config = json.loads((folder / "config.json").read_text())
    del config.get("text_config", config)["max_position_embeddings"]
    (folder / "config.json").write_text(json.dumps(config))
    with Engine(folder, disk_budget=0) as engine:
        assert engine.context_length == expected


def test_the_context_length_option_wins(tiny):
    with Engine(tiny(), disk_budget=0, context_length=100) as engine:
        assert engine.context_length == 100
        with pytest.raises(ContextLengthError):
            ask(engine, MESSAGES)


def save_shards(folder, weights):
    """Write weights as two shards, and return the index that names them."""
    index = {name: f"model-{at % 2}-of-2.safetensors" for at, name in enumerate(weights)}
    for shard in set(index.values()):
        mx.save_safetensors(
            str(folder / shard), {n: weights[n] for n in index if index[n] == shard}
        )
    return index


@pytest.mark.parametrize("indexed", ["one file", "shards"])
def test_weights_that_the_index_does_not_name_are_neither_loaded_nor_hashed(
    tiny, stock, tmp_path, indexed
):
    folder = Path(shutil.copytree(tiny(), tmp_path / "model [copy]"))
    right, stray = (mx.load(f"{each}/model.safetensors") for each in (tiny(), tiny(seed=1)))
    index = dict.fromkeys(right, "model.safetensors")
    if indexed == "shards":
        index = save_shards(folder, right)
        (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    turn(folder, tmp_path / "cache", kv_bits=16)

    if indexed == "shards":
        mx.save_safetensors(str(folder / "model.safetensors"), stray)
    else:
        save_shards(folder, stray)
    reply = turn(folder, tmp_path / "cache", kv_bits=16)
    assert reply.cache.source == "disk"
    assert stock(tiny()).error(MESSAGES, reply) < ROUNDING


def test_weights_that_no_index_sorts_out_are_refused(tiny, tmp_path):
    folder = Path(shutil.copytree(tiny(), tmp_path / "model"))
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "model-before-conversion.safetensors"}}))
    Engine(folder, disk_budget=0).close()

    shards = save_shards(folder, mx.load(f"{tiny(seed=1)}/model.safetensors"))
    with pytest.raises(UnsupportedModelError, match=r"model\.safetensors both hold"):
        Engine(folder, disk_budget=0)
    index.write_text(json.dumps({"weight_map": shards}))
    (folder / "model-1-of-2.safetensors").unlink()
    with pytest.raises(UnsupportedModelError, match=r"model-1-of-2\.safetensors is missing"):
        Engine(folder, disk_budget=0)


def test_a_mask_wider_than_its_cache_holds_in_every_chunk_and_decode(tmp_path):
    folder = build(tmp_path, "plamo3", sliding_window=24, sliding_window_pattern=2)
    with Engine(folder, disk_budget=0, kv_bits=16, prefill_chunk=64) as engine:
        reply = ask(engine, MESSAGES, max_tokens=8)
    assert Stock(folder).error(MESSAGES, reply) < 1e-4


class Decoding(Stock):
    """mlx-lm, fed one token at a time."""

    def logits(self, tokens):
        caches = make_prompt_cache(self.model)
        steps = mx.split(tokens, tokens.shape[1], axis=1)
        return mx.concatenate([self.model(step, cache=caches) for step in steps], axis=1)


@pytest.mark.parametrize("chunk", [64, 256])
def test_a_rope_that_scales_with_the_length_ignores_the_chunks(tmp_path, chunk):
    scaling = {"type": "dynamic", "factor": 4.0}
    folder = build(tmp_path, rope_scaling=scaling, max_position_embeddings=50)
    options = {"kv_bits": 16, "prefill_chunk": chunk, "context_length": 400}
    with Engine(folder, disk_budget=0, **options) as engine:
        reply = ask(engine, MESSAGES)
    assert Decoding(folder).error(MESSAGES, reply) < 1e-4
    assert Stock(folder).error(MESSAGES, reply) > 0.01  # in one pass
