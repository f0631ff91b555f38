"""One pool of threads for the process, which a caller borrows for the length of a launch.

Numba's own layers do not fit: one aborts when two threads use it, and the others may be absent.
Here the caller works too, and takes over whatever a helper has not started. So a launch never
waits for a helper to wake, and a caller that finds the pool taken simply works alone.
"""

import atexit
import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, models, register_model, unbox

from kvmem_core.backends.cpu import target
from kvmem_core.backends.cpu.emit import I8, I32, I64, VOID, Emitter, Value
from kvmem_core.backends.cpu.jit import INT, NOTHING, Kernel, entry_point, helper, instruction

_FUTEX = {"x86_64": 202, "aarch64": 98}.get(target.MACHINE, 0)
THREADS = target.thread_count() if _FUTEX else 1

# A launch's cost is its multiply-adds, or their like in time.
SHARE_COST = 300_000  # below it, calling the helpers costs more than they save
RELEASE_COST = 30_000_000  # below it, winning the GIL back could take longer than the launch
SPINS = 2400  # rounds of about 0.1 microseconds before a waiting thread sleeps

_MAX_ARGUMENTS = 16
LAUNCH_WORDS = 3 + _MAX_ARGUMENTS  # on a tape: the kernel, the count, the cost, the arguments
# Byte offsets in the shared state. Words that different threads write are far apart.
_TAKEN, _EPOCH, _ACTIVE, _SLEEPERS, _NEXT = 0, 128, 256, 384, 512
_OPEN, _STOP, _KERNEL, _COUNT, _ARGUMENTS = range(_EPOCH + 8, _EPOCH + 48, 8)
_WAIT, _WAKE = 128, 129

_get = instruction(INT)(lambda e, at: e.b.load_atomic(e.pointer(I64, at), "seq_cst", 8))
_set = instruction(NOTHING)(lambda e, at, x: e.store(x, at))
_add = instruction(INT)(lambda e, at, x: e.b.atomic_rmw("add", e.pointer(I64, at), x, "seq_cst"))
_swap = instruction(INT)(lambda e, at, x: e.b.atomic_rmw("xchg", e.pointer(I64, at), x, "seq_cst"))
_futex = instruction(INT)(lambda e, *args: e.call("syscall", I64, I64(_FUTEX), *args, I64(0)))
_nap = instruction(NOTHING)(lambda e: e.call("usleep", I32, I32(50)))


@instruction(NOTHING)
def _relax(e: Emitter, spins: Value) -> None:
    pause = {"x86_64": "pause", "aarch64": "isb"}.get(target.MACHINE, "")
    for _ in range(4):
        e.b.asm(ir.FunctionType(VOID, []), pause, "", [], side_effect=True)
    # On a crowded machine, a thread with work gets this core at once.
    with e.b.if_then(e.test(e.b.and_(spins, I64(15)), "==", 15)):
        e.call("sched_yield", I32)


@instruction(INT)
def _release_gil(e: Emitter) -> Value:
    return e.b.ptrtoint(e.call("PyEval_SaveThread", I8.as_pointer()), I64)


@instruction(NOTHING)
def _take_gil(e: Emitter, saved: Value) -> None:
    e.call("PyEval_RestoreThread", VOID, e.pointer(I8, saved))


@instruction(NOTHING)
def _run(e: Emitter, kernel: Value, index: Value, thread: Value, arguments: Value) -> None:
    # The C calling conventions let a function ignore arguments past those it declares.
    args = [index, thread, *(e.load(I64, arguments, 8 * i) for i in range(_MAX_ARGUMENTS))]
    e.b.call(e.b.inttoptr(kernel, ir.FunctionType(VOID, [I64] * len(args)).as_pointer()), args)


class _ArgumentsType(types.Type):
    """A Python tuple, which arrives as the address of one word for each item."""


@register_model(_ArgumentsType)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, I64)


@unbox(_ArgumentsType)
def _unbox(_: Any, items: Value, c: Any) -> NativeValue:
    e, b, api = Emitter(c.builder), c.builder, c.pyapi
    words = b.ptrtoint(cgutils.alloca_once(b, I64, size=_MAX_ARGUMENTS), I64)
    view = cgutils.alloca_once(b, api.py_buffer_t)

    def is_a(item: Value, name: str) -> Value:
        return b.icmp_unsigned("==", api.get_type(item), api.get_c_object(name))

    with e.loop(api.tuple_size(items)) as index:
        item, at = e.call("PyTuple_GetItem", items.type, items, index), e.mul(index, 8)
        is_int, is_float = is_a(item, "PyLong_Type"), is_a(item, "PyFloat_Type")
        with b.if_then(is_int):
            e.store(api.long_as_longlong(item), words, at)
        with b.if_then(is_float):
            e.store(api.float_as_double(item), words, at)
        with b.if_then(b.not_(b.or_(is_int, is_float))):
            # Without flags, this fails for an array that is not contiguous.
            status = e.call("PyObject_GetBuffer", I32, item, view, I32(0))
            with b.if_then(e.test(status, "==", 0)):
                e.store(b.load(b.bitcast(view, I64.as_pointer())), words, at)
                e.call("PyBuffer_Release", VOID, view)
    return NativeValue(words, is_error=cgutils.is_not_null(b, api.err_occurred()))


_ARGUMENTS_TYPE = _ArgumentsType("kvmem_arguments")
_address = instruction(INT, _ARGUMENTS_TYPE)(lambda e, words: words)


