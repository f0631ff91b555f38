import asyncio
import time

import pytest
from langchain_core.caches import InMemoryCache
from langchain_core.exceptions import ContextOverflowError, ModelInvalidRequestError
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, trim_messages

import kvmem
from tests.langchain.helpers import PAGE, agent, joined, prompt_tokens, reused, weather
from tests.tiny import CHATML, text

# A forced string of this length cannot end early, whatever the random weights say.
ENDLESS = {
    "response_format": {"title": "long", "type": "string", "minLength": 7000},
    "max_tokens": 7000,
}


async def test_every_way_of_calling_gives_the_engines_reply(chat):
    model = chat(max_tokens=12)
    messages = [{"role": "user", "content": "Hello"}]
    expected = model.engine.chat(messages, max_tokens=12, temperature=0)
    replies = [
        model.invoke("Hello"),
        await model.ainvoke("Hello"),
        joined(model.stream("Hello")),
        joined([chunk async for chunk in model.astream("Hello")]),
        model.stream_events("Hello", version="v3").output,
        model.generate([[HumanMessage("Hello")]]).generations[0][0].message,
        chat(max_tokens=12, streaming=True).invoke("Hello"),
    ]
    for reply in replies:
        assert reply.text == expected.text
        assert reply.response_metadata["finish_reason"] == expected.finish_reason
        assert prompt_tokens(reply) == expected.usage.prompt_tokens
        assert reply.usage_metadata["output_tokens"] == expected.usage.completion_tokens
        assert not agent(reply).startswith("langchain/")


def test_usage_and_metadata_tell_what_was_reused(chat):
    model = chat()
    messages = [SystemMessage(text(300)), HumanMessage("One")]
    first = model.invoke(messages)
    second = joined(model.stream([*messages, first, HumanMessage("Two")]))

    details = first.usage_metadata["input_token_details"]
    assert details == {"cache_read": 0, "cache_creation": prompt_tokens(first)}
    assert first.response_metadata["kvmem"]["match"] == "miss"
    assert reused(second) >= prompt_tokens(first) - PAGE
    assert sum(second.usage_metadata["input_token_details"].values()) == prompt_tokens(second)
    turn = second.response_metadata["kvmem"]
    assert turn.keys() == {"agent", "source", "match", "reason", "first_token"}
    assert turn["source"] == "memory"
    assert turn["reason"] and turn["first_token"] > 0


def test_stop_strings_end_the_text(chat):
    sampled = {"max_tokens": 60, "temperature": 1, "seed": 3}
    whole = chat(**sampled).invoke("Hi").text
    mark = next(char for char in whole[3:] if char.isascii() and char not in whole[:3])
    expected = whole.partition(mark)[0]
    assert chat(**sampled).invoke("Hi", stop=[mark]).text == expected
    assert chat(**sampled, stop=[mark]).invoke("Hi").text == expected
    assert joined(chat(**sampled, stop_sequences=mark).stream("Hi")).text == expected


def test_logprobs(chat):
    assert "logprobs" not in chat().invoke("Hi").response_metadata
    plain = chat(logprobs=True).invoke("Hi")
    tokens = plain.response_metadata["logprobs"]["content"]
    assert len(tokens) == plain.usage_metadata["output_tokens"]
    assert all(token["logprob"] < 0 and token["top_logprobs"] == [] for token in tokens)

    streamed = joined(chat().bind(logprobs=True, top_logprobs=3).stream("Hi"))
    for token in streamed.response_metadata["logprobs"]["content"]:
        assert len(token["top_logprobs"]) == 3
        assert token["logprob"] == pytest.approx(max(t["logprob"] for t in token["top_logprobs"]))


def test_reasoning_is_kept_apart_and_can_be_switched_off(chat, tiny):
    thinker = tiny(chat_template=CHATML.replace("assistant\n{%", "assistant\n<think>\n{%"))
    model = chat(thinker, max_tokens=12)
    reply = model.invoke("Hi")
    thought = reply.additional_kwargs["reasoning_content"]
    assert thought and reply.text == ""
    others = [
        joined(model.stream("Hi")),
        model.stream_events("Hi", version="v3").output,
        chat(thinker, max_tokens=12, output_version="v1").invoke("Hi"),
    ]
    for message in [reply, *others]:
        blocks = [block for block in message.content_blocks if block["type"] == "reasoning"]
        assert [block["reasoning"] for block in blocks] == [thought]
        assert model.invoke([HumanMessage("Hi"), message, HumanMessage("Go on")]).usage_metadata

    direct = model.invoke("Hi", reasoning=False)
    assert direct.text and "reasoning_content" not in direct.additional_kwargs


