import atexit
import os
import shutil
import sys
import tempfile
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

# CrewAI writes below the home folder from its import on, and offers to upload a first trace.
HOME = tempfile.mkdtemp()
atexit.register(shutil.rmtree, HOME, ignore_errors=True)
os.environ.update(CREWAI_STORAGE_DIR=HOME, CREWAI_TESTING="true")
with pytest.MonkeyPatch.context() as importing:
    importing.setenv("HOME", HOME)
    from crewai.events import crewai_event_bus

    from kvmem.crewai import KVMemLLM


@pytest.fixture(autouse=True)
def private_home(monkeypatch):
    monkeypatch.setenv("HOME", HOME)


@pytest.fixture(autouse=True)
def own_runtime_state():
    """A call outside a kickoff leaves state behind, which a later checkpoint would try to save."""
    crewai_event_bus.reset_runtime_state()


def pytest_collection_modifyitems(items):
    """CrewAI warns about its own use of its deprecated fields, a dozen times a run."""
    for item in items:
        if item.path.parent.name == "crewai":
            item.add_marker(pytest.mark.filterwarnings("ignore::DeprecationWarning:crewai.*"))


class Recorder(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.requests.append(self.path)
        self.send_error(400)

    do_GET = do_POST


@pytest.fixture(scope="session")
def recorder():
    with ThreadingHTTPServer(("127.0.0.1", 0), Recorder) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def openai_requests(recorder, monkeypatch):
    """In every test OpenAI looks usable, to child processes too, and must get nothing."""
    monkeypatch.setenv("OPENAI_API_KEY", "dummy")
    for name in ("OPENAI_BASE_URL", "OPENAI_API_BASE"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{recorder.server_port}/v1")
    recorder.requests.clear()
    yield recorder.requests
    assert recorder.requests == []


_watchers = []


@sys.addaudithook
def _refuse_other_hosts(event, arguments):
    if (
        _watchers
        and event == "socket.getaddrinfo"
        and arguments[0] not in ("127.0.0.1", b"127.0.0.1")
    ):
        _watchers[0].append(arguments[0])
        raise OSError("tests reach loopback only")


@pytest.fixture(autouse=True)
def no_call_home():
    _watchers.append([])
    yield
    crewai_event_bus.flush()
    assert _watchers.pop() == []


@pytest.fixture
def llm(location, saying):
    """Builds LLMs, by default of a model that says "All done". Each test has its own namespace."""
    defaults = {"namespace": uuid.uuid4().hex, "max_tokens": 100, "temperature": 0}
    return lambda folder=None, **options: KVMemLLM(
        **location(folder or saying("All", " done")) | defaults | options
    )


@pytest.fixture
def speakers(caplog):
    """`speakers()` gives the cache id of each turn so far, from the engine's log."""
    caplog.set_level("INFO", "kvmem")
    return lambda: [r.args[0] for r in caplog.records if r.msg == "agent %r: %s"]


@pytest.fixture
def events():
    """`events(kind)` starts to record, and gives a function that returns the events in order."""
    handlers = []

    def record(kind):
        seen = []

        @crewai_event_bus.on(kind)
        def handler(source, event):
            seen.append(event)

        def so_far():
            crewai_event_bus.flush()
            return sorted(seen, key=lambda event: event.emission_sequence)

        handlers.append((kind, handler))
        return so_far

    yield record
    for pair in handlers:
        crewai_event_bus.off(*pair)
