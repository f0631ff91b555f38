"""The engine and its surroundings: signals, forks and failed allocations."""

import functools
import subprocess
import sys
import threading
import time

import mlx.core as mx
import pytest

from kvmem import CapacityError, Engine, KVMemError, RequestTimeoutError
from tests.helpers import BOUNDS, ROOT, check, inside, together
from tests.tiny import ask, conversation, text

_PRELUDE = """
import multiprocessing, os, signal, sys, threading, time
import kvmem
from kvmem_core.store import page_file
from tests.tiny import ask, conversation, text

def start(folder=sys.argv[2]):
    return kvmem.Engine(sys.argv[1], cache_dir=folder)

def turns(engine, names):
    for name in names:
        ask(engine, conversation(text(200, name), "hi"), agent=name, max_tokens=1)

signal.signal(signal.SIGINT, signal.default_int_handler)
"""

_INTERRUPTED = """
write = page_file.write
def interrupting(*args):
    if engine.closed:
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.02)
    return write(*args)
page_file.write = interrupting
engine = start()
turns(engine, "abcdef")
try:
    engine.close()
except KeyboardInterrupt:
    os._exit(130)  # at once, so that no exit handler can save what `close` did not
"""

_HANDLERS = """
engine = start()
def handler(*_):
    engine.flush()
    engine.agents.list()
    engine.count_tokens(conversation(text(50, time.time()), "hi"))
    signal.setitimer(signal.ITIMER_REAL, 0.001)
signal.signal(signal.SIGALRM, handler)
signal.setitimer(signal.ITIMER_REAL, 0.001)
for name in "abcdef":
    turns(engine, name)
    engine.agents.pin(name)
    engine.stats()
signal.signal(signal.SIGALRM, lambda *_: sys.exit(engine.close()))
time.sleep(60)
"""

_FORKS = """
engine = start()
def talk():
    for name in "abcdef":
        turns(engine, name)
        engine.flush()
(talker := threading.Thread(target=talk)).start()
while talker.is_alive():
    if not (child := os.fork()):
        sys.exit()  # with every exit handler and destructor
    assert os.waitpid(child, 0)[1] == 0
for close in (engine.flush, engine.close):
    close()
    if not (child := os.fork()):
        for call in (start, engine.flush):
            try:
                call()
            except kvmem.KVMemError as error:
                assert "spawn" in str(error) or "closed" in str(error)
            else:
                os._exit(1)
        engine.close()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""

_CHILD = """
def work():
    global engine
    turns(engine := start(), "abcdef")
(child := multiprocessing.get_context("fork").Process(target=work)).start()
child.join()
sys.exit(child.exitcode)
"""

SCRIPTS = {
    "Ctrl-C, again and again, in close": (_INTERRUPTED, 130),
    "handlers that call the engine": (_HANDLERS, 0),
    "forks at any moment": (_FORKS, 0),
    "an engine that a child process never closes": (_CHILD, 0),
}


@pytest.mark.parametrize("case", SCRIPTS)
def test_every_finished_turn_is_saved(tiny, tmp_path, case):
    script, status = SCRIPTS[case]
    if script is _CHILD and mx.default_device().type != mx.cpu:
        pytest.skip("a GPU cannot be used in a child that was forked after MLX was imported")
    command = [sys.executable, "-c", _PRELUDE + script, tiny(), tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == status, done.stderr
    with Engine(tiny(), cache_dir=tmp_path) as engine:
        for name in "abcdef":
            reply = ask(engine, conversation(text(200, name), "hi"), agent=name, max_tokens=1)
            assert (reply.cache.source, reply.cache.match) == ("disk", "exact")


def limit_device(core, size):
    def resize(pool, real, capacity):
        if core.pages.allocated + (capacity - pool.capacity) * pool.page_bytes > size:
            raise MemoryError
        real(capacity)

    for pool in core.pages.pools:
        pool.storage.resize = functools.partial(resize, pool, pool.storage.resize)


def test_a_pool_that_cannot_grow_evicts_or_fails_one_request(tiny, stock, tmp_path):
    with Engine(tiny(), cache_dir=tmp_path, kv_bits=16) as engine:
        inside(engine, lambda core: limit_device(core, 2 << 20))
        for name in "abcda":
            messages = conversation(text(500, name), "hi")
            reply = ask(engine, messages, agent=name)
            assert stock(tiny()).error(messages, reply) < BOUNDS[16]
        assert reply.cache.source == "disk"
        with pytest.raises(CapacityError, match="the device has no more"):
            ask(engine, conversation(text(2000), "hi"))
        assert ask(engine, messages, agent="a").cache.match == "exact"
        engine.flush()
        check(engine)


@pytest.mark.parametrize("call", ["copy", "write", "read", "seal"])
def test_no_failed_allocation_gives_a_wrong_answer_or_ends_the_engine(
    tiny, reference, tmp_path, call
):
    def fail_once(target):
        def failing(*args):
            delattr(target, call)
            failures.append(None)
            raise MemoryError

        setattr(target, call, failing)

    def try_to_ask(messages):
        try:
            return reference(model, 4).error(messages, ask(engine, messages, agent="a"))
        except KVMemError as error:
            assert "MemoryError" in str(error)
            return 0

    model, failures = tiny("lfm2"), []
    prompts = [conversation(text(100), "hi", "yes", text(n)) for n in (30, 130, 230)]
    with Engine(model, cache_dir=tmp_path, prefill_chunk=64) as engine:
        ask(engine, conversation(text(100), "hi"), agent="a")
        engine.agents.evict("a")
        (kernels,) = inside(engine, lambda core: core.runner.network.kernels)
        fail_once(kernels if call == "seal" else kernels.exact)
        for _ in range(2):
            calls = [functools.partial(try_to_ask, messages) for messages in prompts]
            assert max(together(engine, calls)) < BOUNDS[4]
        engine.agents.pin("a")
        engine.flush()
        assert failures
        check(engine)


async def test_a_timeout_ends_a_request_even_in_a_long_step(tiny):
    with Engine(tiny(), disk_budget=0) as engine:
        endless = {"timeout": 0.2, "logit_bias": {97: 100}}
        chunks = engine.stream(conversation("", "hi"), **endless)
        with pytest.raises(RequestTimeoutError, match=r"0\.2 seconds"):
            for _ in chunks:
                time.sleep(0.02)  # so that chunks are always waiting
        with (hold := threading.Lock()):
            engine._worker._inbox.put(hold.acquire)
            with pytest.raises(RequestTimeoutError):
                engine.chat(conversation("", "hi"), **endless)
            with pytest.raises(TimeoutError):
                await engine.achat(conversation("", "hi"), **endless)
        assert ask(engine, conversation("", "hi"), timeout=600).usage.completion_tokens == 3
        assert engine.stats().running == 0
