from types import SimpleNamespace

import mlx.core as mx
import pytest

from kvmem_core.backends import select
from kvmem_core.backends.cuda import driver
from kvmem_core.model import sampling
from tests.cuda import emulator


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    """Lets the cuda backend run: on an NVIDIA GPU, else in the emulator."""
    if not mx.cuda.is_available():
        request.getfixturevalue("clang")
        emulator.install(monkeypatch)
        monkeypatch.setattr(sampling, "device", SimpleNamespace(array_library=lambda: mx))
        monkeypatch.setattr(select, "backend_name", lambda requested: requested or "cuda")
    return driver.current_device()
