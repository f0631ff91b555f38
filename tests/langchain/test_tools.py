from typing import Literal

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain.agents.structured_output import ToolStrategy
from langchain_core.exceptions import OutputParserException
from langchain_core.messages import HumanMessage, ToolMessage
from pydantic import BaseModel
from typing_extensions import TypedDict

import kvmem
from tests.langchain.helpers import PAGE, Verdict, joined, prompt_tokens, reused, weather

METHODS = ["json_schema", "function_calling"]


class VerdictDict(TypedDict):
    """Whether to go out."""

    go: bool
    wear: Literal["coat", "shirt"]


@wrap_model_call
def look_first(request, handler):
    """A small model does not know when a tool would help."""
    looked = isinstance(request.messages[-1], ToolMessage)
    settings = {"tool_choice": "none" if looked else "weather"}
    return handler(request.override(model_settings=settings))


@pytest.mark.parametrize("output_version", ["v0", "v1"])
async def test_a_forced_call_arrives_by_every_route(chat, output_version):
    model = chat(max_tokens=200, output_version=output_version)
    model = model.bind_tools([weather, Verdict], tool_choice="weather")
    replies = [
        model.invoke("Hi"),
        await model.ainvoke("Hi"),
        joined(model.stream("Hi")),
        joined([chunk async for chunk in model.astream("Hi")]),
        model.stream_events("Hi", version="v3").output,
    ]
    for reply in replies:
        (call,) = reply.tool_calls
        assert weather.invoke(call).content.startswith("Rain in")
        assert [block["type"] for block in reply.content_blocks] == ["tool_call"]
        assert reply.response_metadata["finish_reason"] == "tool_calls"


def test_parallel_calls_stay_apart_in_a_stream(chat):
    model = chat(max_tokens=400, temperature=5).bind_tools([weather], tool_choice="any")
    streams = (joined(model.stream("Hi", seed=seed)) for seed in range(30))
    reply = next(reply for reply in streams if len(reply.tool_calls) > 1)
    assert len({call["id"] for call in reply.tool_calls}) == len(reply.tool_calls)
    assert all(call["args"]["city"] in ("Oslo", "Lima") for call in reply.tool_calls)


def test_a_tool_result_extends_the_cache(chat):
    model = chat(max_tokens=200).bind_tools([weather])
    messages = [HumanMessage("Weather?")]
    call = model.invoke(messages, tool_choice="weather")
    messages += [call, weather.invoke(call.tool_calls[0])]
    answer = model.invoke(messages, tool_choice="none", max_tokens=4)
    assert not answer.tool_calls
    assert reused(answer) >= prompt_tokens(call) - PAGE > PAGE


def test_a_call_cut_short_is_invalid_and_can_be_answered(chat):
    model = chat(max_tokens=200).bind_tools([weather], tool_choice="weather")
    whole = model.invoke("Hi").usage_metadata["output_tokens"]
    # This ends within the city's name, where LangChain's repair would make a valid call.
    cut = model.bind(max_tokens=whole - len('o"}}\n</tool_call>') - 1)
    streamed = joined(cut.stream("Hi"))
    for reply in (cut.invoke("Hi"), streamed, cut.stream_events("Hi", version="v3").output):
        assert not reply.tool_calls
        (invalid,) = reply.invalid_tool_calls
        assert invalid["name"] == "weather" and "city" in invalid["args"]
        retry = [HumanMessage("Hi"), reply, ToolMessage("Try again", tool_call_id=invalid["id"])]
        assert model.invoke(retry).tool_calls


def test_bad_tool_choices_and_schemas_are_refused(chat):
    with pytest.raises(kvmem.InvalidRequestError, match="'wether'"):
        chat().bind_tools([weather], tool_choice="wether")
    with pytest.raises(kvmem.InvalidRequestError, match="method must be"):
        chat().with_structured_output(Verdict, method="guess")
    with pytest.raises(kvmem.InvalidRequestError, match="needs a schema"):
        chat().with_structured_output(None)
    with pytest.raises(kvmem.InvalidRequestError, match="schema"):
        chat().with_structured_output({"type": "object", "$ref": "#/nowhere"}).invoke("Hi")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "schema", [Verdict, VerdictDict, Verdict.model_json_schema()], ids=["model", "typed", "json"]
)
def test_structured_output(chat, method, schema):
    model = chat(max_tokens=200).with_structured_output(schema, method=method)
    result = model.invoke("Hi")
    assert isinstance(result, Verdict if schema is Verdict else dict)
    assert Verdict.model_validate(result).wear in ("coat", "shirt")
    assert isinstance(list(model.stream("Hi"))[-1], type(result))


def test_a_recursive_model(chat):
    class Link(BaseModel):
        next: "Link | None"

    assert isinstance(chat(max_tokens=400).with_structured_output(Link).invoke("Hi"), Link)


@pytest.mark.parametrize("method", [*METHODS, "json_mode"])
@pytest.mark.parametrize("schema", [Verdict, VerdictDict])
def test_an_object_cut_short_is_a_parsing_error(chat, method, schema):
    model = chat(max_tokens=1)
    with pytest.raises(OutputParserException, match="max_tokens"):
        model.with_structured_output(schema, method=method).invoke("Hi")
    with pytest.raises(OutputParserException, match="max_tokens"):
        list(model.with_structured_output(schema, method=method).stream("Hi"))
    result = model.with_structured_output(schema, method=method, include_raw=True).invoke("Hi")
    assert result["parsed"] is None
    assert isinstance(result["parsing_error"], OutputParserException)


def test_an_agent_with_the_tool_strategy(chat):
    model = chat(max_tokens=200, parallel_tool_calls=False)
    agent = create_agent(model, response_format=ToolStrategy(Verdict))
    assert isinstance(agent.invoke({"messages": "Hi"})["structured_response"], Verdict)


@pytest.mark.parametrize("size", ["tiny", "real"])
def test_an_agent_calls_a_tool_and_returns_an_object(chat, smol, size):
    model = chat(smol if size == "real" else None, max_tokens=200)
    agent = create_agent(model, [weather], response_format=Verdict, middleware=[look_first])
    result = agent.invoke({"messages": "What should I wear in Oslo today?"})
    _, call, report, answer = result["messages"]
    assert report.content == f"Rain in {call.tool_calls[0]['args']['city']}."
    assert result["structured_response"] == Verdict.model_validate_json(answer.text)
    assert reused(answer) >= PAGE
