"""Tracing a pass: the graph of MLX's primitives between our own launches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx

from kvmem_core.backends.cuda.replay import recording
from kvmem_core.backends.cuda.replay.recording import ROWS, Build, Recorder, Source

_MAX, _SUM = 5, 2  # of MLX's reductions


@dataclass(eq=False)
class Node:
    """An array. `op` is a primitive's name, "Constant", or "Given" for what a launch returned."""

    op: str
    shape: tuple[int, ...]
    dtype: mx.Dtype
    inputs: Sequence["Node"] = ()
    arguments: Sequence[Any] = ()
    varies: bool = field(init=False)  # from one step to the next

    def __post_init__(self) -> None:
        self.varies = self.op == "Given" or any(node.varies for node in self.inputs)


class Step(NamedTuple):
    operands: list[Node]
    outputs: list[Node]
    build: Build


class Trace(NamedTuple):
    tokens: Node
    positions: Node
    steps: list[Step]
    logits: Node
    sources: list[Source]


def trace(run: Callable[[mx.array, mx.array, Recorder], mx.array]) -> Trace:
    """Trace `run(tokens, positions, recorder)`, which returns the logits."""
    recorder, events = Recorder(), list[dict[str, Any]]()

    def traced(tokens: mx.array, positions: mx.array) -> list[mx.array]:
        recorder.traced = positions.sum()
        logits = run(tokens, positions, recorder)
        return [logits, *(x for call in recorder.calls for x in (*call.operands, *call.outputs))]

    before = recording.current.set(recorder)
    try:
        # For its CPU, MLX spells norms and RoPE out in simple primitives. Nothing runs there.
        with mx.stream(mx.cpu):
            inputs = mx.zeros((ROWS, 1), mx.int32), mx.zeros(ROWS, mx.int32)
            mx.export_function(events.append, traced, *inputs)
    finally:
        recording.current.reset(before)
    parts = {event["type"]: event[event["type"]] for event in events if event["type"] in event}
    logits, *rest = parts["outputs"]
    listed = iter(rest)
    calls = [
        ([next(listed) for _ in call.operands], [next(listed) for _ in call.outputs], call.build)
        for call in recorder.calls
    ]
    given = [*parts["inputs"], *(array for _, outputs, _ in calls for array in outputs)]
    nodes = {name: Node("Constant", a.shape, a.dtype, (), [a]) for name, a in parts["constants"]}
    nodes |= {name: Node("Given", shape, dtype) for name, shape, dtype in given}
    for event in events:
        if event["type"] == "primitive" and event["outputs"][0][0] not in nodes:
            nodes |= _read(event, [nodes[name] for name, *_ in event["inputs"]])

    def found(arrays: Sequence[tuple[Any, ...]]) -> list[Node]:
        return [nodes[name] for name, *_ in arrays]

    steps = [Step(found(operands), found(outputs), build) for operands, outputs, build in calls]
    tokens, positions = found(parts["inputs"])
    return Trace(tokens, positions, steps, nodes[logits[0]], list(recorder.sources.values()))


def _read(event: dict[str, Any], inputs: list[Node]) -> dict[str, Node]:
    op, arguments = event["name"], event["arguments"]
    if op == "Split":
        axis, start, slices = arguments[1], [0] * len(inputs[0].shape), {}
        for name, shape, dtype in event["outputs"]:
            slices[name] = Node("Slice", shape, dtype, inputs, [[*start], None, [1] * len(start)])
            start[axis] += shape[axis]
        return slices
    (name, shape, dtype), *others = event["outputs"]
    if others:
        raise TypeError(f"the model uses {op}")
    if op == "Softmax":

        def reduced(kind: int, x: Node) -> Node:
            return Node("Reduce", (*shape[:-1], 1), dtype, [x], [kind, [len(shape) - 1]])

        shifted = Node("Subtract", shape, dtype, [inputs[0], reduced(_MAX, inputs[0])])
        powers = Node("Exp", shape, dtype, [shifted])
        return {name: Node("Divide", shape, dtype, [powers, reduced(_SUM, powers)])}
    return {name: Node(op, shape, dtype, inputs, arguments)}
