import json
import os
import select
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
from langchain_tests.integration_tests import EmbeddingsIntegrationTests

from kvmem import Embedder, InvalidRequestError, UnsupportedModelError
from kvmem.langchain import KVMemEmbeddings
from kvmem_core import embeddings

CATS, TAXES = "The kitten naps in the sun. ", "Value added tax is due each quarter. "


@pytest.fixture(scope="module")
def embedder():
    return Embedder()


@pytest.fixture
def folder(embedder, tmp_path):
    """Builds a sentence-transformers folder around the default model's weights."""

    def build(pooling, *steps):
        for file in embeddings._locate(embedder.model).iterdir():
            (tmp_path / file.name).symlink_to(file)
        modules = [{"type": f"models.{step}"} for step in ("Transformer", "Pooling", *steps)]
        (tmp_path / "modules.json").write_text(json.dumps(modules), "utf-8-sig")
        (tmp_path / "1_Pooling").mkdir()
        (tmp_path / "1_Pooling/config.json").write_text(json.dumps({pooling: True}))
        return tmp_path

    return build


def test_similar_texts_are_close_whatever_shares_their_batch(embedder):
    rows = embedder.embed([CATS, "A cat sleeps.", TAXES, "", "half an emoji: \ud83d"])
    assert rows.shape == (5, embedder.dimensions) and rows.dtype == np.float32
    np.testing.assert_allclose(np.linalg.norm(rows, axis=1), 1, atol=1e-5)
    assert rows[0] @ rows[1] > 0.5 > 0.2 > rows[0] @ rows[2]
    np.testing.assert_allclose(embedder.embed(["A cat sleeps."])[0], rows[1], atol=1e-5)
    assert embedder.embed([]).shape == (0, embedder.dimensions)


def test_the_end_of_a_long_text_counts(embedder):
    start, whole, taxes = embedder.embed([CATS * 70, CATS * 70 + TAXES * 70, TAXES])
    assert whole @ taxes > start @ taxes + 0.2
    assert embedder.count_tokens(["word " * 1000]) == 1000 + 2 * 2  # [CLS] and [SEP], twice


@pytest.mark.parametrize("texts", ["one text", [None], [b"bytes"]])
def test_only_a_list_of_strings_is_taken(embedder, texts):
    with pytest.raises(InvalidRequestError, match="list of strings"):
        embedder.embed(texts)


@pytest.mark.parametrize(("pooling", "same"), [("mean_tokens", True), ("cls_token", False)])
def test_a_folder_is_pooled_as_it_says(embedder, folder, monkeypatch, pooling, same):
    monkeypatch.setenv("KVMEM_EMBEDDING_MODEL", str(folder(f"pooling_mode_{pooling}")))
    assert np.allclose(Embedder().embed([CATS]), embedder.embed([CATS]), atol=1e-5) == same


@pytest.mark.parametrize(
    ("layout", "cause"),
    [(["pooling_mode_max_tokens"], "max_tokens"), (["pooling_mode_mean_tokens", "Dense"], "Dense")],
)
def test_a_model_that_would_run_wrongly_is_refused(folder, layout, cause):
    with pytest.raises(UnsupportedModelError, match=cause):
        Embedder(folder(*layout))


def test_a_name_on_fastembeds_list_runs_as_fastembed_defines_it(embedder):
    source = ModelSource(embedder.model)
    TextEmbedding.add_custom_model("listed/raw", PoolingType.MEAN, False, source, 384)
    np.testing.assert_allclose(
        Embedder("Listed/Raw").embed([CATS]), embedder.embed([CATS]), atol=1e-5
    )


def test_a_chat_model_is_refused(tiny):
    with pytest.raises(UnsupportedModelError, match=r"modules\.json"):
        Embedder(tiny())


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "fastembed", None)
    with pytest.raises(ModuleNotFoundError, match=r"kvmem\[embeddings\]"):
        Embedder("not/loaded")


class TestLangChainStandard(EmbeddingsIntegrationTests):
    @property
    def embeddings_class(self):
        return KVMemEmbeddings


@pytest.mark.slow
def test_the_rag_example_answers_and_sends_openai_nothing(granite, embedder):
    script = Path(__file__).parents[2] / "examples" / "langchain_rag.py"
    with socket.create_server(("127.0.0.1", 0)) as openai:
        url = f"http://127.0.0.1:{openai.getsockname()[1]}/v1"
        variables = {"OPENAI_API_KEY": "dummy", "OPENAI_BASE_URL": url, "OPENAI_API_BASE": url}
        command = [sys.executable, script, granite]
        output = subprocess.check_output(command, env=os.environ | variables, text=True)
        assert not select.select([openai], [], [], 0)[0], "something connected"
    assert "take?\n  found: Parcels leave" in output and "bike?\n  found: The workshop" in output
    assert output.count("three days") == 2


def test_a_text_that_is_tokenized_in_pieces_gets_the_same_windows(embedder, monkeypatch):
    text = " ".join(["the cat sat on a red mat by my door today"] * 400)
    whole = embedder._windows([text])
    monkeypatch.setattr("kvmem_core.embeddings._PIECE_CHARS", 5000)
    assert embedder._windows([text]) == whole
    with pytest.raises(InvalidRequestError, match="more than 16000000 characters"):
        embedder.embed([text] * 1000)
