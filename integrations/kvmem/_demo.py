"""One process of `kvmem demo`: each agent of a LangGraph graph answers its next question."""

import functools
import json
import os
import random
import sys
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from langgraph.graph import START, StateGraph

from kvmem import KVMemError
from kvmem.langchain import ChatKVMem

_ITEMS = "bolts hinges valves cables filters pumps gaskets bearings fuses clamps".split()  # noqa: SIM905
_PLACES = "north south east west harbour hill river market".split()  # noqa: SIM905
_RECORDS = 80


class _Agent(NamedTuple):
    job: str
    record: str  # the pattern of each line of its briefing
    fact: str  # the briefing's last line, which the questions ask about
    questions: tuple[str, str]  # one for each process


_AGENTS = {
    "stock": _Agent(
        "You keep the stock list of a depot.",
        "Shelf {n} in the {place} hall holds {count} boxes of {item}.",
        "The depot opens at seven and closes at six.",
        ("When does the depot open?", "And when does it close?"),
    ),
    "routes": _Agent(
        "You plan the deliveries of a depot.",
        "Route {n} takes {count} crates of {item} to the {place} district.",
        "The vans are green, and they refuel on Fridays.",
        ("What colour are the vans?", "On which day do the vans refuel?"),
    ),
    "repairs": _Agent(
        "You keep the repair log of a depot.",
        "Job {n} replaced {count} worn {item} at the {place} station.",
        "The crane is broken, and its spare parts come from Oslo.",
        ("Which machine is broken?", "Where do its spare parts come from?"),
    ),
}


class State(TypedDict):
    histories: dict[str, list[dict[str, str]]]
    turns: list[dict[str, Any]]


def _briefing(name: str) -> str:
    agent = _AGENTS[name]
    pick = random.Random(name).choice
    records = [
        agent.record.format(
            n=n + 1, place=pick(_PLACES), count=pick(range(2, 90)), item=pick(_ITEMS)
        )
        for n in range(_RECORDS)
    ]
    return "\n".join([f"{agent.job} Answer in one short sentence.", *records, agent.fact])


def _speak(model: ChatKVMem, name: str, state: State) -> State:
    history = state["histories"].get(name) or [{"role": "system", "content": _briefing(name)}]
    question = _AGENTS[name].questions[len(history) // 2]
    history = [*history, {"role": "user", "content": question}]
    answer = model.invoke(history)
    shown = "".join(c for c in " ".join(answer.text.split()) if c.isprintable())
    print(f"  {name}: {question}  ->  {shown}", flush=True)
    usage = answer.usage_metadata
    assert usage
    turn = answer.response_metadata["kvmem"] | {
        "prompt_tokens": usage["input_tokens"],
        "cached_tokens": usage["input_token_details"]["cache_read"],
    }
    history.append({"role": "assistant", "content": answer.text})
    return {"histories": state["histories"] | {name: history}, "turns": [*state["turns"], turn]}


def main(model_name: str, folder: Path) -> None:
    os.environ["LANGSMITH_TRACING"] = os.environ["LANGCHAIN_TRACING_V2"] = "false"
    model = ChatKVMem(model=model_name, cache_dir=folder / "cache", max_tokens=24, temperature=0)
    # Kernels compile on first use, which is no part of either time in the table.
    for words in (150, 170):
        model.engine.chat(
            [{"role": "user", "content": "go " * words}], agent="warm-up", max_tokens=2
        )
    model.engine.agents.delete("warm-up")

    graph = StateGraph(State)
    graph.add_sequence([(name, functools.partial(_speak, model, name)) for name in _AGENTS])
    graph.add_edge(START, next(iter(_AGENTS)))
    saved = folder / "histories.json"
    histories = json.loads(saved.read_text()) if saved.exists() else {}
    state = graph.compile().invoke({"histories": histories, "turns": []})
    saved.write_text(json.dumps(state["histories"]))
    (folder / "turns.json").write_text(json.dumps(state["turns"]))


if __name__ == "__main__":
    try:
        main(sys.argv[1], Path(sys.argv[2]))
    except KVMemError as error:
        sys.exit(f"Error: {error}")
