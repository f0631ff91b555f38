"""llama.cpp's `llama-server` as a contender. It gets token ids, so tokenizing is not timed."""

import contextlib
import itertools
import queue
import shlex
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx

from benchmarks.recordings import Turn
from kvmem_core.bench.contenders import GREEDY, drop_from_page_cache
from kvmem_core.bench.prompts import Messages, Prompts

_START_SECONDS = 120
_SPARE_TOKENS = 1024
_WARM_UP_TOKENS = 64
_LOST_TOKENS = 32  # of a stored history, in a turn that still counts as resumed


class LlamaCpp:
    """`command` is the server's path and options, such as `llama-server -m FILE -t 2 -fa on`."""

    def __init__(self, command: str, prompts: Prompts, folder: Path) -> None:
        self._command = [*shlex.split(command), "--slot-save-path", str(folder)]
        self._prompts = prompts
        self._folder = folder
        self._running = contextlib.ExitStack()
        self._shape = (0, 0)
        self._stored = 0

    @contextlib.contextmanager
    def _server(self, slots: int, context: int) -> Iterator[httpx.Client]:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        options = (
            f"--offline --host 127.0.0.1 --port {port} -np {slots} -c {slots * context} -cram 0"
        )
        quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with (
            subprocess.Popen([*self._command, *options.split()], **quiet) as process,
            httpx.Client(
                base_url=f"http://127.0.0.1:{port}", timeout=3600, trust_env=False
            ) as http,
        ):
            try:
                deadline = time.monotonic() + _START_SECONDS
                while not _is_up(http):
                    if process.poll() is not None or time.monotonic() > deadline:
                        raise SystemExit(f"{shlex.join(self._command)} did not start")
                    time.sleep(0.1)
                yield http
            finally:
                process.terminate()

    def _fit(self, slots: int, tokens: int) -> None:
        """A server with just the slots that a measurement needs, which is its fastest."""
        if self._shape != (shape := (slots, tokens // 256 * 256 + _SPARE_TOKENS)):
            self._running.close()
            self._http, self._shape = self._running.enter_context(self._server(*shape)), shape

    def _post(self, path: str, **body: Any) -> Any:
        return self._http.post(path, json=body).raise_for_status().json()

    def _complete(self, ids: list[int], tokens: int = 1, **more: Any) -> Any:
        """Return the server's own timings."""
        greedy = {"temperature": 0, "top_k": 1, "ignore_eos": True}
        body = {"prompt": ids, "n_predict": tokens, "id_slot": 0} | greedy | more
        return self._post("/completion", **body)["timings"]

    def cold(self, messages: Messages, tokens: int = 1) -> float:
        ids = self._prompts.encode(messages)
        self._fit(1, len(ids))
        start = time.perf_counter()
        self._complete(ids, tokens, cache_prompt=False)
        return time.perf_counter() - start

    def store(self, history: Messages) -> int:
        ids = self._prompts.encode_history(history)
        self._fit(1, len(ids))
        self._complete(ids)
        self._stored = len(ids)
        self._post("/slots/0?action=save", filename="slot")
        return (self._folder / "slot").stat().st_size

    def resume(self, messages: Messages, source: str, tokens: int = 1) -> float:
        ids = self._prompts.encode(messages)
        if source != "memory":
            self._post("/slots/0?action=erase")
        if source == "disk":
            drop_from_page_cache(self._folder)
        start = time.perf_counter()
        if source != "memory":
            self._post("/slots/0?action=restore", filename="slot")
        assert self._complete(ids, tokens)["prompt_n"] < len(ids) - self._stored + _LOST_TOKENS
        return time.perf_counter() - start

    def decode(
        self,
        prompts: list[Messages],
        tokens: int,
        repeats: int,
        options: Mapping[str, Any] = GREEDY,
    ) -> list[float]:
        ids = [self._prompts.encode(messages, **options) for messages in prompts]
        sampling = {
            name: options[name] for name in options.keys() & {"temperature", "top_p", "top_k"}
        }
        self._fit(len(ids), max(map(len, ids)) + tokens)
        for slot, prompt in enumerate(ids):
            self._complete(prompt, id_slot=slot)

        def milliseconds(slot: int) -> float:
            return self._complete(ids[slot], tokens, id_slot=slot, **sampling)["predicted_ms"]

        with ThreadPoolExecutor(len(ids)) as threads:
            runs = [max(threads.map(milliseconds, range(len(ids)))) for _ in range(repeats)]
        return [1000 * (tokens - 1) * len(ids) / slowest for slowest in runs]

    def replay(self, talks: Sequence[Sequence[Turn]], at_once: int) -> dict[str, Any]:
        """Hold recorded conversations. Each agent of a running one has a slot of its own.

        The server cannot be dictated to. It writes as many tokens as the recorded reply has, and
        then prefills the recorded one with the next turn.
        """
        most_agents = max(len({turn.agent for turn in talk}) for talk in talks)
        longest = max(len(turn.prompt) + len(turn.reply) for talk in talks for turn in talk)
        self.forget()
        self._fit(at_once * most_agents, longest)
        first_slots: queue.SimpleQueue[int] = queue.SimpleQueue()
        for number in range(at_once):
            first_slots.put(number * most_agents)

        def hold(talk: Sequence[Turn]) -> list[Any]:
            first = first_slots.get()
            agents = dict.fromkeys(turn.agent for turn in talk)
            slots = {agent: slot for slot, agent in enumerate(agents, first)}
            try:
                return [
                    self._complete(t.prompt, len(t.reply), id_slot=slots[t.agent]) for t in talk
                ]
            finally:
                first_slots.put(first)

        self._complete([0] * _WARM_UP_TOKENS, 8)
        with ThreadPoolExecutor(at_once) as threads:
            start = time.perf_counter()
            timings = list(itertools.chain(*threads.map(hold, talks)))
            seconds = time.perf_counter() - start
        return {
            "seconds": seconds,
            "tokens": sum(timing["predicted_n"] for timing in timings),
            "prefilled": sum(timing["prompt_n"] for timing in timings),
        }

    def forget(self) -> None:
        self._running.close()
        self._shape = (0, 0)

    close = forget


def _is_up(http: httpx.Client) -> bool:
    try:
        return http.get("/health").is_success
    except httpx.TransportError:
        return False
