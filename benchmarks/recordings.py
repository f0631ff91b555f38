"""A recorded conversation as the turns that a model is asked for."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from kvmem_core.bench.prompts import Messages, Prompts


class Turn(NamedTuple):
    agent: str
    messages: Messages
    tools: list[Any] | None
    prompt: list[int]
    reply: list[int]  # up to the token that ends it


def turns_of(record: dict[str, Any], prompts: Prompts) -> Iterator[Turn]:
    tools, ends = record.get("tools"), prompts.tokenizer.eos_token_ids
    for place, message in enumerate(record["messages"]):
        if message["role"] != "assistant":
            continue
        agent = message.get("name", "assistant")
        *messages, said = (_seen_by(agent, other) for other in record["messages"][: place + 1])
        if system := (record.get("agents") or {}).get(agent):
            messages.insert(0, {"role": "system", "content": system})
        prompt = prompts.encode(messages, tools=tools)
        whole = prompts.encode([*messages, said, {"role": "user", "content": "."}], tools=tools)
        if whole[: len(prompt)] == prompt:  # else the recording goes on from the same speaker
            end = next(n for n in range(len(prompt), len(whole)) if whole[n] in ends)
            yield Turn(agent, messages, tools, prompt, whole[len(prompt) : end + 1])


def _seen_by(agent: str, message: dict[str, Any]) -> dict[str, Any]:
    rest = {key: value for key, value in message.items() if key != "name"}
    if message["role"] == "tool" or message.get("name", agent) == agent:
        return rest
    return {"role": "user", "content": f"{message['name']}: {message['content']}"}
