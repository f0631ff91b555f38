"""Cutting a weight product into blocks (`src/matmul.cu`, `src/shares.cu`).

The tilings are the fastest of some two hundred on an H200, each timed inside a whole pass.
"""

from functools import cache, lru_cache
from typing import NamedTuple

from kvmem_core.backends.cuda.driver import Device
from kvmem_core.backends.cuda.formats import Format, each_matrix, format_kernel
from kvmem_core.backends.cuda.jit import Kernel
from kvmem_core.backends.cuda.replay.recording import Command

Outputs = tuple[int, ...]  # of each matrix

_MOST_SHARES = 8
_SHARE_THREADS = 128


class Tiling(NamedTuple):
    """The constants of `matmul.cu`."""

    tokens: int
    team_warps: int
    teams: int
    run: int
    stages: int = 2

    @property
    def rows(self) -> int:
        return 32 * self.team_warps

    @property
    def threads(self) -> int:
        return 32 * self.team_warps * self.teams

    @property
    def resident(self) -> int:
        """The blocks on a processor that leave a thread enough registers."""
        threads = 640 if self.tokens <= 8 else 512 if self.tokens <= 48 else 384
        return min(8, threads // self.threads)

    def blocks(self, outputs: Outputs) -> int:
        """Count the blocks for one tile of tokens."""
        return sum(-(-count // self.rows) for count in outputs)

    def shared_bytes(self, form: Format) -> int:
        staged = 4 * self.run * (self.rows * form.width // 8 + self.tokens * 2)
        sums = 4 * self.tokens * (self.rows + 4)
        return self.teams * max(self.stages * staged, sums)

    def room(self, device: Device, form: Format) -> int:
        """Count the blocks that the device runs at once."""
        return device.processors * min(self.resident, device.blocks_in(self.shared_bytes(form)))


_WIDEST = Tiling(tokens=64, team_warps=4, teams=1, run=32)


def tiling_for(device: Device, form: Format, outputs: Outputs, tokens: int, tiles: int) -> Tiling:
    """Choose the blocks for this many tiles, each of this many tokens."""
    # In a turn, a team reads one cache line of each row.
    run = 64 if form.width <= 4 else 32 if form.group else 16
    if tokens > 32:  # unless the tokens would then take too much shared memory
        run = min(run, 32)
    if tokens <= 8:
        tiling = Tiling(tokens, team_warps=1, teams=4, run=run)
    elif tokens < _WIDEST.tokens:
        tiling = Tiling(tokens, team_warps=2, teams=2, run=run)
    else:
        tiling = _WIDEST._replace(run=run)
    while 4 * run * (tiling.teams // 2) >= form.inputs or not tiling.room(device, form):
        tiling = tiling._replace(teams=tiling.teams // 2)
    # While all blocks still run at once, each may as well have more teams, or read further ahead.
    blocks = tiling.blocks(outputs) * tiles
    wider = tiling._replace(teams=8)
    if tiling.teams == 4 and blocks <= wider.room(device, form):
        tiling = wider
    deeper = tiling._replace(stages=3)
    return deeper if tiles == 1 and blocks <= deeper.room(device, form) else tiling


@cache
def matmul_kernel(
    device: Device, form: Format, count: int, tiling: Tiling, experts: bool = False
) -> Kernel:
    """Make the kernel for `count` matrices."""
    return format_kernel(
        device,
        "matmul",
        form,
        {name.upper(): value for name, value in tiling._asdict().items()},
        {"EXPERTS": str(int(experts)), **each_matrix(count)},
        threads=tiling.threads,
        resident=tiling.resident,
        shared=-(-tiling.shared_bytes(form) // 128) * 128,
    )


@cache
def shares_kernel(device: Device, form: Format, count: int) -> Kernel:
    constants = {"MOST_SHARES": _MOST_SHARES}
    macros = each_matrix(count)
    return format_kernel(device, "shares", form, constants, macros, threads=_SHARE_THREADS)


def scratch_bytes(device: Device) -> int:
    """Return the size of `Frame.scratch`: a float for each sum of the blocks that run at once."""
    return 4 * device.processors * _WIDEST.resident * _WIDEST.rows * _WIDEST.tokens


def _tile_size(tokens: int) -> int:
    if tokens > 96:
        return _WIDEST.tokens
    tiles = -(-tokens // 48)
    return next(size for size in (2, 8, 16, 32, 48) if size * tiles >= tokens)


@lru_cache(maxsize=1024)  # every layer asks for the same few
def command(device: Device, form: Format, outputs: Outputs, tokens: int, scratch: int) -> Command:
    """Plan a launch. The tokens and the matrices follow its inputs. `scratch` may be 0."""
    size = _tile_size(tokens)
    tiles = -(-tokens // size)
    tiling = tiling_for(device, form, outputs, size, tiles)
    across = tiling.blocks(outputs)
    shares = 1
    if scratch and size > 8:  # few outputs would leave processors idle, so share out the inputs too
        turns = form.inputs // (4 * tiling.run * tiling.teams)
        shares = max(1, min(tiling.room(device, form) // (across * tiles), turns, _MOST_SHARES))
    kernel = matmul_kernel(device, form, len(outputs), tiling)
    product = Command(kernel, (across, tiles, shares), [scratch], [*outputs, tokens, form.inputs])
    if shares == 1:
        return product
    quads = across * tiling.rows // 4
    kernel = shares_kernel(device, form, len(outputs))
    blocks = -(-quads // _SHARE_THREADS), tokens, 1
    adding = Command(kernel, blocks, [scratch], [*outputs, shares, tiling.rows, quads])
    return product._replace(then=adding)
