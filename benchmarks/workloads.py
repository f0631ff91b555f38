"""Whole jobs, with the cache and with nothing reused. Both run on our engine and its kernels.

    python -m benchmarks.workloads --text FILE [--tokens 16384] [--jobs phases experts]

phases      Ten agents speak in each of ten phases, and grow to `--tokens`. Memory holds a third.
experts     Ten experts, primed beforehand with `--tokens` each, answer twenty routed questions.
group-chat  Four AutoGen agents, with briefings of `--tokens`, take twelve turns.
crew        Three CrewAI agents, with such backstories, do nine tasks.
"""

import argparse
import asyncio
import os
import random
import tempfile
import time
from collections.abc import Callable
from typing import Any

from benchmarks.common import arguments, keep_loaded, never_stop, publish, read_prompts, turn
from kvmem import Engine
from kvmem_core.bench.instruments import Instruments
from kvmem_core.bench.prompts import Prompts
from kvmem_core.bench.report import summary

os.environ.update(
    CREWAI_DISABLE_TELEMETRY="true",
    CREWAI_DISABLE_VERSION_CHECK="true",
    CREWAI_TRACING_ENABLED="false",
    OTEL_SDK_DISABLED="true",
)

REPLY = {"max_tokens": 24, "temperature": 0}
Job = tuple[Engine, Callable[[], object]]


def phases(args: argparse.Namespace, prompts: Prompts, options: dict[str, Any]) -> Job:
    with Engine(args.model, disk_budget=0) as engine:
        budget = 10 * Instruments(engine).spec.bytes_at(args.tokens) // 3
    engine = Engine(args.model, memory_budget=budget, **options)
    size = args.tokens // 10 - REPLY["max_tokens"] - 12

    def run() -> None:
        talks = [[{"role": "user", "content": prompts.passage(size)}] for _ in range(10)]
        for _ in range(10):
            for number, messages in enumerate(talks):
                reply = engine.chat(messages, agent=str(number), **REPLY)
                talks[number] = turn(messages, reply.text, prompts.passage(size))

    return engine, run


def experts(args: argparse.Namespace, prompts: Prompts, options: dict[str, Any]) -> Job:
    engine = Engine(args.model, **options)
    documents = [prompts.briefing(args.tokens)[:1] for _ in range(10)]
    for number, document in enumerate(documents if options["disk_budget"] else ()):
        engine.prime(document, agent=str(number))
        engine.agents.evict(str(number))

    def run() -> None:
        for number in random.Random(0).choices(range(10), k=20):
            question = {"role": "user", "content": f"What about this? {prompts.passage(16)}"}
            engine.chat([*documents[number], question], agent=str(number), **REPLY)

    return engine, run


def group_chat(args: argparse.Namespace, prompts: Prompts, options: dict[str, Any]) -> Job:
    from autogen_agentchat.agents import AssistantAgent
    from autogen_agentchat.teams import RoundRobinGroupChat

    from kvmem.autogen import KVMemChatCompletionClient

    client = KVMemChatCompletionClient(model=args.model, **options, **REPLY)
    agents = [
        AssistantAgent(f"agent{number}", client, system_message=prompts.passage(args.tokens))
        for number in range(4)
    ]
    team = RoundRobinGroupChat([*agents], max_turns=12)
    return client.engine, lambda: asyncio.run(team.run(task="Compare what you have read."))


def crew(args: argparse.Namespace, prompts: Prompts, options: dict[str, Any]) -> Job:
    from crewai import Agent, Crew, Task

    from kvmem.crewai import KVMemLLM

    llm = KVMemLLM(model=args.model, **options, **REPLY)
    agents = [
        Agent(role=f"Reader {n}", goal="Explain.", backstory=prompts.passage(args.tokens), llm=llm)
        for n in range(3)
    ]
    tasks = [
        Task(description=f"Give fact {n}.", expected_output="A sentence.", agent=agents[n % 3])
        for n in range(9)
    ]
    return llm.engine, Crew(agents=[*agents], tasks=tasks).kickoff


JOBS = {"phases": phases, "experts": experts, "group-chat": group_chat, "crew": crew}


def measure(job: str, cached: bool, args: argparse.Namespace, prompts: Prompts) -> list[float]:
    """Return the seconds, those in prefills and in decodes, and the tokens prefilled."""
    with tempfile.TemporaryDirectory() as folder:
        options = {"cache_dir": folder, "disk_budget": "1TiB" if cached else 0, "progress": False}
        options["speculate"] = False  # replies that must run on repeat themselves
        engine, run = JOBS[job](args, prompts, options)
        with never_stop(engine):
            engine.chat(prompts.briefing(256), namespace="warm-up", **REPLY)
            if not cached:
                Instruments(engine).reuse_nothing()
            steps, start = Instruments(engine).record_steps(), time.perf_counter()
            run()
            seconds = time.perf_counter() - start
            spent = [sum(s.end - s.start for s in steps if (s.prefilled > 0) == p) for p in (1, 0)]
            return [seconds, *spent, sum(step.prefilled for step in steps)]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--jobs", choices=JOBS, nargs="*", default=list(JOBS))
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    prompts = read_prompts(args)
    keep_loaded(args.model)
    results, rows = {}, []
    for job in args.jobs:
        for label, cached in [("with the cache", True), ("without", False)]:
            runs = [measure(job, cached, args, prompts) for _ in range(args.repeats)]
            results[f"{job}, {label}"] = columns = list(zip(*runs, strict=True))
            names = "Seconds", "In prefills", "In decodes", "Tokens prefilled"
            rows.append(
                {"": f"{job}, {label}"} | dict(zip(names, map(summary, columns), strict=True))
            )
    publish(rows, results, args.json)


if __name__ == "__main__":
    main()
