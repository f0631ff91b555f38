"""Against a real S3 server."""

import json
import traceback

import numpy as np
import pytest
from click.testing import CliRunner

from kvmem import StorageError
from kvmem_core.cli import main
from kvmem_core.remote import bucket
from tests.helpers import ROUNDING
from tests.remote.helpers import STORY, Tap, turn, until, warnings
from tests.remote.s3 import INSTALLED
from tests.tiny import ask, conversation, distributions, text

pytestmark = pytest.mark.skipif(not INSTALLED, reason="SeaweedFS's weed is not on PATH")


@pytest.fixture(scope="module")
def server(launched):
    with launched:
        yield launched


@pytest.fixture
def s3(server, monkeypatch, no_cloud_settings):
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    return server


def test_a_second_engine_resumes_with_the_same_logits(s3, machine):
    a, b = (machine(remote_cache=s3.url("resume/前缀 1")) for _ in range(2))
    first, messages = turn(a)
    there = ask(b, messages, agent="a")
    here = ask(a, messages, agent="a")
    assert (here.cache.source, there.cache.source) == ("memory", "remote")
    assert there.usage.cached_tokens == here.usage.cached_tokens >= first.usage.prompt_tokens
    assert np.array_equal(distributions(there), distributions(here))


def test_replies_go_on_in_an_outage_and_uploads_catch_up(s3, machine, tiny, stock, caplog):
    options = {"remote_cache": s3.url("outage"), "kv_bits": 16}
    a, b = machine(**options), machine(**options)
    histories = {"old": turn(a, agent="old")[1], "new": conversation(text(200, 1), "Hello.")}
    with s3.outage():
        for id in [*histories] * 2:
            reply, later = turn(a, histories[id], id)
            assert stock(tiny()).error(histories[id], reply) < ROUNDING
            histories[id] = later
        assert a.stats().pending_uploads == 2
    until(lambda: not a.stats().pending_uploads)  # with no further turn or flush
    for id, messages in histories.items():
        there = ask(b, messages, agent=id)
        assert there.cache.source == "remote"
        assert there.usage == ask(a, messages, agent=id).usage
    (warning,) = warnings(caplog)
    assert "cannot be reached" in warning


def test_a_server_that_hangs_is_waited_for_once(s3, machine, monkeypatch, caplog):
    engine = machine(remote_cache=s3.url("frozen"))
    tap = Tap(engine)
    engine._worker.store.upload_to = None  # so that every `get` is a fetch's
    with s3.frozen(), monkeypatch.context() as patch:
        patch.setattr(bucket, "PATIENCE_SECONDS", 0.2)
        for seed in range(3):
            reply = ask(engine, conversation(text(100, seed), "Go."), agent=str(seed))
            assert "could not be read" in reply.cache.reason
    assert sum(method == "get" for method, _ in tap.calls) == 2  # one entry, and its mark
    (warning,) = warnings(caplog)
    assert "too slow" in warning


@pytest.mark.parametrize(
    ("variable", "url", "words"),
    [
        ("AWS_SECRET_ACCESS_KEY", "s3://kvmem/x", "credentials were refused"),
        ("AWS_ACCESS_KEY_ID", "s3://kvmem/x", "credentials were refused"),
        (None, "s3://missing/x", "no such bucket"),
    ],
)
def test_wrong_settings_fail_at_the_start(s3, machine, monkeypatch, caplog, variable, url, words):
    wrong = "wrong-" + "value"
    if variable:
        monkeypatch.setenv(variable, wrong)
    with pytest.raises(StorageError, match=words) as caught:
        machine(remote_cache=url)
    shown = "".join(traceback.format_exception(caught.value)) + caplog.text
    assert not any(secret in shown for secret in (wrong, s3.key, s3.secret))


def test_the_commands_erase_and_collect(s3, machine, tmp_path):
    url = s3.url("commands")
    engine = machine(remote_cache=url)
    for id in ("erased", "old"):
        turn(engine, STORY, id)

    def run(*words):
        options = ["--remote-cache", url, "--cache-dir", str(tmp_path / "none"), "--json"]
        return json.loads(CliRunner().invoke(main, ["agents", *words, *options]).stdout)

    def left():
        return [path.split("/")[-1] for path, *_ in engine._worker.shared.bucket.list("agents")]

    run("rm", "erased")
    assert run("gc")["remote_freed_bytes"] == 0
    assert left().count("entry") == 1
    until(lambda: run("gc", "--remote-days", "0")["remote_freed_bytes"])  # S3 counts whole seconds
    assert left() == ["deleted"]
