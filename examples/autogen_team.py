"""An AutoGen team: a clerk with a tool, a writer that streams, and a judge that returns an object.

    python examples/autogen_team.py [MODEL]

Run it twice: the second run reads each agent's cache from disk.
"""

import asyncio
import sys
from typing import Literal

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.messages import StructuredMessage
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_agentchat.ui import Console
from pydantic import BaseModel

from kvmem.autogen import KVMemChatCompletionClient

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
WRITER = """You write to the customers of a bicycle shop, in one friendly sentence. Parcels leave \
on weekdays and take three days. Anything unused may be returned within thirty days. The workshop \
repairs every bicycle that we sold, free for a year. Tell the customer what the clerk found."""
JUDGE = """You sort the messages of a bicycle shop's customers. Shipping handles parcels that are \
late or lost. Billing handles payments and refunds. The workshop handles anything broken. A \
message is urgent if the customer cannot ride, or has been charged twice."""


class Ticket(BaseModel):
    team: Literal["shipping", "billing", "workshop"]
    urgent: bool


def order_status(order: Literal["A17", "B42"]) -> str:
    """Where an order is."""
    return {"A17": "A17 left on Monday.", "B42": "B42 was delivered on Friday."}[order]


async def main() -> None:
    # One client serves all three agents. A larger model needs no tool_choice.
    client = KVMemChatCompletionClient(
        model=MODEL, max_tokens=60, temperature=0, tool_choice="required", parallel_tool_calls=False
    )
    agents = [
        AssistantAgent("clerk", client, system_message="Look orders up.", tools=[order_status]),
        AssistantAgent("writer", client, system_message=WRITER, model_client_stream=True),
        AssistantAgent("judge", client, system_message=JUDGE, output_content_type=Ticket),
    ]
    team = RoundRobinGroupChat(
        [*agents], max_turns=3, custom_message_types=[StructuredMessage[Ticket]]
    )
    await Console(team.run_stream(task="Where is my order A17?"))

    print()
    for agent in agents:
        cache = client.engine.agents.get(f"autogen/{agent.name}")
        print(f"{cache.id}: {cache.reason}")


if __name__ == "__main__":
    asyncio.run(main())