@helper
def _work(state: int, thread: int, threads: int) -> None:
    # Each thread starts on a run of its own, so that it reads memory in order.
    kernel, count, arguments = _get(state + _KERNEL), _get(state + _COUNT), _get(state + _ARGUMENTS)
    for turn in range(threads):
        owner = (thread + turn) % threads
        counter, end = state + _NEXT + 128 * owner, count * (owner + 1) // threads
        while _get(counter) < end:
            index = _add(counter, 1)
            if index < end:
                _run(kernel, index, thread, arguments)


def _serve(state: int, thread: int, threads: int) -> None:
    seen = spins = 0
    while not _get(state + _STOP):
        epoch = _get(state + _EPOCH)
        if epoch != seen:
            seen, spins = epoch, 0
            _add(state + _ACTIVE, 1)
            if _get(state + _OPEN):
                _work(state, thread, threads)
            _add(state + _ACTIVE, -1)
        elif spins < SPINS:
            _relax(spins)
            spins += 1
        else:
            _add(state + _SLEEPERS, 1)
            _futex(state + _EPOCH, _WAIT, seen & 0xFFFFFFFF)
            _add(state + _SLEEPERS, -1)


@helper
def _share(state: int, threads: int, kernel: int, count: int, cost: int, arguments: int) -> None:
    if threads > 1 and count > 1 and cost >= SHARE_COST and not _swap(state + _TAKEN, 1):
        _set(state + _KERNEL, kernel)
        _set(state + _COUNT, count)
        _set(state + _ARGUMENTS, arguments)
        for owner in range(threads):
            _set(state + _NEXT + 128 * owner, count * owner // threads)
        _swap(state + _OPEN, 1)
        _add(state + _EPOCH, 1)
        if _get(state + _SLEEPERS):
            _futex(state + _EPOCH, _WAKE, threads)
        _work(state, np.int64(0), threads)
        _swap(state + _OPEN, 0)
        spins = 0
        while _get(state + _ACTIVE):
            if spins < SPINS:
                _relax(spins)
            else:
                _nap()
            spins += 1
        _swap(state + _TAKEN, 0)
    else:
        for index in range(count):
            _run(kernel, index, 0, arguments)


def _launch(state: int, threads: int, kernel: int, count: int, cost: int, items: Any) -> None:
    saved = _release_gil() if cost >= RELEASE_COST else 0
    _share(state, threads, kernel, count, cost, _address(items))
    if saved:
        _take_gil(saved)


def _replay(state: int, threads: int, table: int, words: int) -> None:
    for at in range(table, table + 8 * words, 8 * LAUNCH_WORDS):
        _share(state, threads, _get(at), _get(at + 8), _get(at + 16), at + 24)


def _stop(state: int, threads: int) -> None:
    _swap(state + _STOP, 1)
    _add(state + _EPOCH, 1)
    _futex(state + _EPOCH, _WAKE, threads)


class _Pool:
    def __init__(self) -> None:
        self._memory = np.zeros(_NEXT + 128 * (THREADS + 1), np.uint8)
        self.state = -(-self._memory.ctypes.data // 128) * 128
        self.launch = entry_point(_launch, NOTHING(*[INT] * 5, _ARGUMENTS_TYPE))
        self.replay = entry_point(_replay, NOTHING(*[INT] * 4), nogil=True)
        self._stop = entry_point(_stop, NOTHING(INT, INT))
        serve = entry_point(_serve, NOTHING(INT, INT, INT), nogil=True)
        self._helpers = []
        for number in range(1, THREADS):
            args = self.state, number, THREADS
            thread = threading.Thread(target=serve, args=args, name="kvmem-cpu", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # no more threads are allowed; the others take this one's share
                break
            self._helpers.append(thread)
        # Helpers must leave compiled code before the interpreter frees it.
        atexit.register(self.close)

    def close(self) -> None:
        self._stop(self.state, THREADS)
        for thread in self._helpers:
            thread.join()


_pool: _Pool | None = None
_starting = threading.Lock()


def _start() -> _Pool:
    global _pool
    with _starting:
        _pool = _pool or _Pool()
        return _pool


def _forget() -> None:
    global _pool, _starting
    _pool, _starting = None, threading.Lock()


os.register_at_fork(after_in_child=_forget)


class _Recorder(threading.local):
    note: Callable[[Sequence[Any]], bool] | None = None


_recorder = _Recorder()


@contextlib.contextmanager
def recording(note: Callable[[Sequence[Any]], bool]) -> Iterator[None]:
    """`note` gets this thread's launches. Those for which it returns True do not run."""
    _recorder.note = note
    try:
        yield
    finally:
        _recorder.note = None


def replay(table: np.ndarray) -> None:
    """Run the launches in a table of words, in order."""
    pool = _pool or _start()
    pool.replay(pool.state, THREADS, table.ctypes.data, len(table))


def launch(kernel: Kernel, count: int, cost: int, *arguments: Any) -> None:
    """Run `kernel(index, thread, *arguments)` for each index below `count`, in any order.

    An argument is a Python int, a Python float (see `real`), or a contiguous array, which
    arrives as its address. No two tasks of one launch run at once with the same `thread`.
    """
    assert len(arguments) <= _MAX_ARGUMENTS
    if (note := _recorder.note) and note((kernel.address, count, cost, *arguments)):
        return
    pool = _pool or _start()
    pool.launch(pool.state, THREADS, kernel.address, count, cost, arguments)
