"""What a release has stored must open, whole, in every later one.

Never regenerate a folder in `released/`. A new format adds its own: run this file as a module.
"""

import shutil
from pathlib import Path

import pytest

from kvmem import Engine
from kvmem_core.store.files import FORMAT_VERSION
from tests.tiny import Stock, ask, build, conversation, text

RELEASED = Path(__file__).parent / "released"
SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
SMALL |= {"num_key_value_heads": 1, "head_dim": 16, "tie_word_embeddings": True, "block_dim": 32}
KINDS = ["gemma3_text", "lfm2"]  # between them, every kind of entry
FIRST = conversation(text(200), "hello")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("release", [f"format-{n + 1}" for n in range(FORMAT_VERSION)])
def test_a_released_store_and_export_still_hit(tmp_path, release, kind):
    folder = Path(shutil.copytree(RELEASED / release, tmp_path / "copy"))
    model, messages = str(folder / kind), conversation(text(200), "hello", "fine", "more")
    with Engine(model, cache_dir=folder / "cache") as engine:
        assert engine.agents.get(kind).pinned
        engine.agents.import_(folder / f"{kind}.safetensors", id="imported")
        for agent in (kind, "imported"):
            reply = ask(engine, messages, agent=agent)
            assert (reply.cache.source, reply.cache.match) == ("disk", "extend")
            assert reply.usage.cached_tokens == engine.count_tokens(FIRST) - len("assistant\n") - 1
            assert Stock(model).error(messages, reply) < 0.1  # its chunks were not of one page


if __name__ == "__main__":
    import os

    (RELEASED / f"format-{FORMAT_VERSION}").mkdir(parents=True)
    os.chdir(RELEASED / f"format-{FORMAT_VERSION}")
    for kind in KINDS:
        with Engine(build(kind, kind, **SMALL), cache_dir="cache") as engine:
            engine.prime(FIRST, agent=kind)
            engine.agents.pin(kind)
            engine.agents.export(kind, f"{kind}.safetensors")
