import copy
import pickle

import pytest
from langchain_core.exceptions import ModelTimeoutError
from langchain_core.messages import HumanMessage

import kvmem
from kvmem.langchain import ChatKVMem
from tests.controls import CONTROLS, record_calls
from tests.langchain.helpers import joined


def test_the_controls_reach_the_engine_and_no_defaults_do(location, saying, monkeypatch):
    where = location(saying("Hello", " there"))
    model = ChatKVMem(**where, **CONTROLS)
    calls = record_calls(monkeypatch, model.engine)
    reply = model.invoke("Hi", agent="a")
    ChatKVMem(**where).invoke("Hi", agent="a")
    ChatKVMem(**where).invoke("Hi", agent="a", **CONTROLS)
    named = {"agent": "a"}
    assert [options for _, options in calls] == [CONTROLS | named, named, CONTROLS | named]
    counted = model.get_num_tokens_from_messages([HumanMessage("Hi")])
    assert counted == reply.usage_metadata["input_tokens"]


def test_a_timeout_is_langchains_error_and_ours(chat):
    with pytest.raises(ModelTimeoutError) as caught:
        chat(timeout=0.01, max_tokens=8000, logit_bias={7: 100}).invoke("Hi")
    assert isinstance(caught.value, kvmem.RequestTimeoutError)


@pytest.mark.parametrize("version", ["v0", "v1"])
def test_reasoning_is_counted_and_goes_back(chat, saying, monkeypatch, version):
    thinker = saying("<think>", "Let me", " see.", "</think>", "Yes")
    model = chat(thinker, max_tokens=20, output_version=version)
    calls = record_calls(monkeypatch, model.engine)
    for reply in (model.invoke("Hi"), joined(model.stream("Hi"))):
        assert 2 <= reply.usage_metadata["output_token_details"]["reasoning"] <= 4
        model.invoke(["Hi", reply, "Sure?"])
        sent = {"role": "assistant", "content": "Yes", "reasoning_content": "Let me see."}
        assert calls[-1][0][1] == sent


def test_logprobs_have_their_tokens_text(chat, saying):
    reply = chat(saying("Hello", " thére"), logprobs=True, top_logprobs=1).invoke("Hi")
    _, second, *_ = reply.response_metadata["logprobs"]["content"]
    for token in (second, *second["top_logprobs"]):
        assert (token["token"], bytes(token["bytes"])) == (" thére", " thére".encode())


def test_the_model_that_answered_is_reported(serve, saying, tmp_path):
    folder = saying("Hello", " there")
    model = ChatKVMem(model="gpt-4o", base_url=serve(folder, tmp_path))
    for reply in (model.invoke("Hi"), joined(model.stream("Hi"))):
        assert reply.response_metadata["model_name"] == folder


async def test_an_engine_is_used_as_it_is(saying):
    with kvmem.Engine(saying("Hello", " there"), disk_budget=0, namespace="mine") as engine:
        model = ChatKVMem(model=engine)
        twins = (ChatKVMem(engine), copy.deepcopy(model), pickle.loads(pickle.dumps(model)))
        assert all(twin.engine is engine for twin in twins)
        assert (await model.ainvoke("Hi", agent="a")).text == "Hello there"
        assert [(agent.namespace, agent.id) for agent in engine.agents.list()] == [("mine", "a")]
        assert model.profile["max_input_tokens"] == engine.context_length
        with pytest.raises(ValueError, match="kv_bits cannot be given with an engine"):
            ChatKVMem(model=engine, kv_bits=8)
        with pytest.raises(kvmem.InvalidRequestError, match="this adapter's engine runs"):
            model.invoke("Hi", model="another")
    with pytest.raises(kvmem.EngineClosedError):
        model.invoke("Hi")


def test_a_client_is_used_as_it_is(serve, saying, tmp_path):
    with kvmem.Client(serve(saying("Hello", " there"), tmp_path)) as client:
        model = ChatKVMem(model=client)
        assert model.engine is client and model.invoke("Hi").text == "Hello there"


def test_the_engines_context_length(tiny):
    model = ChatKVMem(model=tiny(), context_length=40, disk_budget=0)
    with pytest.raises(kvmem.ContextLengthError, match="exceeded: the prompt is too long"):
        model.invoke("x" * 41)
