"""A clerk with a tool, in Microsoft Agent Framework, whose conversation outlives the process.

    python examples/agent_framework_clerk.py "Where is order A17?" [MODEL]
    python examples/agent_framework_clerk.py "And order B42?" [MODEL]

The framework's session is saved to session.json, and kvmem reads the matching cache from disk.
"""

import asyncio
import json
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path

from agent_framework import Agent, AgentSession, ChatContext, chat_middleware

from kvmem.agent_framework import KVMemChatClient

SAVED = Path("session.json")
CLERK = """You are the clerk of a bicycle shop. Look up an order before you speak of it, and \
answer in one sentence."""


def order_status(order: str) -> str:
    """Look up where an order is, by its number."""
    known = {"A17": "A17 left on Monday.", "B42": "B42 was delivered on Friday."}
    return known.get(order, "There is no such order.")


@chat_middleware
async def show_reuse(context: ChatContext, call_next: Callable[[], Awaitable[None]]) -> None:
    await call_next()
    turn = context.result.additional_properties["kvmem"]
    usage = context.result.usage_details
    print(
        f"  [{turn['agent']} reused {usage['cache_read_input_token_count']} of "
        f"{usage['input_token_count']} tokens, source: {turn['source']}]"
    )


async def main(question: str, model: str = "ibm-granite/granite-4.0-350m") -> None:
    client = KVMemChatClient(model, max_tokens=100, temperature=0, middleware=[show_reuse])
    clerk = Agent(client, CLERK, name="clerk", tools=[order_status])
    if SAVED.exists():
        session = AgentSession.from_dict(json.loads(SAVED.read_text()))
    else:
        session = clerk.create_session()
    print((await clerk.run(question, session=session)).text)
    SAVED.write_text(json.dumps(session.to_dict()))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:] or ["Where is order A17?"]))
