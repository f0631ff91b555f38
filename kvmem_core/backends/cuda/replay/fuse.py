"""Writing one kernel for all the small operations between two of our launches.

A thread computes an element of a result from an expression over the stored arrays, in float32.
Views become index arithmetic. A block first computes the reductions that its elements need.
Whatever would read another token's row is refused.
"""

import collections
import itertools
import math
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import mlx.core as mx

from kvmem_core.backends.cuda.replay.trace import Node

THREADS = 512
RESHAPES = ("Reshape", "Flatten", "Unflatten", "Squeeze", "ExpandDims")
VIEWS = (*RESHAPES, "Transpose", "Slice", "Broadcast")

_MAX_BLOCKS = 64  # for one result of one token
_UNROLLED = 16  # a reduction up to this size is part of the expression
_MAX_SHARED = 4096  # values in one reduction's result
_MAX_PRODUCT = 1 << 21  # weights in a product that one block computes: a router's
_TYPES = {
    mx.bfloat16: "BFloat16",
    mx.float16: "Float16",
    mx.float32: "float",
    mx.int32: "int",
    mx.uint32: "u32",
    mx.bool_: "bool",
}
_FORMULAS: dict[Any, str] = {
    **dict.fromkeys(["AsType", "Broadcast", "Full", "Copy", "StopGradient"], "{}"),
    **{
        name: f"{name.lower()}f({{}})"
        for name in ["Exp", "Expm1", "Log1p", "Sin", "Cos", "Tanh", "Erf", "Floor"]
    },
    **{"Add": "{} + {}", "Subtract": "{} - {}", "Multiply": "{} * {}", "Divide": "{} / {}"},
    **{"Less": "{} < {}", "LessEqual": "{} <= {}", "Greater": "{} > {}", "Equal": "{} == {}"},
    **{"GreaterEqual": "{} >= {}", "LogicalAnd": "{} && {}", "LogicalNot": "!{}"},
    **{"Negative": "-{}", "Square": "{0} * {0}", "Abs": "{0} < 0 ? -{0} : {0}"},
    **{"Maximum": "larger({}, {})", "Minimum": "smaller({}, {})", "Power": "powf({}, {})"},
    **{"Select": "{} ? {} : {}", "Sigmoid": "1 / (1 + expf(-{}))"},
    **{("Sqrt", False): "sqrtf({})", ("Sqrt", True): "rsqrtf({})", ("Log", 2): "logf({})"},
}
_REDUCTIONS = {2: "Sum", 5: "Max"}


class _Row:
    """The index of a block's own token. No arithmetic may use it."""

    def __format__(self, _: str) -> NoReturn:
        raise TypeError("the model's code mixes the tokens of a pass")


_ROW = _Row()
Index = tuple[Any, ...]  # for each axis: a C expression, 0, or `_ROW`


class Fused(NamedTuple):
    text: str
    inputs: list[Node]  # the kernel's parameters, before its results
    blocks: int  # the most that one result of one token can use


