"""What the adapters have in common: their options, and how long their engine stays loaded."""

import copy
import gc
import pickle
import sys
import threading
import time
import weakref

import pytest

import kvmem
from kvmem import _engines
from kvmem._settings import request_options
from kvmem.agent_framework import KVMemChatClient
from kvmem.autogen import KVMemChatCompletionClient
from kvmem.langchain import ChatKVMem, KVMemEmbeddings

HELLO = [{"role": "user", "content": "Hello"}]
ADAPTERS = [ChatKVMem, KVMemChatCompletionClient, KVMemChatClient]
if sys.version_info < (3, 14):
    from tests.crewai.conftest import KVMemLLM  # imported there with a private home folder

    ADAPTERS.append(KVMemLLM)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KVMEM_CACHE_DIR", str(tmp_path))
    yield
    _engines.close_all()


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.05)
    return condition()


def our_threads():
    """Those of engines and adapters. The CPU kernels' pool belongs to the process."""
    threads = {thread for thread in threading.enumerate() if thread.name.startswith("kvmem")}
    return {thread for thread in threads if thread.name != "kvmem-cpu"}


@pytest.mark.parametrize("adapter", ADAPTERS)
async def test_a_block_saves_and_frees_the_engine(adapter, tiny):
    before = our_threads()
    with adapter(tiny()) as model:
        first = model.engine
        first.chat(HELLO, agent="a", max_tokens=1)
    assert first.closed and our_threads() <= before
    async with model:
        second = model.engine
        assert [agent.id for agent in second.agents.list()] == ["a"]
    assert second.closed


async def test_the_last_adapter_to_close_closes_the_engine(tiny):
    one = ChatKVMem(tiny())
    other = KVMemChatCompletionClient(tiny(), kv_bits=4, namespace="other")
    engine = one.engine
    assert other.engine is engine
    await one.aclose()
    assert not engine.closed
    await other.close()
    assert engine.closed


def test_copies_neither_load_the_model_nor_keep_it_open(tiny):
    model = ChatKVMem(tiny())
    engine = model.engine
    copies = [copy.copy(model), copy.deepcopy(model), model.bind(temperature=0)]
    assert all(twin.engine is engine for twin in copies)
    assert model.profile["max_input_tokens"] and model == ChatKVMem(tiny())
    model.close()
    assert engine.closed


def test_an_adapter_built_for_each_call_finds_the_model_loaded(tiny, monkeypatch):
    monkeypatch.setattr(_engines, "GRACE_SECONDS", 600)
    engine = weakref.ref(ChatKVMem(tiny()).engine)
    gc.collect()
    assert ChatKVMem(tiny()).engine is engine()


@pytest.mark.slow
def test_an_unused_engine_goes_and_one_that_was_needed_again_stays(tiny, monkeypatch):
    monkeypatch.setattr(_engines, "GRACE_SECONDS", 0.05)
    before = our_threads()
    model = ChatKVMem(tiny())
    engine = weakref.ref(model.engine)
    time.sleep(0.2)
    assert model.engine is engine()
    del model
    assert eventually(lambda: engine() is None and our_threads() <= before)

    again = weakref.ref(ChatKVMem(tiny()).engine)
    gc.collect()
    time.sleep(0.2)
    assert not again().closed


@pytest.mark.slow
def test_unused_engines_do_not_pile_up(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(_engines, "GRACE_SECONDS", 600)
    engines = [weakref.ref(ChatKVMem(tiny(), cache_dir=tmp_path / n).engine) for n in "abc"]
    assert eventually(lambda: [engine() is None for engine in engines] == [True, True, False])


def test_a_given_engine_lives_as_long_as_its_adapter_and_is_never_closed_by_it(tiny):
    model = ChatKVMem(kvmem.Engine(tiny()), max_tokens=1)
    gc.collect()
    engine = model.engine
    model.close()
    assert model.invoke("Hi").usage_metadata["output_tokens"] == 1
    engine = weakref.ref(engine)
    del model
    assert eventually(lambda: engine() is None)


def test_the_last_embedder_to_close_frees_the_model():
    with KVMemEmbeddings() as one, kvmem.Embedder() as other:
        loaded = weakref.ref(other._held)
        other.close()
        vector = pickle.loads(pickle.dumps(one)).embed_query("Hello")
        assert loaded() is one._embedder._held
    assert other._held is None and one._embedder._held is None
    assert one.embed_query("Hello") == pytest.approx(vector)


def test_users_and_salts_reach_the_engine(tiny):
    briefing = [("system", "Be brief. " * 20), ("user", "My code is 4471. " * 20)]

    def reused(**options):
        reply = ChatKVMem(tiny(), max_tokens=1, **options).invoke(briefing)
        return reply.usage_metadata["input_token_details"]["cache_read"]

    assert reused(user="ann") == 0
    assert reused(user="ann") > 400
    assert 0 < reused(user="bob") < 230
    assert reused(user="ann", cache_salt="other") == 0


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("volatile", [False, "<notes>.*</notes>"])
def test_every_adapter_offers_the_request_options(adapter, volatile):
    options = {"volatile": volatile, "user": "ann", "cache_salt": "pepper"}
    model = adapter("any", **options)
    settings = getattr(model, "_config", None) or getattr(model, "_settings", model)
    assert request_options(settings) == options
