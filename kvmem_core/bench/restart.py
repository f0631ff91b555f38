"""The time from starting a Python program to the first token of a resumed turn."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kvmem_core.bench.prompts import Prompts
from kvmem_core.errors import KVMemError
from kvmem_core.model.files import locate

# Each program reads its job, takes one turn, prints where its history came from, and saves.
_KVMEM = """
import json, sys
from kvmem import Engine

job = json.load(sys.stdin)
with Engine(job["model"], cache_dir=job["folder"], **job["options"]) as engine:
    print(engine.chat(job["messages"], agent="a", max_tokens=1).cache.source, flush=True)
"""
_MLX_LM = """
import json, os, sys
import mlx.core as mx
import mlx_lm
from mlx_lm.models import cache as caches

job = json.load(sys.stdin)
model, tokenizer = mlx_lm.load(job["model"])
path = os.path.join(job["folder"], "restart.safetensors")
source = "disk" if os.path.exists(path) else "none"
if source == "none":
    cache = caches.make_prompt_cache(model)
    model(mx.array([job["history"]]), cache=cache)
    caches.save_prompt_cache(path, cache)
logits = model(mx.array([job["question"]]), cache=caches.load_prompt_cache(path))
mx.argmax(logits[0, -1]).item()
print(source, flush=True)
"""
PROGRAMS = {"kvmem": _KVMEM, "mlx-lm": _MLX_LM}


def restarts(
    contender: str,
    model: str,
    prompts: Prompts,
    length: int,
    folder: Path,
    repeats: int,
    options: Mapping[str, Any] | None = None,
) -> Iterator[tuple[str, list[float]]]:
    """Time new processes that resume a history. The first run, which stores it, is dropped."""
    folder.mkdir(parents=True, exist_ok=True)
    history = prompts.briefing(length)[:1]
    stored = prompts.encode_history(history)
    job = {"model": str(locate(model)), "folder": str(folder), "options": options or {}}
    times = []
    for run in range(repeats + 1):
        messages = [*history, {"role": "user", "content": prompts.passage(22)}]
        question = prompts.encode(messages)[len(stored) :]
        turn = {"messages": messages, "history": stored, "question": question}
        times.append(_time(PROGRAMS[contender], job | turn, "disk" if run else "none"))
    yield f"New process to first token, {length} resumed, ms", [1000 * s for s in times[1:]]


def _time(program: str, job: Mapping[str, Any], expected: str) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-P", "-c", program]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdin and process.stdout
        process.stdin.write(json.dumps(job).encode())
        process.stdin.close()
        source = process.stdout.readline().decode().strip()
        seconds = time.perf_counter() - start
    if source != expected:
        raise KVMemError(f"the restarted program's history came from {source!r}, not {expected!r}")
    return seconds
