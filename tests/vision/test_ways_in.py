"""Every way in tells two pictures apart under the same text."""

import asyncio
import io
from types import SimpleNamespace

import pytest
from PIL import Image

from kvmem import Client, Engine
from tests.server.running import as_owner, in_thread
from tests.vision.pictures import SMOLVLM, data_url, noise, saved, sign, user

QUESTION = "What does the text say?"
SIGNS = {"HELLO 42": saved(sign("HELLO 42")), "GATE 17": saved(sign("GATE 17", "blue"))}
SETTINGS = {"max_tokens": 12, "temperature": 0}


@pytest.fixture(scope="module", params=["tiny", pytest.param("real", marks=pytest.mark.slow)])
def served(request, seeing, tmp_path_factory):
    real = request.param == "real"
    engine = Engine(SMOLVLM if real else seeing, cache_dir=tmp_path_factory.mktemp("cache"))
    with engine, in_thread(engine) as url, as_owner(url) as http:
        yield SimpleNamespace(engine=engine, url=url, http=http, real=real)


def post(served, path, **body):
    response = served.http.post(f"/v1/{path}", json=SETTINGS | body)
    assert response.is_success, response.text
    assert "left_out_attachments" not in response.json()["kvmem"]
    return response.json()


def anthropic_block(png):
    source = {"type": "base64", "media_type": "image/png", "data": data_url(png).partition(",")[2]}
    return {"type": "image", "source": source}


def by_engine(served, png):
    return served.engine.chat([user(png, QUESTION)], **SETTINGS).text


def by_client(served, png):
    with Client(served.url) as client:
        assert client.sees
        return client.chat([user(png, QUESTION)], **SETTINGS).text


def by_completions(served, png):
    body = post(
        served, "chat/completions", messages=[user(png, {"type": "text", "text": QUESTION})]
    )
    return body["choices"][0]["message"]["content"]


def by_responses(served, png):
    image = {"type": "input_image", "image_url": data_url(png), "detail": "auto"}
    body = post(served, "responses", input=[user(image, {"type": "input_text", "text": QUESTION})])
    return body["output"][0]["content"][0]["text"]


def by_messages(served, png):
    message = user(anthropic_block(png), {"type": "text", "text": QUESTION})
    return post(served, "messages", messages=[message])["content"][0]["text"]


def by_langchain(served, png, block=None):
    from kvmem.langchain import ChatKVMem

    model = ChatKVMem(served.engine, **SETTINGS)
    assert model.profile["image_inputs"]
    return model.invoke([user(block or png, QUESTION)]).text


def by_langchain_standard_block(served, png):
    data = data_url(png).partition(",")[2]
    return by_langchain(served, png, {"type": "image", "base64": data, "mime_type": "image/png"})


def by_autogen(served, png):
    import autogen_core
    from autogen_agentchat.agents import AssistantAgent
    from autogen_agentchat.messages import MultiModalMessage

    from kvmem.autogen import KVMemChatCompletionClient

    client = KVMemChatCompletionClient(served.engine, **SETTINGS)
    image = autogen_core.Image(Image.open(io.BytesIO(png)))
    task = MultiModalMessage(content=[image, QUESTION], source="user")
    agent = AssistantAgent("viewer", client, system_message=None)
    return asyncio.run(agent.run(task=task)).messages[-1].content


def by_agent_framework(served, png):
    from agent_framework import Content, Message

    from kvmem.agent_framework import KVMemChatClient

    message = Message("user", [Content.from_data(png, "image/png"), Content.from_text(QUESTION)])

    async def answer():
        return (await KVMemChatClient(served.engine, **SETTINGS).get_response([message])).text

    return asyncio.run(answer())


@pytest.mark.parametrize(
    "way",
    [
        *(by_client, by_completions, by_responses, by_messages, by_langchain),
        *(by_langchain_standard_block, by_autogen, by_agent_framework),
    ],
)
def test_two_pictures_are_told_apart(served, way):
    pictures = SIGNS if served.real else {seed: saved(noise(seed)) for seed in (1, 2)}
    answers = {words: way(served, png).strip() for words, png in pictures.items()}
    assert answers == {words: by_engine(served, png).strip() for words, png in pictures.items()}
    assert len(set(answers.values())) == 2
    if served.real:
        assert all(words.lower() in answer.lower() for words, answer in answers.items())


tiny_only = pytest.mark.parametrize("served", ["tiny"], indirect=True)


@tiny_only
def test_a_tool_result_has_its_picture_in_every_protocol(served):
    png = saved(noise(3))
    call = {"id": "1", "type": "function", "function": {"name": "shot", "arguments": "{}"}}
    result = user(png) | {"role": "tool", "tool_call_id": "1"}
    start = {"role": "user", "content": "Look."}
    messages = [start, {"role": "assistant", "tool_calls": [call]}, result]
    usage = post(served, "chat/completions", messages=messages)["usage"]
    cached = usage["prompt_tokens"] // 64 * 64

    output = [{"type": "input_image", "image_url": data_url(png)}]
    items = [start, {"type": "function_call", "call_id": "1", "name": "shot", "arguments": "{}"}]
    items.append({"type": "function_call_output", "call_id": "1", "output": output})
    first = post(served, "responses", input=items)
    assert first["usage"]["input_tokens_details"]["cached_tokens"] >= cached
    later = post(served, "responses", input="More.", previous_response_id=first["id"])
    assert later["usage"]["input_tokens_details"]["cached_tokens"] > cached

    use = {"type": "tool_use", "id": "1", "name": "shot", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [anthropic_block(png)]}
    messages = [start, {"role": "assistant", "content": [use]}, user(result)]
    usage = post(served, "messages", messages=messages)["usage"]
    assert usage["cache_read_input_tokens"] >= cached


@pytest.mark.slow
@tiny_only
def test_fifty_screenshots_fit_a_request(served):
    png = saved(noise(4))
    padded = [png + bytes([number]) * (1 << 20) for number in range(50)]
    body = post(served, "chat/completions", messages=[user(*padded)], image_tokens=1)
    assert body["usage"]["prompt_tokens"] > 50 * 16


@tiny_only
def test_whether_a_model_sees_is_known_without_loading_it(served, seeing, tiny):
    from kvmem.autogen import KVMemChatCompletionClient

    assert served.http.get("/v1/models").json()["data"][0]["sees"] is True
    for folder, sees in [(seeing, True), (tiny(), False)]:
        client = KVMemChatCompletionClient(folder)
        assert client.model_info["vision"] is sees
        assert not client._config._lease.engines
