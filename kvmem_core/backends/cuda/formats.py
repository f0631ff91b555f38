"""The formats of weights that the CUDA products read (`src/weights.cuh`)."""

from typing import NamedTuple

import mlx.core as mx

from kvmem_core.backends.cuda.driver import Device
from kvmem_core.backends.cuda.jit import Constants, Kernel


class Format(NamedTuple):
    dtype: mx.Dtype
    inputs: int
    group: int  # inputs with one scale, or 0 for plain weights
    bits: int = 4  # of a code
    microscaled: bool = False  # mxfp4: codes are floats, and scales are powers of two

    @property
    def width(self) -> int:
        """The bits of a weight."""
        return self.bits if self.group else 16

    @property
    def supported(self) -> bool:
        whole = self.group % 32 == 0 and self.inputs % 8 == 0  # in pieces of 16 bytes
        return self.dtype in (mx.bfloat16, mx.float16) and whole and self.inputs > 0


def format_kernel(
    device: Device,
    file: str,
    form: Format,
    constants: Constants,
    macros: dict[str, str],
    **more: int,
) -> Kernel:
    """Make a kernel from a source that includes `weights.cuh`."""
    layout = {"BITS": form.width, "MICROSCALED": int(form.microscaled)}
    constants = {"T": form.dtype, "GROUP": form.group or 1, **layout, **constants}
    factors = str(2 - form.microscaled if form.group else 0)
    return Kernel(device, file, constants, macros={"FACTORS": factors, **macros}, **more)  # type: ignore[arg-type]


def each_matrix(count: int) -> dict[str, str]:
    """Return the macro with which a kernel repeats its parameters for each matrix."""
    return {"EACH(f)": " ".join(f"f({number})" for number in range(count))}
