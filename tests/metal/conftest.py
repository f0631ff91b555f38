import functools

import mlx.core as mx
import pytest

from kvmem_core.backends import select
from kvmem_core.backends.metal import attention
from kvmem_core.backends.portable import tuning
from tests.metal import emulator, on_cuda


@pytest.fixture
def metal(request, monkeypatch, tmp_path):
    """Lets the metal backend run: on a Mac's GPU, else on an NVIDIA one, else in the emulator."""
    monkeypatch.setattr(tuning, "folder", lambda: tmp_path / "verdicts")
    if mx.metal.is_available():
        return
    stand_in = on_cuda.metal_kernel
    if not mx.cuda.is_available():
        request.getfixturevalue("clang")
        sanitize = "sanitized" in request.fixturenames
        stand_in = functools.partial(emulator.metal_kernel, sanitize)
    monkeypatch.setattr(mx.fast, "metal_kernel", stand_in)
    monkeypatch.setattr(attention, "_kernels", functools.cache(attention._kernels.__wrapped__))
    monkeypatch.setattr(select, "backend_name", lambda requested: requested or "metal")


@pytest.fixture
def sanitized(metal):
    """As `metal`, and in the emulator with the sanitizers and the race detector on."""


@pytest.fixture
def plant(monkeypatch):
    """`plant(old, new)` changes the text of the attention kernel."""

    def change(old, new):
        text = attention.sources()
        assert old in text.attend
        changed = text._replace(attend=text.attend.replace(old, new, 1))
        monkeypatch.setattr(attention, "sources", lambda: changed)

    return change
