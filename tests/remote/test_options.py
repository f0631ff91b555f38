"""Wrong settings are refused at the start. None of these reaches a server."""

import sys

import pytest

from kvmem import InvalidRequestError, StorageError
from kvmem._settings import Settings, backend
from tests.remote.helpers import entries, turn
from tests.remote.s3 import HOST, free_ports


@pytest.fixture
def nowhere(monkeypatch):
    """Should a guard fail, its requests would go to a closed port on loopback."""
    for name in ("AWS_ENDPOINT_URL", "AWS_METADATA_ENDPOINT"):
        monkeypatch.setenv(name, f"http://{HOST}:{free_ports(1)[0]}")


@pytest.mark.parametrize(
    "url", ["bucket", "gs://b/p", "s3://", "s3://me:hunter2@b/p", "s3://b/../p", "file://here", 7]
)
def test_a_wrong_url_is_refused_and_not_repeated(machine, nowhere, url):
    with pytest.raises(InvalidRequestError, match="s3://bucket/prefix") as caught:
        machine(remote_cache=url)
    assert "hunter2" not in str(caught.value)


KEYS = {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "hunter2"}


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({}, "no credentials"),
        ({"AWS_ACCESS_KEY_ID": "key"}, "no credentials"),
        (KEYS | {"AWS_SESSION_TOKEN": "hunter2\n"}, "AWS_SESSION_TOKEN holds"),
        (KEYS | {"AWS_ENDPOINT_URL": f"{HOST} hunter2"}, "AWS_ENDPOINT_URL must"),
    ],
)
def test_wrong_variables_are_named(machine, nowhere, monkeypatch, variables, words):
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(StorageError, match=words) as caught:
        machine(remote_cache="s3://bucket/prefix")
    assert "hunter2" not in str(caught.value)


def test_a_store_that_is_down_at_the_start_only_warns(machine, nowhere, monkeypatch, caplog):
    for name, value in KEYS.items():
        monkeypatch.setenv(name, value)
    engine = machine(remote_cache="s3://bucket/prefix")
    assert "cannot be reached" in caplog.text
    turn(engine)
    assert engine.stats().pending_uploads == 1


def test_it_needs_its_folder_a_disk_and_its_extra(machine, tmp_path, monkeypatch):
    with pytest.raises(StorageError, match="No such file"):
        machine(remote_cache=(tmp_path / "not-mounted" / "cache").as_uri())
    with pytest.raises(StorageError, match="disk_budget"):
        machine(disk_budget=0)
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(StorageError, match=r'pip install "\.\[remote\]"'):
        machine()


def test_the_adapters_pass_it_on(tiny, tmp_path, shared):
    settings = Settings(model=tiny(), cache_dir=tmp_path / "a", remote_cache=shared.as_uri())
    turn(backend(settings))
    assert entries(shared)
