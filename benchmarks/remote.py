"""What the shared tier costs, and how much sooner it gives a first token than a prefill does.

    python -m benchmarks.remote --text FILE --remote URL [--tokens 1024 4096]

One engine reads a history and uploads it. A second, with its own folder, takes the next turn.
An upload is timed from the end of the local save. A fetch includes the checksums and writing to
the local disk. The agents are deleted afterwards.
"""

import collections
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

from benchmarks.common import arguments, publish, read_prompts, turn
from kvmem import Engine
from kvmem_core.bench.instruments import Instruments
from kvmem_core.bench.prompts import Prompts
from kvmem_core.bench.report import summary

MB = 1e6


class Meter:
    """Counts the bytes that an engine uploads, and times its last fetch."""

    def __init__(self, engine: Engine) -> None:
        self.sent, self.fetch_seconds = 0, 0.0
        shared = Instruments(engine).shared_tier
        put, fetch = shared.bucket.put, shared.fetch

        def counted(objects: Iterable[tuple[str, bytes]]) -> Iterator[tuple[str, bytes]]:
            for path, data in objects:
                self.sent += len(data)
                yield path, data

        def timed(*args: Any) -> None:
            start = time.perf_counter()
            fetch(*args)
            self.fetch_seconds = time.perf_counter() - start

        shared.bucket.put, shared.fetch = lambda objects: put(counted(objects)), timed


def upload_seconds(engine: Engine) -> float:
    Instruments(engine).save_to_disk()
    start = time.perf_counter()
    engine.flush()
    if engine.stats().pending_uploads:
        raise SystemExit("the shared tier did not take an upload")
    return time.perf_counter() - start


def measure(engines: list[Engine], meters: list[Meter], source: Prompts, tokens: int) -> dict:
    (first, second), agent = engines, uuid.uuid4().hex
    options: dict[str, Any] = {"agent": agent, "max_tokens": 1, "temperature": 0}
    options["namespace"] = agent  # so that no run reuses another's pages
    for meter in meters:
        meter.sent = 0
    messages = source.briefing(tokens)
    cold = first.chat(messages, **options)
    sending = upload_seconds(first)
    size = meters[0].sent
    messages = turn(messages, cold.text, "Go on.")
    resumed = second.chat(messages, **options)
    if resumed.cache.source != "remote":
        raise SystemExit(f"the second engine did not fetch: {resumed.cache.reason}")
    turn_seconds = upload_seconds(second)
    first.agents.evict(agent, namespace=agent)
    local = first.chat(messages, **options)
    for engine in engines:
        engine.agents.delete(agent, namespace=agent)
    return {
        "Bytes a token": size / cold.usage.prompt_tokens,
        "Upload, MB/s": size / MB / sending,
        "Fetch, MB/s": size / MB / meters[1].fetch_seconds,
        "First token cold, ms": 1000 * cold.timing.first_token,
        "From the shared tier, ms": 1000 * resumed.timing.first_token,
        "From the disk, ms": 1000 * local.timing.first_token,
        "Next turn's upload, kB": meters[1].sent / 1000,
        "Next turn's upload, ms": 1000 * turn_seconds,
    }


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--remote", required=True, help="s3://BUCKET/PREFIX or file:///FOLDER")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1024, 4096])
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    source = read_prompts(args)
    results: dict[int, dict[str, list[float]]] = {}
    with (
        tempfile.TemporaryDirectory() as folder,
        Engine(args.model, cache_dir=f"{folder}/a", remote_cache=args.remote) as first,
        Engine(args.model, cache_dir=f"{folder}/b", remote_cache=args.remote) as second,
    ):
        engines = [first, second]
        meters = [Meter(engine) for engine in engines]
        measure(engines, meters, source, min(args.tokens))  # kernels compile in this run
        for tokens in args.tokens:
            results[tokens] = collections.defaultdict(list)
            for _ in range(args.runs):
                for name, value in measure(engines, meters, source, tokens).items():
                    results[tokens][name].append(value)
    rows = [
        {"Tokens": tokens} | {name: summary(values) for name, values in figures.items()}
        for tokens, figures in results.items()
    ]
    publish(rows, results, args.json)


if __name__ == "__main__":
    main()
