"""Real servers on loopback: on a thread of this process, or as `kvmem serve`."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import time

import httpx

from kvmem import Engine
from kvmem_core.client.connection import find_token
from kvmem_core.server import run
from kvmem_core.server.access import Access
from kvmem_core.server.app import create_app


@contextlib.contextmanager
def in_thread(engine, keys=(), hosts=(), **options):
    """Yields the base URL. The engine is closed with the server."""
    app = create_app(engine, Access.parse("127.0.0.1", keys, hosts), **options)
    server = run.Server(app, app.state.service.models, drain_seconds=0)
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
    """Yields the process, with the addresses that it printed as `url` and `dashboard`."""
    command = [sys.executable, "-m", "kvmem", "serve", "--model", model, "--port", "0"]
    command += ["--cache-dir", str(cache_dir), *arguments]
    environment = os.environ | variables
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            line = process.stdout.readline()
            assert line.startswith("Serving"), "the server did not start"
            process.url = line.split()[-1]
            process.dashboard = process.stdout.readline().split()[-1]
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def sent(url, path, body, key="none"):
    """A request whose caller reads nothing, and hangs up at the end of the block."""
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\n"
    with socket.create_connection(("127.0.0.1", httpx.URL(url).port)) as connection:
        connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        yield


def token_of(url):
    """Empty for a server that has API keys."""
    httpx.get(f"{url}/health", trust_env=False, timeout=120)
    found = find_token(httpx.URL(url))
    return found.token if found else ""


def as_owner(url):
    """An HTTP client that holds the server's token."""
    headers = {"x-api-key": token_of(url)}
    return httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False)


def wait_until(condition, patience=120, pause=0.01):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
    return result
