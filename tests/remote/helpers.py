"""Moving an agent between engines, and watching what they ask of the shared tier."""

import time

from tests.helpers import follow_up
from tests.tiny import ask, conversation, text

STORY = conversation(text(300), "What now?")


def turn(engine, messages=STORY, agent="a", **options):
    """One turn, uploaded. Returns its reply, and the next turn's messages."""
    reply = ask(engine, messages, agent=agent, **options)
    engine.flush()
    return reply, follow_up(messages, reply, text(70, len(messages)))


def objects(folder):
    return sorted(path for path in (folder / "agents").rglob("*") if path.is_file())


def entries(folder):
    return [path for path in objects(folder) if path.name == "entry"]


def warnings(caplog):
    return [
        r.getMessage() for r in caplog.records if r.name == "kvmem" and r.levelname == "WARNING"
    ]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Tap:
    """Between an engine and its real store. It logs calls, and runs `before` ahead of each."""

    def __init__(self, engine, before=lambda method, path: None):
        bucket = engine._worker.shared.bucket
        self._store, bucket._store = bucket._store, self
        self.before = before
        self.calls = []
        self.bytes_put = 0

    def __getattr__(self, method):
        def call(path, *arguments, **options):
            self.calls.append((method, path))
            self.bytes_put += len(arguments[0]) if method == "put" else 0
            self.before(method, path)
            return getattr(self._store, method)(path, *arguments, **options)

        return call
