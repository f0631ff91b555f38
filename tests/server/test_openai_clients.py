"""Other libraries' OpenAI clients, against `kvmem serve` with a real model, across a restart."""

import asyncio
import signal
import socket

import autogen
import httpx
import openai
import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_ext.models.openai import OpenAIChatCompletionClient
from langchain_openai import ChatOpenAI

from tests.server.running import in_process
from tests.server.samples import WEATHER
from tests.tiny import conversation

QUESTION = "What is the capital of France?"
SETTINGS = {"model": "local", "api_key": "secret", "temperature": 0, "max_tokens": 12}


def system(name):
    """Longer than a page, and unlike the others from its first word."""
    return f"{name} is your name. " + "Answer in one short, plain and truthful sentence. " * 8


def official_client(url):
    with openai.OpenAI(base_url=url, api_key="secret") as api:
        options = {"model": "local", "temperature": 0, "max_completion_tokens": 12}
        messages = conversation(system("Official"), QUESTION)
        chunks = api.chat.completions.create(messages=messages, stream=True, **options)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def chat_openai(url):
    model = ChatOpenAI(base_url=url, **SETTINGS)
    answer = model.invoke(conversation(system("Chain"), QUESTION))
    assert "cache_read" in answer.usage_metadata["input_token_details"]
    caller = model.bind_tools([WEATHER], tool_choice="weather", parallel_tool_calls=False)
    (call,) = caller.invoke("Weather in Oslo?", max_tokens=60).tool_calls
    assert call["name"] == "weather" and call["args"].keys() == {"city"}
    return answer.text


def autogen_client(url):
    async def run():
        info = {"family": "unknown", "vision": False, "function_calling": True}
        info |= {"json_output": True, "structured_output": True}
        client = OpenAIChatCompletionClient(base_url=url, model_info=info, **SETTINGS)
        agent = AssistantAgent("helper", client, system_message=system("Auto"))
        result = await agent.run(task=QUESTION)
        await client.close()
        return result.messages[-1].content

    return asyncio.run(run())


def group_chat(url):
    # AG2 does not send an entry's own temperature, and a sampled reply may be wrong.
    config = autogen.LLMConfig(SETTINGS | {"base_url": url, "price": [0, 0]}, temperature=0)
    quiet = {"human_input_mode": "NEVER", "code_execution_config": False}
    user = autogen.UserProxyAgent("user", **quiet)
    agents = [
        autogen.ConversableAgent(name, system(name), llm_config=config, **quiet)
        for name in ("Writer", "Critic")
    ]
    chat = autogen.GroupChat([user, *agents], max_round=3, speaker_selection_method="round_robin")
    user.initiate_chat(autogen.GroupChatManager(chat, llm_config=config), message=QUESTION)
    assert [message["name"] for message in chat.messages] == ["user", "Writer", "Critic"]
    return chat.messages[1]["content"]


PROGRAMS = {
    official_client: 1,
    chat_openai: 2,
    autogen_client: 1,
    group_chat: 2,
}  # with their turns


@pytest.fixture
def names_looked_up(smol, monkeypatch):
    """tiktoken, for one, would download its tables if a client asked it to count."""
    names, look_up = set(), socket.getaddrinfo

    def loopback_only(host, *arguments, **options):
        names.add(host)
        assert host == "127.0.0.1"
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    return names


@pytest.mark.filterwarnings("ignore:Resolved model mismatch")
def test_they_work_and_hit_the_cache_after_a_restart(smol, tmp_path, names_looked_up):
    def run_all():
        with in_process(smol, tmp_path, KVMEM_API_KEY="secret") as server:
            for program in PROGRAMS:
                assert "Paris" in program(f"{server.url}/v1"), program.__name__
            key = {"Authorization": "Bearer secret"}
            turns = httpx.get(f"{server.url}/v1/dashboard", headers=key).json()["turns"]
            server.send_signal(signal.SIGTERM)
            assert server.wait() == 0
        assert len(turns) == sum(PROGRAMS.values())
        return turns

    assert {turn["cache"]["match"] for turn in run_all()} == {"miss"}
    for turn in run_all():
        usage = turn["usage"]
        assert turn["cache"]["source"] == "disk", turn
        assert usage["cached_tokens"] >= max(64, usage["prompt_tokens"] - 64), turn
    assert names_looked_up == {"127.0.0.1"}
