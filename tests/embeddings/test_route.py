import httpx
import numpy as np
import openai
import pytest
import tiktoken
from langchain_openai import OpenAIEmbeddings

from kvmem import Embedder, Engine
from kvmem_core.server.routes import embeddings as embedding_routes
from tests.server.running import in_thread

TEXTS = ["The kitten naps.", "研究员", "word " * 120]


@pytest.fixture(scope="module")
def url(tiny, tmp_path_factory):
    with (
        Engine(tiny(), cache_dir=tmp_path_factory.mktemp("cache")) as engine,
        in_thread(engine, ["key"]) as url,
    ):
        yield f"{url}/v1"


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(autouse=True)
def vocabulary(monkeypatch):
    """OpenAI's own is a download. Client and server share this one, which has a token a byte."""
    ranks = {bytes([byte]): 1000 + byte for byte in range(256)}
    encoding = tiktoken.Encoding("bytes", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setitem(tiktoken.registry.ENCODINGS, "cl100k_base", encoding)


def post(url, body, key="key"):
    headers = {"Authorization": f"Bearer {key}"}
    return httpx.post(f"{url}/embeddings", json=body, headers=headers, timeout=120)


@pytest.mark.parametrize("encoding", [openai.omit, "float"], ids=["base64", "float"])
def test_the_sdk_gets_the_embedders_vectors(url, encoding):
    embedder, client = Embedder(), openai.OpenAI(base_url=url, api_key="key")
    reply = client.embeddings.create(model="any", input=TEXTS, encoding_format=encoding, user="u")
    np.testing.assert_allclose([d.embedding for d in reply.data], embedder.embed(TEXTS), atol=1e-6)
    assert [item.index for item in reply.data] == [0, 1, 2] and reply.model == embedder.model
    assert reply.usage.prompt_tokens == embedder.count_tokens(TEXTS) > 120
    type(reply).model_validate(reply.model_dump(), strict=True)


@pytest.mark.parametrize("as_token_ids", [True, False])
def test_langchain_openai_gets_them_too(url, as_token_ids):
    client = OpenAIEmbeddings(base_url=url, api_key="key", check_embedding_ctx_length=as_token_ids)
    vectors = [*client.embed_documents(TEXTS), client.embed_query(TEXTS[0])]
    np.testing.assert_allclose(vectors, Embedder().embed([*TEXTS, TEXTS[0]]), atol=1e-5)


def test_one_input_needs_no_list(url):
    inputs = ("hi", [1104, 1105], ["hi"])
    first, *others = (post(url, {"input": x, "dimensions": 384}).json()["data"] for x in inputs)
    assert len(first) == 1 and others == [first, first]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "input is required"),
        ({"input": []}, "1 to 2048"),
        ({"input": ["x"] * 2049}, "1 to 2048"),
        ({"input": [None]}, "input must be"),
        ({"input": [[-1]]}, "check_embedding_ctx_length"),
        ({"input": [[5]]}, "check_embedding_ctx_length"),
        ({"input": "x", "encoding_format": "hex"}, "encoding_format"),
        ({"input": "x", "dimensions": 1536}, "384 dimensions, not 1536"),
    ],
)
def test_bad_input_is_named(url, body, cause):
    response = post(url, body)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_it_needs_the_key_and_bounds_a_request(url, monkeypatch):
    assert post(url, {"input": "x"}, "wrong").status_code == 401
    monkeypatch.setattr(embedding_routes, "MAX_TOKENS", 100)
    assert post(url, {"input": TEXTS}).status_code == 413


def test_a_huge_input_is_refused_before_most_of_it_is_tokenized(url, monkeypatch):
    read = []
    count = Embedder.count_tokens
    monkeypatch.setattr(Embedder, "count_tokens", lambda *a: read.extend(a[1]) or count(*a))
    monkeypatch.setattr(embedding_routes, "MAX_TOKENS", 100)
    for text, unit in (("1," * 1_000_000, "tokens"), (" " * 3_000_000, "characters")):
        response = post(url, {"input": text})
        assert response.status_code == 413 and unit in response.text
    assert sum(map(len, read)) <= 20_000


def test_the_servers_model_is_the_one_that_it_was_given(tiny, tmp_path):
    with (
        Engine(tiny(), cache_dir=tmp_path) as engine,
        in_thread(engine, embedding_model=str(tmp_path)) as url,
    ):
        error = post(f"{url}/v1", {"input": "x"}).json()["error"]
    assert error["code"] == "unsupported_model" and str(tmp_path) in error["message"]
