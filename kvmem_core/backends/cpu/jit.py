"""How kernels are declared to Numba.

Kernels take 64-bit integers only, most of them addresses. So each is compiled once, whatever
its arrays' layouts and flags, and one kernel calls another through a plain function pointer.
"""

import functools
import hashlib
import threading
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from llvmlite.ir import ArrayType
from numba import types
from numba.core import config
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from kvmem_core.backends.cpu import target
from kvmem_core.backends.cpu.emit import I64, Emitter, Value

Function = Callable[..., Any]

INT, FLOAT, NOTHING = types.int64, types.float32, types.void
_OPTIONS = {"error_model": "numpy", "_nrt": False}
_compiling = threading.RLock()

helper: Callable[[Function], Function] = numba.njit(
    no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS
)


def instruction(returns: Any, *parameters: Any) -> Callable[[Function], Function]:
    """Make `emit(emitter, *values)` callable from kernels. With no parameters, it takes ints."""

    def declare(emit: Function) -> Function:
        def stub(*args: Any) -> Any:
            raise TypeError("only compiled code can call an instruction")

        class Template(AbstractTemplate):
            key = staticmethod(stub)

            def generic(self, args: tuple[Any, ...], _: Any) -> Any:
                return returns(*(parameters or [INT] * len(args)))

        def lower(context: Any, builder: Any, _: Any, args: list[Value]) -> Value:
            result = emit(Emitter(builder), *args)
            return context.get_dummy_value() if returns is NOTHING else result

        infer_global(stub, types.Function(Template))
        lower_builtin(stub, types.VarArg(types.Any))(lower)
        return stub

    return declare


def record(fields: Any) -> Function:
    """An instruction that reads a `NamedTuple` of ints from row `index` of an int64 table."""
    count = len(fields._fields)

    def emit(e: Emitter, table: Value, index: Value) -> Value:
        return e.load(ArrayType(I64, count), table, e.mul(index, 8 * count))

    return instruction(types.NamedUniTuple(INT, count, fields))(emit)


class Kernel:
    """A C function, compiled or loaded from Numba's cache when its address is first needed."""

    def __init__(self, function: Function, variant: str = "", **names: Any) -> None:
        self._source = function, variant, names
        self.compiled: Any = None

    @functools.cached_property
    def address(self) -> int:
        function, variant, names = self._source
        signature = NOTHING(*[INT] * function.__code__.co_argcount)
        with _compiling:
            if self.compiled is None:
                self.compiled = _cached(numba.cfunc, signature, _copy(function, variant, names))
        return int(self.compiled.address)


def entry_point(function: Function, signature: Any, **options: Any) -> Function:
    """Compile for calls from Python that skip Numba's look-up by argument types."""
    dispatcher = _cached(numba.njit, signature, _copy(function, "", {}), **options)
    _dispatchers.append(dispatcher)
    entry: Function = dispatcher.get_overload(signature)
    return entry


_dispatchers: list[Any] = []  # they own the code behind the entry points


def _cached(compiler: Function, signature: Any, function: Function, **options: Any) -> Any:
    try:
        return compiler(signature, cache=True, **_OPTIONS, **options)(function)
    except (RuntimeError, OSError):  # no folder can be written, or the disk is full
        return compiler(signature, **_OPTIONS, **options)(function)


def _copy(function: Function, variant: str, names: dict[str, Any]) -> Function:
    # Numba names cache files after the function, and notices changes to its own file only.
    # Variants under one name could also take each other's files when two processes compile.
    copy = FunctionType(function.__code__, {**function.__globals__, **names})
    copy.__qualname__ = f"{function.__name__}_{variant}_{_build()}"
    return copy


@functools.cache
def _build() -> str:
    digest = hashlib.sha256(f"{config.CPU_NAME} {target.FEATURES}".encode())
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:10]