def fuse(results: Sequence[Node], stored: Container[Node]) -> Fused:
    """Write a kernel that computes `results` from constants and the `stored` nodes."""
    writer = _Writer(stored)
    sections = []
    for number, node in enumerate(results):  # each has blocks of its own, so they run side by side
        lines = writer.section(node, f"out{number}")
        sections.append("\n".join([f"if (blockIdx.z == {number}) {{", *lines, "}"]))
    parameters = [f"const {_type(x)}* {name}" for x, name in writer.inputs.items()]
    parameters += [f"{_type(node)}* __restrict__ out{n}" for n, node in enumerate(results)]
    early = [
        f"prefetch_constant<{math.prod(x.shape)}>({name});"
        for x, name in writer.inputs.items()
        if x.op == "Constant"
    ]
    head = f'#include "rows.cuh"\nKERNEL({", ".join(parameters)}) {{'
    text = "\n".join([head, *early, "await_inputs();", *sections, "}"])
    largest = max(math.prod(node.shape[1:]) for node in results)
    return Fused(text, list(writer.inputs), min(_MAX_BLOCKS, -(-largest // THREADS)))


def _type(node: Node) -> str:
    if node.dtype not in _TYPES:
        raise TypeError(f"the model computes in {node.dtype}")
    return _TYPES[node.dtype]


def _register(node: Node) -> str:
    return "float" if mx.issubdtype(node.dtype, mx.floating) else _type(node)


def _flat(index: Index, shape: Sequence[int]) -> str:
    terms = [f"{i} * {math.prod(shape[n + 1 :])}" for n, i in enumerate(index) if i != 0]
    return f"({' + '.join(terms) or 0})"


def _spread(flat: str, shape: Sequence[int]) -> Index:
    return tuple(
        f"({flat} / {math.prod(shape[n + 1 :])} % {size})" if size > 1 else 0
        for n, size in enumerate(shape)
    )


def _lead(index: Index) -> Index:
    return (_ROW,) if index and index[0] is _ROW else ()


def _with(index: Index, axis: int, value: Any) -> Index:
    return (*index[:axis], value, *index[axis + 1 :])


class _Writer:
    def __init__(self, stored: Container[Node]) -> None:
        self.inputs: dict[Node, str] = {}
        self._stored, self._names = stored, (f"t{n}" for n in itertools.count())
        self._lines: list[str] = []
        self._known: collections.ChainMap[Any, str] = collections.ChainMap()

    def section(self, node: Node, out: str) -> list[str]:
        self._prelude: list[str] = []
        self._staged: dict[Node, str] = {}
        size = math.prod(node.shape[1:])
        with self._scope(inherits=False) as lines:
            value = self._at(node, (_ROW, *_spread("i", node.shape[1:])))
        idle = f"if (blockIdx.x * THREADS >= {size}) return;"
        loop = f"EACH_ELEMENT(i, {size}) {{"
        store = f"{out}[blockIdx.y * {size} + i] = {_type(node)}({value});"
        return [idle, *self._prelude, loop, *lines, store, "}"]

    @contextmanager
    def _scope(self, inherits: bool) -> Iterator[list[str]]:
        outer = self._lines, self._known
        self._lines, self._known = (
            [],
            self._known.new_child() if inherits else collections.ChainMap(),
        )
        yield self._lines
        self._lines, self._known = outer

    def _let(self, kind: str, expression: str) -> str:
        self._lines.append(f"{kind} {(name := next(self._names))} = {expression};")
        return name

    def _at(self, node: Node, index: Index) -> str:
        """Return the name of one element's value. `index` may be for a shape that is broadcast."""
        own = index[len(index) - len(node.shape) :]
        index = tuple(i if size > 1 else 0 for i, size in zip(own, node.shape, strict=True))
        if (node, index) not in self._known:
            self._known[node, index] = self._let(_register(node), self._formula(node, index))
        return self._known[node, index]

    def _formula(self, node: Node, index: Index) -> str:
        if node in self._stored or node.op == "Constant":
            return self._load(node, index)
        key = (node.op, *node.arguments) if node.op in ("Sqrt", "Log") else node.op
        if formula := _FORMULAS.get(key):
            return formula.format(*(self._at(x, index) for x in node.inputs))
        op = (
            "Reshape"
            if node.op in RESHAPES
            else "ArgSort"
            if node.op == "ArgPartition"
            else node.op
        )
        if not (method := getattr(self, f"_{op.lower()}", None)):
            raise TypeError(f"the model uses MLX's {node.op}")
        return method(node, index, *node.inputs)

    def _load(self, node: Node, index: Index) -> str:
        if node.op == "Constant" and math.prod(node.shape) == 1:
            value = node.arguments[0].item()
            if _register(node) != "float":
                return str(int(value))
            return f"__uint_as_float({mx.array(value, mx.float32).view(mx.uint32).item()}u)"
        name = self.inputs.setdefault(node, f"in{len(self.inputs)}")
        if node.op != "Constant":
            if not _lead(index):
                format(_ROW)
            index = "blockIdx.y", *index[1:]
        return f"{_register(node)}({name}[{_flat(index, node.shape)}])"

    def _reshape(self, node: Node, index: Index, x: Node) -> str:
        if [n for n in node.shape if n > 1] == [n for n in x.shape if n > 1]:
            kept = (i for i, size in zip(index, node.shape, strict=True) if size > 1)
            return self._at(x, tuple(next(kept) if size > 1 else 0 for size in x.shape))
        n = len(_lead(index)) if x.shape[0] == node.shape[0] else 0
        flat = self._let("u32", _flat(index[n:], node.shape[n:]))
        return self._at(x, (*index[:n], *_spread(flat, x.shape[n:])))

    def _transpose(self, node: Node, index: Index, x: Node) -> str:
        axes = list(node.arguments[0])
        return self._at(x, tuple(index[axes.index(axis)] for axis in range(len(axes))))

    def _slice(self, node: Node, index: Index, x: Node) -> str:
        moves = zip(index, node.arguments[0], node.arguments[2], x.shape, strict=True)
        return self._at(
            x,
            tuple(
                i if (start, step) == (0, 1) else f"({start % size} + {i} * {step})"
                for i, start, step, size in moves
            ),
        )

    def _arange(self, node: Node, index: Index) -> str:
        return f"{float(node.arguments[0])}f + {index[0]} * {float(node.arguments[2])}f"

    def _concatenate(self, node: Node, index: Index, *parts: Node) -> str:
        axis, start, branches = node.arguments[0], 0, []
        for part in (part for part in parts if part.shape[axis]):
            end = start + part.shape[axis]
            inner = _with(index, axis, f"({index[axis]} - {start})")
            branches.append((f"{index[axis]} < {end}", part, inner))
            start = end
        return self._choose(node, branches)

    def _sliceupdate(self, node: Node, index: Index, x: Node, update: Node) -> str:
        *kind, starts, _, steps = node.arguments
        if kind not in ([], [4]) or any(starts) or set(steps) != {1}:  # 4: it replaces
            raise TypeError("the model updates the middle of an array")
        sizes = zip(index, update.shape, x.shape, strict=True)
        inside = " && ".join(f"{i} < {size}" for i, size, whole in sizes if size < whole)
        return self._choose(node, [(inside or "true", update, index), ("", x, index)])

    def _choose(self, node: Node, branches: Sequence[tuple[str, Node, Index]]) -> str:
        name = self._let(_register(node), "0")
        for number, (condition, part, index) in enumerate(branches, 1):
            with self._scope(inherits=True) as lines:
                value = self._at(part, index)
            head = f"if ({condition}) {{" if number < len(branches) else "{"
            self._lines += [f"{'else ' * (number > 1)}{head}", *lines, f"{name} = {value};", "}"]
        return name

    def _gatheraxis(self, node: Node, index: Index, x: Node, picks: Node) -> str:
        axis = node.arguments[0]
        return self._at(x, _with(index, axis, self._pick(picks, index, x.shape[axis])))

    def _gather(self, node: Node, index: Index, x: Node, picks: Node, *more: Node) -> str:
        if more or list(node.arguments[0]) != [0] or tuple(node.arguments[1]) != (1, *x.shape[1:]):
            raise TypeError("the model gathers along another axis than the first")
        n = len(picks.shape)
        return self._at(x, (self._pick(picks, index[:n], x.shape[0]), *index[n + 1 :]))

    def _pick(self, picks: Node, index: Index, size: int) -> str:
        return self._let("u32", f"within({self._at(picks, index)}, {size})")

    def _reduce(self, node: Node, index: Index, x: Node) -> str:
        kind, axes = _REDUCTIONS.get(node.arguments[0]), node.arguments[1]
        if not kind or _register(node) != "float":
            raise TypeError("the model uses a reduction other than a sum or a maximum of floats")
        sizes = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]

        def term(outer: Index, flat: str) -> str:
            inner = _spread(flat, sizes)
            return self._at(x, tuple(inner[n] if n in axes else i for n, i in enumerate(outer)))

        if (count := math.prod(sizes)) > _UNROLLED:
            return self._stage(node, index, node.shape, f"reduce<{kind}, {count}>", term)
        value, *rest = (term(index, str(n)) for n in range(count))
        for other in rest:
            value = f"{kind}::of({value}, {other})"
        return value

    def _matmul(self, node: Node, index: Index, x: Node, weights: Node) -> str:
        if weights.varies or len(weights.shape) != 2 or math.prod(weights.shape) > _MAX_PRODUCT:
            raise TypeError("a large product is left to MLX")

        def term(outer: Index, i: str) -> str:
            return f"{self._at(x, (*outer[:-1], i))} * {self._at(weights, (i, outer[-1]))}"

        return self._stage(node, index, node.shape, f"reduce<Sum, {x.shape[-1]}>", term)

    def _argsort(self, node: Node, index: Index, x: Node) -> str:
        if node.arguments[-1] != len(x.shape) - 1 or _register(x) != "float":
            raise TypeError("the model sorts integers, or along an inner axis")

        def key(outer: Index, i: str) -> str:
            return self._at(x, (*outer[:-1], i))

        return self._stage(node, index, (*x.shape[:-1], 1), f"arg_sort<{x.shape[-1]}>", key)

    def _stage(
        self,
        node: Node,
        index: Index,
        groups: Sequence[int],
        function: str,
        term: Callable[[Index, str], str],
    ) -> str:
        """Have the whole block compute a node into shared memory, and return one element."""
        lead = _lead(index)
        shape, groups = node.shape[len(lead) :], groups[len(lead) :]
        if math.prod(shape) > _MAX_SHARED:
            raise TypeError("a reduction's result is too large")
        if node not in self._staged:
            with self._scope(inherits=False) as lines:
                value = term((*lead, *_spread("group", groups)), "i")
            self._staged[node] = name = next(self._names)
            self._prelude += [
                f"__shared__ {_register(node)} {name}[{math.prod(shape)}];",
                f"{function}({name}, [&](u32 group, u32 i) {{",
                *lines,
                f"return {value};",
                "});",
            ]
        return f"{self._staged[node]}[{_flat(index[len(lead) :], shape)}]"
