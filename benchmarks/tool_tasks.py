"""Tool tasks done right by a model left to itself, and by the same model under kvmem.

    python -m benchmarks.tool_tasks --model M --out FOLDER [--only kvmem] [--tasks NAME ...]

`unconstrained` has a 16-bit cache, a prompt from the tokenizer's own template and no grammar, and
its calls are read leniently. It suits models that write a call as JSON with a name and arguments.
`kvmem` has the defaults, and `kvmem-16` shows whether a difference is due to the 4-bit cache.
All are greedy. Results are appended to FOLDER as they come, and a second run does what is left.
"""

import argparse
import datetime
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

from mlx_lm.utils import load_tokenizer

from benchmarks.tool_tasks_set import TASKS, Task
from benchmarks.tool_tasks_tools import TOOLS, Json
from kvmem import Engine
from kvmem_core.bench.instruments import Instruments
from kvmem_core.bench.report import table
from kvmem_core.model.files import locate

SYSTEM = "You are a helpful assistant. Be brief."
DATE = datetime.date(2024, 7, 26)  # fixed, so that a run can be repeated
_AT_ONCE = 16
_MAX_TOKENS = {"no call": 48, "long text": 400, "reasoning": 400}
_CLOCK = re.compile(r"""strftime_now\(["'](.*?)["']\)""")
_CALL = re.compile(r'{\s*"name"')


class Turn(NamedTuple):
    message: Json  # for the next prompt
    calls: list[tuple[str, Json]]
    invalid: list[str]


class KVMem:
    def __init__(self, model: str, **options: int) -> None:
        self.engine = Engine(model, disk_budget=0, **options)

    def turn(self, task: Task, messages: list[Json], **options: object) -> Turn:
        reply = self.engine.chat(
            messages,
            tools=TOOLS[task.tools],
            reasoning=task.kind == "reasoning",
            template_date=DATE,
            **options,
        )
        message: Json = {"role": "assistant", "content": reply.text}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        for call in reply.tool_calls:
            function = {"name": call.name, "arguments": json.dumps(call.arguments)}
            entry = {"id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(entry)
        calls = [(call.name, call.arguments) for call in reply.tool_calls]
        return Turn(message, calls, [call.arguments for call in reply.invalid_tool_calls])


class Unconstrained:
    """Borrows the engine's kernels and batching: token ids go in, and token ids come out."""

    def __init__(self, model: str) -> None:
        self.engine = Engine(model, disk_budget=0, kv_bits=16)
        self._complete = Instruments(self.engine).complete
        self._tokenizer = load_tokenizer(locate(model))._tokenizer
        source = self._tokenizer.chat_template
        self._tokenizer.chat_template = _CLOCK.sub(lambda m: repr(DATE.strftime(m[1])), source)

    def turn(self, task: Task, messages: list[Json], **options: object) -> Turn:
        prompt = self._tokenizer.apply_chat_template(
            messages,
            tools=TOOLS[task.tools],
            add_generation_prompt=True,
            enable_thinking=task.kind == "reasoning",
            return_dict=False,
        )
        tokens = self._complete(prompt, **options)
        text = self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        text = text.removesuffix(self._tokenizer.eos_token)
        return read_turn(text)


def read_turn(text: str) -> Turn:
    """Every JSON object that starts with "name" is a call, with or without its tags."""
    turn = Turn({"role": "assistant", "content": text}, [], [])
    rest = text.rpartition("</think>")[2]
    while start := _CALL.search(rest):
        rest = rest[start.start() :]
        try:
            call, end = json.JSONDecoder(strict=False).raw_decode(rest)
            if isinstance(arguments := call.get("arguments", {}), str):
                arguments = json.loads(arguments)
            turn.calls.append((call["name"], dict(arguments)))
        except (ValueError, TypeError):
            turn.invalid.append(rest)
            break
        rest = rest[end:]
    return turn


CONTENDERS = {
    "unconstrained": Unconstrained,
    "kvmem": KVMem,
    "kvmem-16": lambda model: KVMem(model, kv_bits=16),
}


def attempt(contender: KVMem | Unconstrained, task: Task) -> Json:
    """Run a task until it has all its calls. `fault` is what ended it sooner, if anything."""
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": task.prompt}]
    wanted, limit = list(task.calls), _MAX_TOKENS.get(task.kind, 160)

    def result(fault: str | None) -> Json:
        made = len(task.calls) - len(wanted)
        return {"task": task.name, "fault": fault, "right_calls": made, "messages": messages[1:]}

    while True:
        turn = contender.turn(task, messages, agent=task.name, temperature=0, max_tokens=limit)
        messages.append(turn.message)
        for at, call in enumerate(turn.calls):
            if not (found := next((one for one in wanted if one.matches(*call)), None)):
                return result(f"wrong call: {call}")
            wanted.remove(found)
            answer = {"role": "tool", "content": found.result}
            if "tool_calls" in turn.message:
                answer["tool_call_id"] = turn.message["tool_calls"][at]["id"]
            messages.append(answer)
        if turn.invalid:
            return result(f"invalid call: {turn.invalid[0]}")
        if not turn.calls and (wanted or not turn.message["content"].strip()):
            return result("no call" if wanted else "no answer")
        if not wanted:
            return result(None)


def load(path: Path) -> dict[str, Json]:
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return {result["task"]: result for result in map(json.loads, lines)}


def run(name: str, model: str, tasks: list[Task], path: Path) -> None:
    done = load(path)
    if not (left := [task for task in tasks if task.name not in done]):
        return
    contender = CONTENDERS[name](model)
    with ThreadPoolExecutor(_AT_ONCE) as pool, contender.engine, path.open("a") as file:
        for future in as_completed([pool.submit(attempt, contender, task) for task in left]):
            result = future.result()
            print(json.dumps(result), file=file, flush=True)
            print(f"{time.process_time():.0f} s, {result['task']}: {result['fault'] or 'right'}")


def report(results: dict[str, dict[str, Json]]) -> None:
    rows = []
    for kind in [*dict.fromkeys(task.kind for task in TASKS), "all tasks"]:
        names = [task.name for task in TASKS if kind in (task.kind, "all tasks")]
        rows.append({"": kind})
        for contender, found in results.items():
            right = [not found[name]["fault"] for name in names if name in found]
            rows[-1][contender] = f"{sum(right)} of {len(right)}"
    rows.append({"": "right calls"})
    for contender, found in results.items():
        wanted = sum(len(task.calls) for task in TASKS if task.name in found)
        rows[-1][contender] = f"{sum(one['right_calls'] for one in found.values())} of {wanted}"
    print(table(rows))
    theirs, ours = results.get("unconstrained", {}), results.get("kvmem", {})
    for name in sorted(theirs.keys() & ours.keys()):
        if bool(theirs[name]["fault"]) != bool(ours[name]["fault"]):
            loser = "kvmem" if ours[name]["fault"] else "unconstrained"
            print(f"Only {loser} fails {name}: {results[loser][name]['fault']}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--out", type=Path, required=True, help="one folder for each model")
    parser.add_argument("--only", choices=CONTENDERS, nargs="*", default=["unconstrained", "kvmem"])
    parser.add_argument("--tasks", choices=[task.name for task in TASKS], nargs="+", metavar="NAME")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    tasks = [task for task in TASKS if not args.tasks or task.name in args.tasks]
    for name in args.only:
        run(name, args.model, tasks, args.out / f"{name}.jsonl")
    report({name: found for name in CONTENDERS if (found := load(args.out / f"{name}.jsonl"))})


if __name__ == "__main__":
    main()
