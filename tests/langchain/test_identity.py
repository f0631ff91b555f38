"""One model object serves every agent in these tests."""

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware, dynamic_prompt, wrap_model_call
from langchain_core.messages import HumanMessage, SystemMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Send

from tests.langchain.helpers import PAGE, Recorder, agent, joined, prompt_tokens, reused, weather
from tests.tiny import text

HELLO = {"messages": [HumanMessage("Hello")]}


def speaker(model, briefing="Be brief."):
    return lambda state: {"messages": model.invoke([SystemMessage(briefing), *state["messages"]])}


def sequence(checkpointer=None, **nodes):
    graph = StateGraph(MessagesState).add_sequence(list(nodes.items()))
    return graph.add_edge(START, next(iter(nodes))).compile(checkpointer)


def agents_of(graph, input=HELLO, **configurable):
    recorder = Recorder()
    graph.invoke(input, {"callbacks": [recorder], "configurable": configurable})
    return recorder.agents


def thread(name):
    return {"configurable": {"thread_id": name}}


async def test_nodes_keep_their_ids_however_the_graph_runs(chat):
    model = chat()

    def critic(state):
        return {"messages": joined(model.stream(state["messages"]))}

    graph = sequence(researcher=speaker(model), critic=critic)
    recorder = Recorder()
    config = {"callbacks": [recorder]}
    graph.invoke(HELLO, config)
    await graph.ainvoke(HELLO, config)
    tokens = list(graph.stream(HELLO, config, stream_mode="messages"))
    events = [event["event"] async for event in graph.astream_events(HELLO, config)]

    assert recorder.agents == ["langchain/researcher", "langchain/critic"] * 4
    assert {metadata["langgraph_node"] for _, metadata in tokens} == {"researcher", "critic"}
    assert "on_chat_model_stream" in events
    listed = model.engine.agents.list(namespace=model.namespace)
    assert {entry.id for entry in listed} == set(recorder.agents)


async def test_async_nodes(chat):
    model = chat()

    async def asker(state):
        return {"messages": await model.ainvoke(state["messages"])}

    async def streamer(state):
        return {"messages": joined([chunk async for chunk in model.astream("Hi")])}

    _, *replies = (await sequence(asker=asker, streamer=streamer).ainvoke(HELLO))["messages"]
    assert [agent(reply) for reply in replies] == ["langchain/asker", "langchain/streamer"]


def test_one_subgraph_in_two_places(chat):
    team = sequence(writer=speaker(chat()))
    ids = agents_of(sequence(red=team, blue=team))
    assert ids == ["langchain/red/writer", "langchain/blue/writer"]


def test_parallel_workers_each_keep_a_cache(chat):
    model = chat()
    graph = StateGraph(MessagesState).add_node("worker", speaker(model))
    documents = [text(200, seed) for seed in range(6)]
    sends = [Send("worker", {"messages": [HumanMessage(document)]}) for document in documents]
    graph = graph.add_conditional_edges(START, lambda state: sends).compile()
    for again in (False, True):
        replies = graph.invoke({"messages": []})["messages"]
        assert [agent(reply) for reply in replies] == [f"langchain/worker#{n}" for n in range(6)]
        assert all((reused(reply) > 200 - PAGE) == again for reply in replies)


def test_threads_own_their_histories_and_share_the_briefing(chat):
    graph = sequence(InMemorySaver(), helper=speaker(chat(), text(300)))

    def turn(name, seed):
        return graph.invoke({"messages": text(200, seed)}, thread(name))["messages"][-1]

    first, other, second = turn("one", 1), turn(2, 2), turn("one", 3)
    assert agent(first) == agent(second) == "langchain/helper@one"
    assert agent(other) == "langchain/helper@2"
    assert reused(other) >= 300 - PAGE
    assert reused(second) >= prompt_tokens(first) - PAGE


