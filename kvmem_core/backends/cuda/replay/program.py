"""A traced pass as a list of launches, with a place in memory for each array between them."""

import collections
import functools
import math
from collections.abc import Iterable, Iterator, Sequence

import mlx.core as mx

from kvmem_core.backends.cuda import matmul
from kvmem_core.backends.cuda.driver import Device
from kvmem_core.backends.cuda.jit import Kernel, compile_ahead
from kvmem_core.backends.cuda.replay.fuse import RESHAPES, THREADS, VIEWS, fuse
from kvmem_core.backends.cuda.replay.recording import MAX_ROWS, ROWS, Command, Frame
from kvmem_core.backends.cuda.replay.trace import Node, Step, Trace
from kvmem_core.backends.cuda.storage import locate
from kvmem_core.backends.cuda.stream import RawLaunch


class Program:
    """`tokens`, `positions`, `logits` and `scratch` are addresses. Positions follow the tokens."""

    def __init__(self, device: Device, trace: Trace) -> None:
        self._device, self.sources = device, trace.sources
        logits = _underlying(trace.logits)
        self._steps = list(_with_fused_steps(device, trace, logits))
        offsets, size = _place([trace.tokens, trace.positions], self._steps, logits)
        self._arena = mx.zeros(-(-size // 4), mx.uint32)
        self._scratch = mx.zeros(matmul.scratch_bytes(device) // 4, mx.uint32)
        base, self.scratch = locate(device, [self._arena, self._scratch])
        self._addresses = {node: base + offset for node, offset in offsets.items()}
        self._constants: dict[int, tuple[mx.array, mx.array, int]] = {}  # which keeps them alive
        self.tokens, self.positions = (
            self._addresses[trace.tokens],
            self._addresses[trace.positions],
        )
        self.logits, self.dtype = self._addresses[logits], logits.dtype
        self.vocabulary = trace.logits.shape[-1]

    def launches(self, frame: Frame) -> list[RawLaunch]:
        at = self._addresses.__getitem__
        commands = []
        for step in self._steps:
            command: Command | None = step.build(frame, *map(at, step.operands))
            while command:
                commands.append((command, step.outputs))
                command = command.then
        self._locate(x for command, _ in commands for x in command.inputs if not isinstance(x, int))
        launches = []
        for (kernel, blocks, given, scalars, _), outputs in commands:
            first = [x if isinstance(x, int) else self._constants[id(x)][2] for x in given]
            launches.append(RawLaunch(kernel, blocks, [*first, *map(at, outputs), *scalars]))
        return launches

    def _locate(self, constants: Iterable[mx.array]) -> None:
        new = {id(x): (x, mx.contiguous(x)) for x in constants if id(x) not in self._constants}
        found = locate(self._device, [whole for _, whole in new.values()])
        self._constants |= {key: (*new[key], at) for key, at in zip(new, found, strict=True)}


def _underlying(node: Node) -> Node:
    """Skip the views that leave the elements in their order."""
    while node.op in (*RESHAPES, "Transpose") and node.inputs[0].shape[:1] == (ROWS,):
        if node.op == "Transpose":
            moved = [axis for axis in node.arguments[0] if node.inputs[0].shape[axis] > 1]
            if moved != sorted(moved):
                break
        node = node.inputs[0]
    return node


def _cone(roots: Iterable[Node], stored: set[Node]) -> dict[Node, None]:
    """List, in a fixed order, the nodes that must be computed for `roots`."""
    cone: dict[Node, None] = {}
    stack = list(roots)
    while stack:
        if (node := stack.pop()) not in cone and node not in stored:
            cone[node] = None
            stack += node.inputs
    return cone


def _with_fused_steps(device: Device, trace: Trace, logits: Node) -> Iterator[Step]:
    """Put a kernel before each step, which computes its operands and what later ones reuse."""
    steps = [s._replace(operands=list(map(_underlying, s.operands))) for s in trace.steps]
    wanted = {logits, *(node for step in steps for node in step.operands)}
    stored = {trace.tokens, trace.positions, *(node for step in steps for node in step.outputs)}
    users = collections.defaultdict(list)
    for node in _cone(wanted, stored):
        for x in node.inputs:
            users[x].append(node)
    for step in [*steps, None]:
        roots = [node for node in (step.operands if step else [logits]) if node not in stored]
        results = dict.fromkeys(roots)
        for node in (cone := _cone(roots, stored)):
            if node in wanted or any(user not in cone for user in users[node]):
                while node.op in VIEWS and node not in wanted and node not in stored:
                    node = node.inputs[0]
                if node.varies and node not in stored and node.shape[0] == ROWS:
                    results[node] = None
        if results:
            yield _fused_step(device, list(results), stored)
            stored.update(results)
        if step:
            yield step


@functools.cache
def _kernel(device: Device, text: str) -> Kernel:
    kernel = Kernel(device, "fused", {"THREADS": THREADS}, threads=THREADS, resident=2, text=text)
    compile_ahead([kernel])
    return kernel


def _fused_step(device: Device, results: list[Node], stored: set[Node]) -> Step:
    text, inputs, blocks = fuse(results, stored)
    kernel = _kernel(device, text)

    def build(frame: Frame, *addresses: int) -> Command:
        given = iter(addresses)
        arguments = [x.arguments[0] if x.op == "Constant" else next(given) for x in inputs]
        # Each block repeats its token's reductions, which pays only while processors are idle.
        each = max(1, min(blocks, 2 * device.processors // (frame.rows * len(results))))
        return Command(kernel, (each, frame.rows, len(results)), arguments)

    return Step([x for x in inputs if x.op != "Constant"], results, build)


def _place(given: list[Node], steps: Sequence[Step], kept: Node) -> tuple[dict[Node, int], int]:
    """Return each array's offset, and their size in all. An array's place is free after its use."""
    last = {node: n for n, step in enumerate(steps) for node in (*step.outputs, *step.operands)}
    free: dict[int, list[int]] = collections.defaultdict(list)
    offsets, end = {}, 0

    def size(node: Node) -> int:
        return -(-MAX_ROWS * math.prod(node.shape[1:]) * node.dtype.size // 256) * 256

    for number, step in enumerate([Step([], given, Command), *steps], -1):
        for node in step.outputs:
            if not free[size(node)]:
                free[size(node)].append(end)
                end += size(node)
            offsets[node] = free[size(node)].pop()
        for node in dict.fromkeys([*step.operands, *step.outputs]):
            if last.get(node) == number and node is not kept and node not in given:
                free[size(node)].append(offsets[node])
    return offsets, end
