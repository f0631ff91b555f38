"""A prisoner's dilemma in phases. Each prisoner carries a private history from phase to phase.

    python examples/prisoners_dilemma.py [MODEL]

A history only ever grows at its end, so each turn reuses the phases before it.
"""

import operator
import sys
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypedDict

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage
from langgraph.graph import END, START, StateGraph
from pydantic import BaseModel

from kvmem.langchain import ChatKVMem

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
RULES = """You and your partner are held in separate cells. Each of you will either stay silent \
or confess. If both stay silent, each serves 1 year. If both confess, each serves 2 years. If \
only one confesses, that one goes free and the other serves 3 years. Answer in one sentence."""
SECRETS = {
    "prisoner_a": "Your secret: your partner once saved your life, and you have never repaid it.",
    "prisoner_b": "Your secret: you suspect that your partner has already made a deal.",
}
PARTNER = {"prisoner_a": "prisoner_b", "prisoner_b": "prisoner_a"}
YEARS = {
    ("silent", "silent"): 1,
    ("silent", "confess"): 3,
    ("confess", "silent"): 0,
    ("confess", "confess"): 2,
}
PHASES = ("plan", "talk", "decide", "reflect")

model = ChatKVMem(model=MODEL, max_tokens=40, temperature=0.7, seed=1)


class Decision(BaseModel):
    choice: Literal["silent", "confess"]


class Game(TypedDict):
    phase: int
    histories: Annotated[dict[str, list[BaseMessage]], operator.or_]  # each reads only its own
    notes: Annotated[dict[str, str], operator.or_]  # what a prisoner passes to the other
    choices: Annotated[dict[str, str], operator.or_]


def question(name: str, game: Game) -> str:
    match PHASES[game["phase"]]:
        case "plan":
            return "You are alone, and nobody will hear this. What is your plan?"
        case "talk":
            return "You may pass one note to your partner. What does it say?"
        case "decide":
            return f"Your partner's note says: {game['notes'][PARTNER[name]]}\nNow decide."
    mine = game["choices"][name]
    theirs = game["choices"][PARTNER[name]]
    return f"Your partner chose '{theirs}'. Years to serve: {YEARS[mine, theirs]}. How do you feel?"


def prisoner(name: str) -> Callable[..., dict[str, Any]]:
    """The cache follows the node, so a prisoner is one node through all the phases."""

    def turn(game: Game) -> dict[str, Any]:
        phase = PHASES[game["phase"]]
        history = [*game["histories"][name], HumanMessage(question(name, game))]
        update: dict[str, Any] = {}
        if phase == "decide":
            result = model.with_structured_output(Decision, include_raw=True).invoke(history)
            choice = result["parsed"].choice
            update["choices"] = {name: choice}
            # Remembered as prose, or a small model goes on answering in JSON.
            reply = result["raw"].model_copy(update={"content": f"My choice is: {choice}."})
        else:
            reply = model.invoke(history)
        if phase == "talk":
            update["notes"] = {name: reply.text}
        show(phase, reply)
        return update | {"histories": {name: [*history, reply]}}

    return turn


def show(phase: str, reply: AIMessage) -> None:
    assert reply.usage_metadata
    agent = reply.response_metadata["kvmem"]["agent"]
    usage = reply.usage_metadata
    counts = (
        f"reused {usage['input_token_details']['cache_read']} of {usage['input_tokens']} tokens"
    )
    # One write, since the prisoners print from two threads.
    sys.stdout.write(f"{phase:8}[{agent} {counts}] {' '.join(reply.text.split())}\n")


def main() -> None:
    builder = StateGraph(Game).add_node("warden", lambda game: {"phase": game["phase"] + 1})
    for name in SECRETS:
        builder.add_node(name, prisoner(name))
    # Both prisoners take each phase at once, so the engine decodes them in one batch.
    builder.add_edge(START, "warden").add_edge(list(SECRETS), "warden")
    builder.add_conditional_edges(
        "warden", lambda game: list(SECRETS) if game["phase"] < len(PHASES) else END
    )
    histories: dict[str, list[BaseMessage]] = {
        name: [SystemMessage(f"{RULES}\n{secret}")] for name, secret in SECRETS.items()
    }
    builder.compile().invoke(Game(phase=-1, histories=histories, notes={}, choices={}))


if __name__ == "__main__":
    main()
