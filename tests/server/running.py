"""Real servers on loopback: on a thread of this process, or as `kvmem serve`."""

import contextlib
import os
import subprocess
import sys
import threading
import time

from kvmem import Engine
from kvmem_core.server import run
from kvmem_core.server.access import Access
from kvmem_core.server.app import create_app


@contextlib.contextmanager
def in_thread(engine, keys=(), hosts=(), **options):
    """Yields the base URL. The engine is closed with the server."""
    app = create_app(engine, Access.parse("127.0.0.1", keys, hosts), **options)
    server = run.Server(app, engine, drain_seconds=0)
    with run.listen("127.0.0.1", 0) as listener:
        url = run.url_of(listener)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield url
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def serving(model, cache_dir, *, keys=(), **options):
    with Engine(model, cache_dir=cache_dir, **options) as engine, in_thread(engine, keys) as url:
        yield url


@contextlib.contextmanager
def in_process(model, cache_dir, *arguments, **variables):
    """Yields the process, with its base URL as `url`."""
    command = [sys.executable, "-m", "kvmem", "serve", "--model", model, "--port", "0"]
    command += ["--cache-dir", str(cache_dir), *arguments]
    environment = os.environ | variables
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            line = process.stdout.readline()
            assert line.startswith("Serving"), "the server did not start"
            process.url = line.split()[-1]
            yield process
        finally:
            process.kill()


def wait_until(condition, patience=120):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result
