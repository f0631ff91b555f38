"""llama.cpp's `llama-server` as a contender. It gets token ids, so tokenizing is not timed."""

import contextlib
import json
import shlex
import socket
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx

from benchmarks.common import Messages, Prompts

_START_SECONDS = 120
_SPARE_TOKENS = 1024


class LlamaCpp:
    """`command` is the server's path and options, such as `llama-server -m FILE -t 2 -fa on`."""

    def __init__(self, command: str, prompts: Prompts, folder: Path) -> None:
        self._command = [*shlex.split(command), "--slot-save-path", str(folder)]
        self._encode = prompts.encode
        self._folder = folder
        self._running = contextlib.ExitStack()
        self._shape = (0, 0)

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

    def _complete(self, ids: list[int], tokens: int = 1, **more: Any) -> tuple[Any, list[float]]:
        """The server's own timings, and when each token arrived."""
        body = {"prompt": ids, "n_predict": tokens, "id_slot": 0, "stream": True} | more
        greedy = {"temperature": 0, "top_k": 1, "ignore_eos": True}
        times: list[float] = []
        with self._http.stream("POST", "/completion", json=body | greedy) as response:
            for line in response.raise_for_status().iter_lines():
                if not line.startswith("data: "):  # it pings during a long prefill
                    continue
                event = json.loads(line.removeprefix("data: "))
                # It holds back a token that ends inside a character.
                times += [time.perf_counter()] * (event["tokens_predicted"] - len(times))
        return event["timings"], times

    def cold(self, messages: Messages, tokens: int = 1) -> list[float]:
        ids = self._encode(messages)
        self._fit(1, len(ids))
        start = time.perf_counter()
        return [end - start for end in self._complete(ids, tokens, cache_prompt=False)[1]]

    def store(self, history: Messages) -> int:
        ids = self._encode(history, reply=False)
        self._fit(1, len(ids))
        self._complete(ids)
        self._post("/slots/0?action=save", filename="slot")
        return (self._folder / "slot").stat().st_size

    def resume(self, messages: Messages, source: str, tokens: int = 1) -> list[float]:
        ids = self._encode(messages)
        if source == "disk":
            self._post("/slots/0?action=erase")
        start = time.perf_counter()
        if source == "disk":
            self._post("/slots/0?action=restore", filename="slot")
        timings, times = self._complete(ids, tokens)
        assert timings["prompt_n"] < 64
        return [end - start for end in times]

    def decode(self, prompts: list[Messages], tokens: int, repeats: int) -> list[float]:
        ids = [self._encode(messages) for messages in prompts]
        self._fit(len(ids), max(map(len, ids)) + tokens)
        for slot, prompt in enumerate(ids):
            self._complete(prompt, id_slot=slot)

        def milliseconds(slot: int) -> float:
            return self._complete(ids[slot], tokens, id_slot=slot)[0]["predicted_ms"]

        with ThreadPoolExecutor(len(ids)) as threads:
            runs = [max(threads.map(milliseconds, range(len(ids)))) for _ in range(repeats)]
        return [1000 * (tokens - 1) * len(ids) / slowest for slowest in runs]

    def forget(self) -> None:
        self._running.close()
        self._shape = (0, 0)

    close = forget


def _is_up(http: httpx.Client) -> bool:
    try:
        return http.get("/health").is_success
    except httpx.TransportError:
        return False
