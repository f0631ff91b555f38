"""Choosing how to decode, by a trial on the user's own machine, and remembering the result."""

import atexit
import contextlib
import dataclasses
import fcntl
import hashlib
import io
import logging
import platform
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, NamedTuple

import mlx.core as mx
import numpy as np
import platformdirs
import pydantic

from kvmem_core.backends import device
from kvmem_core.backends.check import AttentionCheck
from kvmem_core.backends.interface import GroupKernels, Span, Verdict
from kvmem_core.backends.portable.group import FEW_TOKENS, PortableKernels
from kvmem_core.backends.portable.pools import Method, Queries
from kvmem_core.cache.spec import PAGE, GroupSpec
from kvmem_core.errors import summary

log = logging.getLogger("kvmem")

_RULES = 2  # the version of the rules below, which a stored verdict followed
_FALLBACK = "dequantize"
# Cached and new tokens: no past, the ends of a page, drafts across one, and a split context.
_CHECKED = [(0, 1), (63, 1), (128, 1), (188, FEW_TOKENS), (5, 3), (700, 1)]
_PLAIN = [[(130, 1), (5, 1)], [(130, 1)]]  # with no drafts, and alone, a method may go another way
_TIMED = [[4096], [256, 512, 1024, 2048, 2048, 3072, 4096, 4096]]  # one agent, and a batch
_ALONE, _BATCH = range(2)  # their places in `_TIMED`
# Dequantizing a batch must win clearly, since its time and memory grow faster with the context.
_HANDICAP = 1.3
# A fused kernel wins a near tie. The trial's contexts are short, and its lead grows with them.
_FUSED_CREDIT = 1.15
_LAYERS = 8
_REPEATS = 3
_COMPILE_ERROR = re.compile(r"Unable to (build|load)|compile")
_RECORD = pydantic.TypeAdapter(Verdict)


class Candidates(NamedTuple):
    portable: Mapping[str, Method]
    fused: Mapping[str, Method] = {}
    source: str = ""  # of the fused kernels


def folder() -> Path:
    return platformdirs.user_cache_path("kvmem-kernels") / "verdicts"


def decide(spec: GroupSpec, form: Queries, candidates: Candidates, *, insist: bool) -> Verdict:
    """Recall the verdict for this machine, or hold the trial.

    With `insist`, a fused kernel is used whenever it is correct, however slow, and the trial is
    held again if an earlier one did not end with such a kernel.
    """
    insist = insist and bool(candidates.fused)
    # The system's version stands for its compiler's. Keeping the choice also means that the same
    # stored bytes keep giving the same logits.
    machine = device.chip(), platform.platform(), mx.__version__
    kernels = list(candidates.portable), list(candidates.fused), candidates.source, insist
    key = repr((_RULES, machine, kernels, dataclasses.astuple(spec), form))
    path = folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
    window = f", window of {spec.window}" if spec.window else ""
    shape = f"{form.heads}/{spec.kv_heads} heads of {spec.key_dim}, {spec.bits} bits{window}"
    with _locked(path) as file:
        try:
            verdict = _RECORD.validate_json(file.read())
        except pydantic.ValidationError:  # a new file, or a damaged one
            verdict = None
        if verdict is None or (insist and verdict.choice not in candidates.fused):
            log.info("timing the ways to attend (%s). The first start compiles them.", shape)
            # Should the trial take the process down, the next one finds this.
            cause = "a process died during their trial"
            died = Verdict(shape, _FALLBACK, _FALLBACK, cause, {}, str(path))
            _write(file, _RECORD.dump_json(died))
            with _erased_at_exit(path):
                seconds, errors = _hold_trial(spec, form, candidates)
            batch, alone = (_choose(seconds, case, candidates, insist) for case in (_BATCH, _ALONE))
            problem = _problem(seconds, errors, candidates, {batch, alone})
            verdict = Verdict(shape, batch, alone, problem, seconds, str(path))
            lasting = all(map(_would_recur, errors.values()))
            _write(file, _RECORD.dump_json(verdict) if lasting else b"")
    if verdict.problem and candidates.fused:
        log.warning(
            "Attention (%s) uses the portable pass and not the Metal kernels, because %s. "
            "To try them again, delete %s",
            *(shape, verdict.problem, path),
        )
    return verdict


