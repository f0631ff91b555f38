"""Apps on LangChain and LangGraph. Each is one person's thread."""

import datetime
import json
import random
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import (
    ClearToolUsesEdit,
    ContextEditingMiddleware,
    LLMToolSelectorMiddleware,
    SummarizationMiddleware,
    dynamic_prompt,
    wrap_model_call,
)
from langchain_core.messages import trim_messages
from langchain_core.tools import StructuredTool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from benchmarks.apps.stage import Stage
from kvmem.langchain import ChatKVMem

_WINDOW_TOKENS = 2000


def plain_agent(stage: Stage) -> None:
    _talk(stage, _agent(stage, ChatKVMem(stage)))


def clock(stage: Stage) -> None:
    """The time in the system prompt, as in LangGraph's starter template."""
    briefing = stage.prose(150)

    def system() -> str:
        return f"{briefing}\n\nSystem time: {datetime.datetime.now(datetime.UTC).isoformat()}"

    _talk(stage, _graph(stage, ChatKVMem(stage), system))


def memories(stage: Stage, **advice: Any) -> None:
    """The memories that match each question, in the system prompt."""
    briefing = stage.prose(150)

    def system() -> str:
        found = "\n".join(stage.prose(15) for _ in range(4))
        return f"{briefing}\n<memories>\n{found}\n</memories>"

    _talk(stage, _graph(stage, ChatKVMem(stage, **advice), system))


def retrieval(stage: Stage, **advice: Any) -> None:
    """Retrieved passages in the system prompt, by `@dynamic_prompt`."""

    @dynamic_prompt
    def with_passages(request: Any) -> str:
        passages = "\n\n".join(stage.prose(100) for _ in range(2))
        return f"Answer from the context. Say so if it has no answer.\n\nContext:\n{passages}"

    model = ChatKVMem(stage, **advice)
    _talk(stage, create_agent(model, middleware=[with_passages], checkpointer=InMemorySaver()))


def trimming(stage: Stage) -> None:
    @wrap_model_call
    def trim(request: Any, handler: Any) -> Any:
        kept = trim_messages(
            request.messages,
            max_tokens=_WINDOW_TOKENS,
            token_counter="approximate",
            start_on="human",
        )
        return handler(request.override(messages=kept))

    _talk(stage, _agent(stage, ChatKVMem(stage), trim))


def summaries(stage: Stage, **advice: Any) -> None:
    model = ChatKVMem(stage)
    summariser = SummarizationMiddleware(model, trigger=("tokens", _WINDOW_TOKENS), **advice)
    _talk(stage, _agent(stage, model, summariser))


def context_editing(stage: Stage) -> None:
    editor = ContextEditingMiddleware(edits=[ClearToolUsesEdit(trigger=_WINDOW_TOKENS, keep=2)])
    _talk(stage, _agent(stage, ChatKVMem(stage), editor))


def tool_selection(stage: Stage, select: bool = True) -> None:
    """A selector picks three of twelve tools before each call. The picks here are random."""
    names = [f"lookup_{number}" for number in range(11)]
    others = [
        StructuredTool.from_function(stage.search_tool(), name=name, description=stage.prose(25))
        for name in names
    ]
    picks = random.Random(0)

    def script(messages: Any, options: dict[str, Any]) -> dict[str, Any]:
        if options.get("response_format"):
            return stage.say(json.dumps({"tools": ["search", *picks.sample(names, 2)]}))
        return stage.answer_or_search(messages, options)

    stage.script = script
    middleware = [LLMToolSelectorMiddleware(max_tools=3)] if select else []
    _talk(stage, _agent(stage, ChatKVMem(stage), *middleware, tools=others))


def _agent(stage: Stage, model: ChatKVMem, *middleware: Any, tools: Any = ()) -> Any:
    return create_agent(
        model,
        [stage.search_tool(), *tools],
        system_prompt=stage.prose(150),
        middleware=middleware,
        checkpointer=InMemorySaver(),
    )


def _graph(stage: Stage, model: ChatKVMem, system: Any) -> Any:
    """A model node and a tool node. `system()` gives the system prompt of each call."""
    tools = [stage.search_tool()]

    def call_model(state: MessagesState) -> dict[str, Any]:
        reply = model.bind_tools(tools).invoke([("system", system()), *state["messages"]])
        return {"messages": [reply]}

    graph = StateGraph(MessagesState)
    graph.add_node(call_model)
    graph.add_node("tools", ToolNode(tools))
    graph.add_edge(START, "call_model")
    graph.add_conditional_edges("call_model", tools_condition)
    graph.add_edge("tools", "call_model")
    return graph.compile(InMemorySaver())


def _talk(stage: Stage, graph: Any) -> None:
    for question in stage.questions():
        graph.invoke({"messages": [("user", question)]}, {"configurable": {"thread_id": "1"}})
