"""Looking inside an engine and its folder."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx

ROOT = Path(__file__).parent.parent


def _kernel_sets():
    if mx.default_device().type == mx.gpu:
        return ["portable"] if mx.metal.is_available() else ["portable", "cuda"]
    return ["portable", "cpu"] if sys.platform == "linux" else ["portable"]


KERNELS = _kernel_sets()
# How far a float32 model's logits may be from mlx-lm's own, on any device.
ROUNDING = 1e-4
# The same by `kv_bits`, after many turns. At 4 bits it holds against the `reference` fixture and
# with `prefill_chunk=64`.
BOUNDS = {16: 10 * ROUNDING, 4: 0.02}


def inside(engine, function):
    return engine._worker.call(function)


def check(engine):
    inside(engine, lambda core: core.pages.check(core.tiers.references()))


def together(engine, calls):
    """Run the calls so that the engine gets all their requests, in order, before its next step."""
    worker, arrived = engine._worker, threading.Semaphore(0)
    submit, holding, all_in = worker.submit, threading.Event(), threading.Event()

    def counted(request):
        submit(request)
        arrived.release()

    def hold(core):
        holding.set()
        assert all_in.wait(timeout=60)

    worker.submit = counted
    try:
        with ThreadPoolExecutor(len(calls) + 1) as threads:
            gate = threads.submit(worker.call, hold)
            holding.wait()
            futures = []
            for call in calls:
                futures.append(threads.submit(call))
                assert arrived.acquire(timeout=60)
            all_in.set()
            gate.result()
            return [future.result() for future in futures]
    finally:
        del worker.submit


def record_batches(engine):
    """A list that gains each step's (tokens already cached, tokens computed) pairs."""
    batches = []
    inside(engine, lambda core: core.observers).append(
        lambda plan, _: batches.append([(f.sequence.length, len(f.tokens)) for f in plan.values()])
    )
    return batches


def page_files(folder):
    """Largest first."""
    return sorted(Path(folder).rglob("*.safetensors"), key=lambda path: -path.stat().st_size)


def folder_bytes(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def follow_up(messages, reply, question):
    answer = {"role": "assistant", "content": reply.text}
    return [*messages, answer, {"role": "user", "content": question}]
