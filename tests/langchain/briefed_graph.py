"""Runs a graph of two briefed agents, and prints their turns as JSON: MODEL CACHE_DIR QUESTION."""

import json
import sys

from langchain.agents import create_agent
from langchain_core.messages import SystemMessage
from langgraph.graph import START, MessagesState, StateGraph

from kvmem.langchain import ChatKVMem

folder, cache_dir, question = sys.argv[1:]
model = ChatKVMem(model=folder, cache_dir=cache_dir, max_tokens=4, temperature=0)
briefings = {
    "researcher": " ".join(f"Well {n} yields {n * 37 % 101} litres an hour." for n in range(87)),
    "critic": " ".join(f"Claim {n} was checked in week {n * 11 % 53}." for n in range(87)),
}


def critic(state):
    task = f"Judge this answer to '{question}': {state['messages'][-1].text}"
    return {"messages": model.invoke([SystemMessage(briefings["critic"]), task])}


graph = StateGraph(MessagesState).add_edge(START, "researcher")
researcher = create_agent(model, system_prompt=briefings["researcher"])
graph.add_sequence([("researcher", researcher), ("critic", critic)])
_, *replies = graph.compile().invoke({"messages": question})["messages"]
turns = [
    reply.response_metadata["kvmem"]
    | {"reused": reply.usage_metadata["input_token_details"]["cache_read"]}
    | {"briefing": model.get_num_tokens(briefing)}
    for reply, briefing in zip(replies, briefings.values(), strict=True)
]
print(json.dumps({"turns": turns, "stored": [entry.id for entry in model.engine.agents.list()]}))
