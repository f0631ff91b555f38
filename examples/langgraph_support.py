"""A support desk in LangGraph: a clerk with a tool, then a triage step that returns an object.

    python examples/langgraph_support.py [MODEL]

Run it twice: the second run reads both agents' caches from disk.
"""

import sys
from collections.abc import Callable
from typing import Any, Literal

from langchain.agents import create_agent
from langchain.agents.middleware import ModelRequest, ModelResponse, wrap_model_call
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from pydantic import BaseModel

from kvmem.langchain import ChatKVMem

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
CLERK = """You are the clerk of a bicycle shop. Look up an order before you speak of it, and \
answer in one sentence. Parcels leave on weekdays and take three days. Anything unused may be \
returned within thirty days. The workshop repairs every bicycle that we sold, free for a year."""
TRIAGE = """You sort the messages of a bicycle shop's customers. Shipping handles parcels that \
are late or lost. Billing handles payments and refunds. The workshop handles anything broken. A \
message is urgent if the customer cannot ride, or has been charged twice. Judge the last one."""

# One object serves both agents. Each gets its own cache, named after its node and thread.
model = ChatKVMem(model=MODEL, max_tokens=100, temperature=0)


class Ticket(BaseModel):
    team: Literal["shipping", "billing", "workshop"]
    urgent: bool


@tool
def order_status(order: Literal["A17", "B42"]) -> str:
    """Where an order is."""
    return {"A17": "A17 left on Monday.", "B42": "B42 was delivered on Friday."}[order]


@wrap_model_call
def look_up_first(
    request: ModelRequest, handler: Callable[[ModelRequest], ModelResponse]
) -> ModelResponse:
    """A larger model decides this for itself."""
    asked = isinstance(request.messages[-1], HumanMessage)
    return handler(request.override(tool_choice="order_status" if asked else "none"))


def show(reply: AIMessage, said: Any) -> None:
    assert reply.usage_metadata
    turn = reply.response_metadata["kvmem"]
    usage = reply.usage_metadata
    print(
        f"  [{turn['agent']} reused {usage['input_token_details']['cache_read']} of "
        f"{usage['input_tokens']} tokens, source: {turn['source']}] {said}"
    )


def triage(state: MessagesState) -> None:
    questions = [message for message in state["messages"] if isinstance(message, HumanMessage)]
    sorter = model.with_structured_output(Ticket, include_raw=True)
    result = sorter.invoke([SystemMessage(TRIAGE), *questions])
    show(result["raw"], repr(result["parsed"]))


def main() -> None:
    clerk = create_agent(model, [order_status], system_prompt=CLERK, middleware=[look_up_first])
    builder = StateGraph(MessagesState).add_node("clerk", clerk).add_node("triage", triage)
    builder.add_edge(START, "clerk").add_edge("clerk", "triage")
    graph = builder.compile(InMemorySaver())

    for question in ("Where is my order A17?", "Order B42 came with a broken chain."):
        print(question)
        state = graph.invoke(
            {"messages": [HumanMessage(question)]}, {"configurable": {"thread_id": "ticket-1"}}
        )
        show(state["messages"][-1], state["messages"][-1].text)


if __name__ == "__main__":
    main()
