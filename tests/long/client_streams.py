"""The frameworks' streams, and LiteLLM's reading of an overflow. Run by clients.py."""

import asyncio

import agent_framework
import agents
import litellm
import pydantic_ai
from agent_framework.openai import OpenAIChatClient

QUESTION = "What is the weather in Oslo?"


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"It is 17 degrees and foggy in {city}."


async def agents_sdk():
    agent = agents.Agent("guide", tools=[agents.function_tool(get_weather)])
    result = agents.Runner.run_streamed(agent, QUESTION)
    raw = [event.data async for event in result.stream_events() if hasattr(event, "data")]
    return "".join(event.delta for event in raw if event.type == "response.output_text.delta")


async def pydantic_ai_over(provider):
    agent = pydantic_ai.Agent(f"{provider}:granite", tools=[get_weather])
    async with agent.run_stream(QUESTION) as result:
        return "".join([piece async for piece in result.stream_text(delta=True)])


async def microsoft():
    agent = agent_framework.Agent(OpenAIChatClient(model="granite"), tools=[get_weather])
    return "".join([update.text async for update in agent.run(QUESTION, stream=True)])


def check_overflow():
    messages = [{"role": "user", "content": "word " * 40_000}]
    for model in ("openai/granite", "openai/responses/granite", "anthropic/granite"):
        for stream in (False, True):
            try:
                list(litellm.completion(model, messages, stream=stream))
            except litellm.ContextWindowExceededError:
                continue
            raise AssertionError(f"{model} took a prompt that is too long")


async def main():
    over = [pydantic_ai_over(provider) for provider in ("openai", "openai-chat", "anthropic")]
    for answer in await asyncio.gather(agents_sdk(), microsoft(), *over):
        assert "17" in answer, answer


litellm.suppress_debug_info = True
asyncio.run(main())
check_overflow()
