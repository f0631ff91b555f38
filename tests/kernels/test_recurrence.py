"""The portable and the CPU kernels for recurrent layers."""

import pytest

from kvmem_core.backends.shared.states import ArrayStates
from tests.helpers import KERNELS, ROUNDING
from tests.kernels.recurrent_cases import assert_matches_numpy


@pytest.mark.parametrize("delta", [True, False], ids=["gated delta", "mamba-2"])
def test_portable(delta):
    assert_matches_numpy(ArrayStates, delta, "float32", ROUNDING)


@pytest.mark.skipif("cpu" not in KERNELS, reason="needs the CPU kernels")
@pytest.mark.parametrize("delta", [True, False], ids=["gated delta", "mamba-2"])
def test_cpu(delta):
    from kvmem_core.backends.cpu.states import CpuStates

    assert_matches_numpy(CpuStates, delta, "float32", 1e-5)
