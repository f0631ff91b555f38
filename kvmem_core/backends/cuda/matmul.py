"""Weight products for the tens or hundreds of tokens of a replayed pass (`src/matmul.cu`).

Dequantizing a whole model for cuBLAS takes several times as long as such a pass should.
"""

from functools import cache

from kvmem_core.backends.cuda.driver import Device
from kvmem_core.backends.cuda.formats import Format, each_matrix, format_kernel
from kvmem_core.backends.cuda.jit import Kernel
from kvmem_core.backends.cuda.replay.recording import Command, Frame

MIN_TOKENS = 33  # for fewer, `linear.cu` serves

_TOKENS = 64  # of a block
_ROWS = 128  # outputs of a block
_RESIDENT = 2  # blocks on a processor. A third would spill registers.
_MOST_SHARES = 8  # of the inputs. One block adds up all their sums.
_LEAST_INPUTS = 256  # of a share
_PREFETCH_BYTES = 512  # of each row


@cache
def matmul_kernel(device: Device, form: Format, count: int) -> Kernel:
    """Make the kernel for `count` matrices."""
    turn_bytes = 256 if form.group else 128  # of one token's inputs
    return format_kernel(
        device,
        "matmul",
        form,
        {"TOKENS": _TOKENS, "PREFETCH_BYTES": _PREFETCH_BYTES},
        each_matrix(count),
        threads=128,
        resident=_RESIDENT,
        shared=2 * _TOKENS * (turn_bytes + 64),
    )


def scratch_bytes(device: Device) -> int:
    """Return the size of `Frame.scratch`, which must start as zeros."""
    return _counter_bytes(device) + _RESIDENT * device.processors * _ROWS * _TOKENS * 4


def _counter_bytes(device: Device) -> int:
    return 256 * device.processors


def command(device: Device, form: Format, outputs: tuple[int, ...], frame: Frame) -> Command:
    """Plan a launch. The tokens and the matrices follow its inputs."""
    row_blocks = sum(-(-count // _ROWS) for count in outputs)
    token_blocks = -(-frame.rows // _TOKENS)
    # A matrix with few outputs would leave most processors idle, so its inputs are shared out too.
    room = _RESIDENT * device.processors // (row_blocks * token_blocks)
    shares = max(1, min(room, _MOST_SHARES, form.inputs // _LEAST_INPUTS))
    return Command(
        matmul_kernel(device, form, len(outputs)),
        (row_blocks, token_blocks, shares),
        [frame.scratch, frame.scratch + _counter_bytes(device)],
        [*outputs, frame.rows, form.inputs],
    )
