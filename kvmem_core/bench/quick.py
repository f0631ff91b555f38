"""A comparison with stock mlx-lm that is sized to take a few minutes on this machine."""

import contextlib
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvmem_core.bench.contenders import Contender, Kvmem, MlxLm
from kvmem_core.bench.prompts import Prompts
from kvmem_core.bench.restart import restarts
from kvmem_core.bench.speed import Workload, decodes, in_new_process, turns

AGENTS = 8
_SHORTEST, _LONGEST = 128, 4096  # tokens of history
_PREFILL_SECONDS = 2.5  # a run has some twenty prefills
_HOPELESS_SECONDS = 20  # for the shortest history: stock mlx-lm on a CPU, with most models

Results = dict[str, dict[str, list[float]]]


def compare(
    model: str, text: str, parent: Path, options: dict[str, Any], tell: Callable[[str], None]
) -> tuple[str, Results]:
    """Return kvmem's kernels, and each contender's figures. Scratch files go under `parent`."""
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="kvmem-bench-", dir=parent) as folder:
        tell("Sizing the run ...")
        kernels, longest = in_new_process(_size_ours, model, text, Path(folder, "sizing"), options)
        tell("Timing stock mlx-lm ...")
        work, theirs = in_new_process(_time_stock, model, text, Path(folder), longest)
        tell("Timing kvmem ...")
        ours = in_new_process(_time_ours, model, text, Path(folder, "kvmem"), options, work)
        tell("Timing restarts ...")
        length = work.resume[0]
        ours |= in_new_process(_time_restart, "kvmem", model, text, folder, length, options)
        if theirs:
            theirs |= in_new_process(_time_restart, "mlx-lm", model, text, folder, length, {})
    return kernels, {"kvmem": ours} | ({"mlx-lm": theirs} if theirs else {})


def _affordable(prefill: Callable[[int], float], longest: int) -> tuple[int, float]:
    """Return the longest history that prefills in a few seconds, and the seconds it would take."""
    prefill(length := _SHORTEST // 16)  # kernels compile
    while (seconds := prefill(length)) < _PREFILL_SECONDS / 4 and 4 * length <= longest:
        length *= 4
    rate = length / seconds
    length = max(_SHORTEST, min(longest, 1 << int(1 + rate * _PREFILL_SECONDS).bit_length() - 1))
    return length, length / rate


def _size_ours(model: str, text: str, folder: Path, options: dict[str, Any]) -> tuple[str, int]:
    prompts = Prompts(model, text)
    with contextlib.closing(Kvmem(model, prompts, folder, **options)) as ours:
        longest, seen = _LONGEST, ours.instruments
        # The peer's caches take about four times our memory, and a batch holds them twice.
        while longest > _SHORTEST and (
            8 * AGENTS * seen.spec.bytes_at(longest) > seen.memory_budget
            or 2 * longest > seen.context_length
        ):
            longest //= 2
        longest, _ = _affordable(lambda length: ours.cold(prompts.briefing(length)), longest)
        return seen.kernels(), longest


def _time_stock(model: str, text: str, folder: Path, longest: int) -> tuple[Workload, Any]:
    prompts = Prompts(model, text)
    stock = MlxLm(model, prompts, folder)

    def prefill(length: int) -> float:
        start = time.perf_counter()
        stock.prefill(prompts.ids[:length])
        return time.perf_counter() - start

    length, seconds = _affordable(prefill, longest)
    if seconds > _HOPELESS_SECONDS:
        return _workload(longest, 16, 2), None
    work = _workload(length, 8, 1) if seconds > _PREFILL_SECONDS else _workload(length, 32, 3)
    return work, _figures(stock, prompts, work)


def _time_ours(model: str, text: str, folder: Path, options: dict[str, Any], work: Workload) -> Any:
    prompts = Prompts(model, text)
    return _figures(Kvmem(model, prompts, folder, **options), prompts, work)


def _time_restart(
    contender: str, model: str, text: str, folder: str, length: int, options: dict[str, Any]
) -> Any:
    own = Path(folder, f"restart-{contender}")
    return dict(restarts(contender, model, Prompts(model, text), length, own, 1, options))


def _workload(length: int, tokens: int, repeats: int) -> Workload:
    return Workload([length], [length], (), [f"1x{length}", f"{AGENTS}x{length}"], tokens, repeats)


def _figures(contender: Contender, prompts: Prompts, work: Workload) -> dict[str, list[float]]:
    with contextlib.closing(contender):
        return dict([*turns(contender, prompts, work), *decodes(contender, prompts, work)])
