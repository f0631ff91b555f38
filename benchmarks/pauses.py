"""One agent streams while another takes turns in a long conversation: the stream's longest pause.

    python -m benchmarks.pauses --text FILE [--messages 20 1000] [--tiny]

Each run has the second agent take `--turns` turns, and gives the longest gap between two chunks
that the first agent's caller saw. The conversations alternate, and the table has the median run.
It exits 1 if the long conversation's pause is over twice the short one's.

A third conversation has the short one's messages and the long one's text. It shows what part of
the pause is the model's attention over a longer context. With `--tiny` the model is a random one
of one layer, so that its own time hides nothing.
"""

import contextlib
import itertools
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import shapes
from benchmarks.branches import TINY
from benchmarks.common import arguments, never_stop, publish, read_prompts, turn
from kvmem import Engine
from kvmem_core.bench.prompts import Messages, Prompts
from kvmem_core.bench.report import summary

REPLY_TOKENS = 8
THINK_SECONDS = 0.05  # between turns
# One printable token again and again, so that every step gives a chunk. In SmolLM2 it is a digit,
# which is never merged, so the next turn finds the reply in the cache.
STREAM = {"temperature": 0, "logit_bias": {33: 100}}


def conversation(prompts: Prompts, length: int, tokens: int) -> Messages:
    """Make `length` messages, of `tokens` each."""
    roles = ["system", "user", *["assistant", "user"] * (length // 2 - 1)]
    return [{"role": role, "content": prompts.passage(tokens)} for role in roles]


def longest_pause(engine: Engine, messages: Messages, questions: list[str]) -> float:
    """Return milliseconds. The conversation must be cached."""
    streaming = threading.Event()
    over = threading.Event()

    def listen() -> list[float]:
        arrivals = []
        hello = [{"role": "user", "content": "Go on for ever."}]
        with contextlib.closing(engine.stream(hello, agent="listener", **STREAM)) as chunks:
            for _ in chunks:
                arrivals.append(time.perf_counter())
                streaming.set()
                if over.is_set():
                    return arrivals
        raise RuntimeError("the stream filled the context before the turns were over")

    with ThreadPoolExecutor(1) as thread:
        listening = thread.submit(listen)
        try:
            streaming.wait(600)
            answer = "I see."
            for question in questions:
                messages = turn(messages, answer, question)
                reply = engine.chat(messages, agent="talker", max_tokens=REPLY_TOKENS, **STREAM)
                answer = reply.text
                time.sleep(THINK_SECONDS)
        finally:
            over.set()
        arrivals = listening.result()
    return 1000 * max(after - before for before, after in itertools.pairwise(arrivals))


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--messages", type=int, nargs=2, default=[20, 1000])
    parser.add_argument("--tokens", type=int, default=8, help="of text in each message")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args()
    prompts = read_prompts(args)
    few, many = args.messages
    talks = [
        conversation(prompts, few, args.tokens),
        conversation(prompts, many, args.tokens),
        conversation(prompts, few, args.tokens * many // few),
    ]
    pauses: list[list[float]] = [[] for _ in talks]
    with tempfile.TemporaryDirectory() as folder:
        model = args.model
        if args.tiny:
            model = Path(folder, "model")
            shapes.write(TINY, model, args.model)
        options = {"context_length": 1 << 16, "speculate": False, "progress": False}
        with never_stop(Engine(model, cache_dir=Path(folder, "cache"), **options)) as engine:
            tokens = [engine.count_tokens(messages) for messages in talks]
            for repeat in range(1 + args.repeats):
                for messages, runs in zip(talks, pauses, strict=True):
                    engine.prime(messages, agent="talker")
                    engine.flush()
                    # New questions in each run, or its turns would be whole hits in the cache.
                    questions = [prompts.passage(args.tokens) for _ in range(args.turns)]
                    pause = longest_pause(engine, messages, questions)
                    if repeat:  # the first run compiles kernels
                        runs.append(pause)
    rows = [
        {"Messages": len(messages), "Tokens": count, "Longest pause, ms": summary(runs)}
        for messages, count, runs in zip(talks, tokens, pauses, strict=True)
    ]
    publish(rows, pauses, args.json)
    short, long, _ = map(statistics.median, pauses)
    print(f"Beside {many} messages, the pause is {long / short:.2f} times that beside {few}.")
    sys.exit(long > 2 * short)


if __name__ == "__main__":
    main()
