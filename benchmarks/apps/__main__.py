"""How much of their prompts common apps reuse, with defaults and with the advised setting.

    python -m benchmarks.apps [--only clock trim] [--architecture lfm2] [--no-prefetch]

The frameworks, the adapters and the engine are real. The replies are dictated, so the counts
depend on the tokenizer and the chat template of --model, and a tiny random network can stand in
for its weights. A person pauses before each question, and a tool for half as long.

"Waited" is the prompt tokens that were computed while a caller waited, and "Reused" the share of
the others. "Computed" is every token that was prefilled, in the pauses too. It leaves out a prefill
of one token, which looks like a decode step.
"""

import argparse
import asyncio
import inspect
import os
import pkgutil
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.apps.stage import Stage, tiny_model
from benchmarks.common import publish
from kvmem_core.bench.prompts import Prompts
from kvmem_core.cli.text import built_in_text

_MEMORIES = {"volatile": "(?s)<memories>.*?</memories>"}
_PARTICIPANTS_LAST = "Roles:\n{roles}\n\nConversation:\n{history}\n\nName one of {participants}."


class App(NamedTuple):
    title: str
    function: str  # in this package
    advice: str = ""
    advised: dict[str, Any] | None = None  # the function's arguments that follow the advice


APPS = {
    "agent": App("LangChain: `create_agent`", "on_langchain:plain_agent"),
    "clock": App("LangGraph: the time in the system prompt", "on_langchain:clock"),
    "memories": App(
        "LangGraph: memories in the system prompt", "on_langchain:memories", "`volatile`", _MEMORIES
    ),
    "rag": App(
        "LangChain: RAG by `@dynamic_prompt`",
        "on_langchain:retrieval",
        "`volatile`",
        {"volatile": "(?s)Context:.*"},
    ),
    "trim": App("LangChain: `trim_messages`", "on_langchain:trimming"),
    "summaries": App(
        "LangChain: `SummarizationMiddleware`",
        "on_langchain:summaries",
        '`keep=("tokens", 500)`',
        {"keep": ("tokens", 500)},
    ),
    "editing": App("LangChain: `ContextEditingMiddleware`", "on_langchain:context_editing"),
    "selection": App(
        "LangChain: `LLMToolSelectorMiddleware`",
        "on_langchain:tool_selection",
        "a fixed tool list",
        {"select": False},
    ),
    "buffered": App("AutoGen: `BufferedChatCompletionContext`", "on_autogen:buffered"),
    "reflection": App(
        "AutoGen: `reflect_on_tool_use`",
        "on_autogen:reflection",
        "`max_tool_iterations=5`",
        {"max_tool_iterations": 5},
    ),
    "round-robin": App("AutoGen: `RoundRobinGroupChat`", "on_autogen:round_robin"),
    "selector": App(
        "AutoGen: `SelectorGroupChat`",
        "on_autogen:selector",
        "`{participants}` last",
        {"selector_prompt": _PARTICIPANTS_LAST},
    ),
    "crew": App(
        "CrewAI: a crew with `{topic}` in its roles",
        "on_crewai:sequential",
        "inputs in the tasks only",
        {"role_prefix": ""},
    ),
    "session": App("Agent Framework: a session", "on_agent_framework:session"),
    "provider": App(
        "Agent Framework: memories from a context provider",
        "on_agent_framework:context_provider",
        "`volatile`",
        _MEMORIES,
    ),
}


class Counts(NamedTuple):
    calls: int
    prompt: int
    waited: int
    computed: int


def run(app: App, arguments: dict[str, Any], stage: Stage) -> Counts:
    function = pkgutil.resolve_name(f"{__package__}.{app.function}")
    with stage:
        result = function(stage, **arguments)
        if inspect.iscoroutine(result):
            asyncio.run(result)
        stage.settle()
    prompt = sum(reply.usage.prompt_tokens for reply in stage.replies)
    cached = sum(reply.usage.cached_tokens for reply in stage.replies)
    computed = sum(step.prefilled for step in stage.steps)
    return Counts(len(stage.replies), prompt, prompt - cached, computed)


def row(title: str, setting: str, counts: Counts) -> dict[str, object]:
    return {
        "App": title,
        "Setting": setting,
        "Calls": counts.calls,
        "Prompt tokens": f"{counts.prompt:,}",
        "Reused": f"{1 - counts.waited / counts.prompt:.0%}",
        "Waited": f"{counts.waited:,}",
        "Computed": f"{counts.computed:,}",
    }


def total(runs: list[Counts]) -> Counts:
    return Counts(*map(sum, zip(*runs, strict=True)))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--architecture", default="llama", help="of the tiny network")
    parser.add_argument("--real-weights", action="store_true", help="run --model itself")
    parser.add_argument("--only", choices=APPS, nargs="+", default=list(APPS))
    parser.add_argument("--turns", type=int, default=16)
    parser.add_argument("--pause", type=float, default=0.5, help="a person's, in seconds")
    parser.add_argument("--prefetch", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--json", type=Path, help="also write the results here")
    return parser.parse_args()


def keep_frameworks_quiet(folder: str) -> None:
    """Switch off their telemetry, and keep CrewAI's files out of the user's folders."""
    os.environ.update(
        CREWAI_DISABLE_TELEMETRY="true",
        CREWAI_DISABLE_VERSION_CHECK="true",
        CREWAI_STORAGE_DIR=folder,
        CREWAI_TESTING="true",  # or it offers to upload a first trace
        CREWAI_TRACING_ENABLED="false",
        LANGCHAIN_TRACING_V2="false",
        LANGSMITH_TRACING="false",
        OTEL_SDK_DISABLED="true",
    )


def main() -> None:
    args = parse_arguments()
    text = built_in_text()
    rows = []
    results: dict[str, dict[str, Counts]] = {}
    with tempfile.TemporaryDirectory() as folder:
        keep_frameworks_quiet(folder)
        model = args.model
        if not args.real_weights:
            model = tiny_model(model, args.architecture, Path(folder, "model"))
        prompts = Prompts(model, "")

        def measure(name: str, setting: str, arguments: dict[str, Any]) -> Counts:
            print(f"{name}: {setting}", file=sys.stderr)
            options = {"cache_dir": tempfile.mkdtemp(dir=folder), "prefetch": args.prefetch}
            stage = Stage(prompts, text, args.turns, args.pause, model=model, **options)
            counts = run(APPS[name], arguments, stage)
            rows.append(row(APPS[name].title, setting, counts))
            return counts

        for name in args.only:
            app = APPS[name]
            defaults = measure(name, "defaults", {})
            advised = measure(name, app.advice, app.advised) if app.advised else defaults
            results[name] = {"defaults": defaults, "advised": advised}
    for setting in ("defaults", "advised"):
        rows.append(row("All", setting, total([runs[setting] for runs in results.values()])))
    publish(rows, results, args.json)


if __name__ == "__main__":
    main()
