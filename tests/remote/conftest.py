import contextlib
import itertools
import os

import pytest

from kvmem import Engine
from tests.remote.s3 import INSTALLED, S3


@pytest.fixture(autouse=True)
def no_cloud_settings(monkeypatch):
    """Whatever this machine has set, no test reaches beyond loopback."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture(scope="session", autouse=True)
def launched(request, tmp_path_factory):
    """SeaweedFS warms up while the tests on a shared folder run."""
    server = S3(tmp_path_factory.mktemp("s3"))
    if INSTALLED and any("s3" in item.fixturenames for item in request.session.items):
        server.launch()
    yield server
    server.stop()


@pytest.fixture
def shared(tmp_path):
    return tmp_path / "shared"


@pytest.fixture
def machine(tiny, tmp_path, shared):
    """`machine()` gives an engine with a new cache folder, and `machine("a")` with folder "a"."""
    numbers = itertools.count()

    def start(name=None, model=None, **options):
        folder = tmp_path / (name or f"machine-{next(numbers)}")
        defaults = {"cache_dir": folder, "remote_cache": shared.as_uri()}
        return engines.enter_context(Engine(model or tiny(), **defaults | options))

    with contextlib.ExitStack() as engines:
        yield start
