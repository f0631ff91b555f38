"""Recorded conversations as whole jobs, beside mlx-lm with its prompt cache, and llama.cpp.

    python -m benchmarks.traces --model M FILE.jsonl ... [--at-once 1 8] [--conversations N]
        [--llama-cpp "llama-server -m FILE.gguf -ngl 99 -fa on"]

A line has `messages`, and `tools` or null. In a group chat, `agents` maps each name to its system
prompt. Each recorded reply is asked for in turn. The whole model runs and samples greedily, and
the recorded token then replaces its choice, in kvmem and in mlx-lm. So any weights will do, and
the drafter sees a token only once it has been spoken. The peers' prompts are tokenized beforehand.
llama.cpp writes a reply of the same length instead, and so prefills each recorded reply once more.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import json
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.models.cache import LRUPromptCache, make_prompt_cache

from benchmarks.common import publish
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.recordings import Turn, turns_of
from kvmem import Engine
from kvmem_core.bench.contenders import MlxLm
from kvmem_core.bench.instruments import Instruments
from kvmem_core.bench.prompts import Prompts
from kvmem_core.bench.speed import in_new_process
from kvmem_core.cli.text import read_text

CONTENDERS = ("kvmem", "no drafts", "mlx-lm")


def with_kvmem(model: str, talks: list[list[Turn]], at_once: int, drafts: bool) -> dict[str, Any]:
    script, totals = {tuple(t.prompt): t.reply for talk in talks for t in talk}, []

    def hold(talk: list[Turn]) -> None:
        for turn in talk:
            options = {"agent": turn.agent, "tools": turn.tools, "max_tokens": len(turn.reply)}
            usage = engine.chat(turn.messages, temperature=0, **options).usage
            totals.append((usage.completion_tokens, usage.accepted_tokens, usage.drafted_tokens))
            assert usage.completion_tokens == len(turn.reply), (usage, len(turn.reply))

    with (
        tempfile.TemporaryDirectory() as folder,
        Engine(model, cache_dir=folder, speculate=drafts, progress=False) as engine,
        ThreadPoolExecutor(at_once) as threads,
    ):
        Instruments(engine).dictate(script)
        steps, start = Instruments(engine).record_steps(), time.perf_counter()
        list(threads.map(hold, talks))
        seconds = time.perf_counter() - start
    tokens, accepted, drafted = map(sum, zip(*totals, strict=True))
    long = sum(step.end - step.start for step in steps if step.prefilled)
    figures = {"seconds": seconds, "tokens": tokens, "accepted": accepted, "drafted": drafted}
    return figures | {"steps": len(steps), "seconds in prefills": long}


def _dictated(reply: list[int]) -> Callable[[mx.array], mx.array]:
    tokens = itertools.chain(reply, itertools.repeat(0))
    return lambda logprobs: mx.argmax(logprobs, axis=-1) * 0 + next(tokens)


def _alone(model: Any, talks: list[list[Turn]], stored: LRUPromptCache) -> None:
    for turn in itertools.chain(*talks):
        cache, rest = stored.fetch_nearest_cache("", turn.prompt)
        cache, sampler = cache or make_prompt_cache(model), _dictated(turn.reply)
        options = {"prompt_cache": cache, "max_tokens": len(turn.reply), "sampler": sampler}
        said = [token for token, _ in generate_step(mx.array(rest), model, **options)]
        assert said == turn.reply
        stored.insert_cache("", turn.prompt + said, cache)


def _batched(model: Any, talks: list[list[Turn]], stored: LRUPromptCache, at_once: int) -> None:
    generator, waiting, running = BatchGenerator(model), collections.deque(talks), {}

    def start(talk: list[Turn]) -> None:
        if talk := talk or (waiting.popleft() if waiting else []):
            cache, rest = stored.fetch_nearest_cache("", talk[0].prompt)
            lengths, samplers = [len(talk[0].reply)], [_dictated(talk[0].reply)]
            running[generator.insert([rest], lengths, [cache], samplers=samplers)[0]] = talk

    for _ in range(at_once):
        start([])
    while running:
        for response in (r for r in generator.next_generated() if r.finish_reason):
            turn, *rest = running.pop(response.uid)
            stored.insert_cache("", turn.prompt + turn.reply, response.prompt_cache)
            start(rest)
    generator.close()


def with_mlx_lm(model: Any, talks: list[list[Turn]], at_once: int) -> dict[str, Any]:
    stored, start = LRUPromptCache(max_size=64, max_bytes=24 << 30), time.perf_counter()
    if at_once == 1:  # its single-sequence loop is the faster one
        _alone(model, talks, stored)
    else:
        _batched(model, talks, stored, at_once)
    mx.synchronize()
    return {"seconds": time.perf_counter() - start}


def measure(name: str, args: argparse.Namespace) -> dict[str, Any]:
    prompts, results = Prompts(args.model, ""), {}
    files = [read_text(file).splitlines()[args.skip :][: args.conversations] for file in args.files]
    lines = filter(None, itertools.chain(*itertools.zip_longest(*files)))  # the files take turns
    talks = [talk for line in lines if (talk := list(turns_of(json.loads(line), prompts)))]
    if name == "llama.cpp":
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.closing(LlamaCpp(args.llama_cpp, prompts, Path(folder))) as server,
        ):
            return {f"{count} at once": server.replay(talks, count) for count in args.at_once}
    if name == "mlx-lm":
        run = functools.partial(with_mlx_lm, MlxLm(args.model, prompts, Path()).model)
    else:
        run = functools.partial(with_kvmem, args.model, drafts=name == "kvmem")
    for at_once in args.at_once:
        run([talk[:1] for talk in talks[: max(2, at_once // 2)]], at_once=at_once)  # it compiles
        results[f"{at_once} at once"] = run(talks, at_once=at_once)
        print(name, results, file=sys.stderr, flush=True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--at-once", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--conversations", type=int, help="take only so many from each file")
    parser.add_argument("--skip", type=int, default=0, help="leave out the first of each file")
    parser.add_argument("--only", choices=CONTENDERS, nargs="+", default=CONTENDERS)
    parser.add_argument("--llama-cpp", metavar="COMMAND", help="also time this llama-server")
    parser.add_argument("--json", type=Path, help="also write the results here")
    args = parser.parse_args()
    names = [*args.only, "llama.cpp"] if args.llama_cpp else args.only
    results = {name: in_new_process(measure, name, args) for name in names}
    rows = [
        {"": label} | {f"{name}, s": f"{results[name][label]['seconds']:.1f}" for name in results}
        for label in results[args.only[0]]
    ]
    publish(rows, results, args.json)


if __name__ == "__main__":
    main()