def test_token_counts_are_the_engines(chat):
    model = chat()
    messages = [SystemMessage("Be brief."), HumanMessage([{"type": "text", "text": "Hi"}])]
    assert model.get_num_tokens_from_messages(messages) == prompt_tokens(model.invoke(messages))
    with_tools = model.bind_tools([weather]).invoke(messages)
    assert model.get_num_tokens_from_messages(messages, [weather]) == prompt_tokens(with_tools)
    assert model.get_num_tokens(text(40)) == 40

    history = [HumanMessage(text(100)), AIMessage("Yes"), HumanMessage("Why?")]
    kept = trim_messages(history, max_tokens=80, token_counter=model, start_on="human")
    assert kept == history[2:]


async def test_a_prompt_past_the_context_is_both_libraries_overflow(chat):
    model = chat()
    prompt = text(model.profile["max_input_tokens"])
    with pytest.raises(ContextOverflowError, match="context length exceeded"):
        model.invoke(prompt)
    with pytest.raises(ContextOverflowError):
        list(model.stream(prompt))
    with pytest.raises(ContextOverflowError):
        await anext(model.astream(prompt))
    with pytest.raises(kvmem.ContextLengthError):
        await model.ainvoke(prompt)


@pytest.mark.parametrize(
    "block",
    [
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
        {"type": "image", "base64": "AAAA", "mime_type": "image/png"},
        {"type": "audio", "base64": "AAAA", "mime_type": "audio/wav"},
    ],
    ids=lambda block: block["type"],
)
def test_media_are_refused_in_the_question_and_noted_elsewhere(chat, block):
    message = HumanMessage([{"type": "text", "text": "What is this?"}, block])
    with pytest.raises(kvmem.InvalidRequestError, match=f"'{block['type'][:5]}.*only text"):
        chat().invoke([message])
    later = [AIMessage("No idea."), HumanMessage("Go on.")]
    kind = "sound" if block["type"] == "audio" else "picture"
    noted = HumanMessage(
        f"What is this?\n[A {kind} was left out here, because you can read only text.]"
    )
    count = chat().get_num_tokens_from_messages
    assert prompt_tokens(chat().invoke([message, *later])) == count([noted, *later])


def test_a_misspelt_keyword_of_a_call_is_an_error(chat):
    with pytest.raises(ModelInvalidRequestError, match="did you mean 'temperature'"):
        chat().invoke("Hi", temprature=0)


def test_the_response_cache_tells_options_apart_but_not_agents(chat):
    cache = InMemoryCache()
    first = chat(cache=cache).invoke("Hi", agent="a")
    assert agent(chat(cache=cache).invoke("Hi", agent="b")) == agent(first) == "a"
    assert agent(chat(cache=cache, max_tokens=2).invoke("Hi", agent="b")) == "b"


async def until_running(model, count):
    deadline = time.monotonic() + 60
    while model.engine.stats().running != count:
        assert time.monotonic() < deadline
        await asyncio.sleep(0.01)


async def assert_cancelled(model):
    await until_running(model, 0)
    assert all(entry.tokens < 7000 for entry in model.engine.agents.list(namespace=model.namespace))


async def test_cancelling_a_task_stops_its_request(chat):
    model = chat()
    task = asyncio.create_task(model.ainvoke("Hi", **ENDLESS))
    await until_running(model, 1)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await assert_cancelled(model)


async def test_leaving_a_stream_stops_its_request(chat):
    model = chat()
    for _ in model.stream("Hi", **ENDLESS):
        assert model.engine.stats().running == 1
        break
    await assert_cancelled(model)
    async for _ in model.astream("Hi", **ENDLESS):
        assert model.engine.stats().running == 1
        break
    await assert_cancelled(model)