def _hold_trial(
    spec: GroupSpec, form: Queries, candidates: Candidates
) -> tuple[dict[str, list[float]], dict[str, Exception]]:
    """Return the times of the methods that are correct, and the errors of the others."""
    seconds = {}
    errors = {}
    for name, method in {**candidates.portable, **candidates.fused}.items():
        try:
            _check(spec, form, method)
            seconds[name] = [time_decode(spec, form, method, lengths) for lengths in _TIMED]
        except Exception as error:
            log.debug("%s failed its trial", name, exc_info=True)
            errors[name] = error
    return seconds, errors


def _choose(
    seconds: Mapping[str, list[float]], case: int, candidates: Candidates, insist: bool
) -> str:
    """Name the best method for one agent, or for a batch."""

    def cost(name: str) -> tuple[bool, float]:
        if name in candidates.fused:
            return False, seconds[name][case] / _FUSED_CREDIT
        handicap = _HANDICAP if (name, case) == (_FALLBACK, _BATCH) else 1
        return insist, seconds[name][case] * handicap

    return min(seconds, key=cost, default=_FALLBACK)


def _problem(
    seconds: Mapping[str, list[float]],
    errors: Mapping[str, Exception],
    candidates: Candidates,
    chosen: set[str],
) -> str | None:
    """Say why no fused kernel was chosen, if there was one to choose."""
    if not candidates.fused or chosen & candidates.fused.keys():
        return None
    if seconds.keys() & candidates.fused.keys():
        return "they were slower"
    return f"they failed their trial: {summary(errors[next(iter(candidates.fused))])}"


def _would_recur(error: Exception) -> bool:
    """Tell a wrong result or a compiler's refusal from trouble that passes, such as a busy GPU."""
    return isinstance(error, FloatingPointError) or bool(_COMPILE_ERROR.search(str(error)))


def _check(spec: GroupSpec, form: Queries, method: Method) -> None:
    batch = _CHECKED + ([(spec.window + 70, 2)] if spec.window else [])
    # Enough layers that the one under test shares its packed arrays with another.
    kernels = PortableKernels(dataclasses.replace(spec, layers=6), lambda _: method)
    trial = AttentionCheck(kernels, batch)
    for sinks in (False, True):
        trial.check_attention(form.heads, form.dtype, sinks)
    for batch in _PLAIN:
        AttentionCheck(kernels, batch).check_attention(form.heads, form.dtype)


def decodes(kernels: GroupKernels, lengths: list[int]) -> list[Span]:
    """Make a decode for a sequence of each length, and size the pools for their pages."""
    spec = kernels.spec
    spans = []
    used = {False: 0, True: 0}  # slots, by whether they are packed
    for length in lengths:
        slots = []
        for page in range(spec.first_page(length), length // PAGE + 1):
            packed = page < length // PAGE and spec.is_packed(page)
            slots.append(used[packed] if packed else ~used[packed])
            used[packed] += 1
        spans.append(Span(length, 1, np.array(slots, np.int32)))
    kernels.exact.resize(used[False])
    kernels.packed.resize(used[True])
    return spans


def time_decode(spec: GroupSpec, form: Queries, method: Method, lengths: list[int]) -> float:
    """Measure the seconds for one layer of a decode at these lengths, the host's share included."""
    kernels = PortableKernels(spec, lambda _: method)
    spans = decodes(kernels, lengths)
    times = []
    for _ in range(1 + _REPEATS):  # the first compiles
        queries = mx.zeros((len(spans), form.heads, spec.key_dim), form.dtype)
        start = time.perf_counter()
        step = kernels.begin(spans)
        for _ in range(_LAYERS):  # one after the other, as in a model
            queries = mx.depends(queries, [step.attend(0, queries, 1.0)])
        mx.eval(queries)
        times.append(time.perf_counter() - start)
    return min(times[1:]) / _LAYERS


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[IO[bytes]]:
    """Open a verdict's file, once no other engine is holding its trial."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        file: IO[bytes] = path.open("r+b", buffering=0)
    except OSError:  # then every start holds the trial
        yield io.BytesIO()
        return
    with file:
        with contextlib.suppress(OSError):  # a file system without locks
            fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield file
        finally:
            with contextlib.suppress(OSError):  # a forked child would keep the lock otherwise
                fcntl.flock(file, fcntl.LOCK_UN)


def _write(file: IO[bytes], record: bytes) -> None:
    with contextlib.suppress(OSError):  # a full disk
        file.seek(0)
        file.truncate()
        file.write(record)


@contextlib.contextmanager
def _erased_at_exit(path: Path) -> Iterator[None]:
    """A process that is merely interrupted must not count as one that died."""

    def erase() -> None:
        with contextlib.suppress(OSError):
            path.unlink()

    atexit.register(erase)
    try:
        yield
    finally:
        atexit.unregister(erase)