def test_named_and_unnamed_agents(chat):
    model = chat()
    named = create_agent(model, name="researcher")
    assert agents_of(named) == ["langchain/researcher"]
    assert agents_of(sequence(researcher=named)) == ["langchain/researcher"]
    assert agents_of(sequence(step=named)) == ["langchain/step/researcher"]
    assert agents_of(sequence(step=create_agent(model))) == ["langchain/step"]

    poet, judge = (create_agent(model, system_prompt=role) for role in ("Rhyme.", "Judge."))
    (poets,) = agents_of(poet)
    messages = [{"role": "system", "content": "Rhyme."}, {"role": "user", "content": "Hello"}]
    assert poets == model.engine.chat(messages, max_tokens=1).cache.agent
    assert agents_of(poet) == [poets] != agents_of(judge)


def test_a_thread_identifies_an_unnamed_agent_whose_system_prompt_changes(chat):
    @dynamic_prompt
    def retrieved(request):
        return f"Answer from this: {text(40, len(request.messages))}"

    rag = create_agent(chat(), middleware=[retrieved], checkpointer=InMemorySaver())
    turns = [agents_of(rag, thread_id=name) for name in ("t", "t", "u")]
    assert turns == [["langchain/model@t"], ["langchain/model@t"], ["langchain/model@u"]]


@pytest.mark.parametrize("name", ["researcher", None])
def test_priming_reaches_the_agent_that_calls_later(chat, name):
    model = chat()
    briefing = text(300)
    primed = model.prime([SystemMessage(briefing)], thread("t"), name=name, tools=[weather])
    graph = create_agent(model, [weather], system_prompt=briefing, name=name)
    reply = graph.invoke(HELLO, thread("t"))["messages"][1]
    assert agent(reply) == primed.cache.agent
    assert reused(reply) > primed.usage.prompt_tokens - PAGE > 300


@pytest.mark.parametrize(("name", "expected"), [("helper", "tools/helper"), (None, "tools/boss")])
def test_an_agent_inside_a_tool_is_not_its_caller(chat, name, expected):
    model = chat(max_tokens=100)
    helper = create_agent(model, name=name)

    @tool(return_direct=True)
    def delegate() -> str:
        """Ask the helper."""
        return helper.invoke(HELLO)["messages"][-1].text

    @wrap_model_call
    def insist(request, handler):
        return handler(request.override(tool_choice="delegate"))

    boss = create_agent(model, [delegate], name="boss", middleware=[insist])
    assert agents_of(boss) == ["langchain/boss", f"langchain/{expected}"]


@pytest.mark.parametrize("stream_mode", ["values", "messages"])
def test_the_summariser_has_its_own_cache(chat, stream_mode):
    model = chat()
    summariser = SummarizationMiddleware(model, trigger=("fraction", 0.01), keep=("messages", 1))
    writer = create_agent(model, name="writer", middleware=[summariser])
    recorder = Recorder()
    history = {"messages": [("user", text(600)), ("assistant", "Yes"), ("user", "Go on")]}
    list(writer.stream(history, {"callbacks": [recorder]}, stream_mode=stream_mode))
    assert recorder.agents == ["langchain/writer/summarization", "langchain/writer"]


def test_tasks_of_the_functional_api(chat):
    model = chat()

    @task
    def draft(topic):
        return model.invoke(topic).text

    @entrypoint()
    def essay(topic):
        return draft(topic).result()

    assert agents_of(essay, "Tides") == ["langchain/essay/draft"]


async def test_a_bare_call_takes_its_identity_from_its_config(chat):
    model = chat()
    config = {"metadata": {"kvmem_agent": "critic"}, **thread("t")}
    replies = [
        model.invoke("Hi", config),
        await model.ainvoke("Hi", config),
        joined(model.stream("Hi", config)),
        joined([chunk async for chunk in model.astream("Hi", config)]),
        *model.with_config(config).batch(["Hi"]),
    ]
    assert {agent(reply) for reply in replies} == {"langchain/critic@t"}


def test_a_fixed_agent_wins(chat):
    model = chat(agent="mine")
    assert agents_of(sequence(node=speaker(model)), thread_id="t") == ["mine"]
    assert agent(model.invoke("Hi", agent="yours")) == "yours"
