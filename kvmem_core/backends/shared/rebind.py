"""Changing what one model's code calls, while every other model in the process is left alone."""

import functools
import types
from typing import Any


def rebind(module: Any, **names: Any) -> None:
    """Run this module's own methods with some of their global names replaced.

    The module gets a generated subclass whose methods are the original code objects over
    private globals. A module whose methods use none of the names is left as it is.
    """
    module.__class__ = _subclass(module.__class__, tuple(names.items()))


def mix_in(module: Any, methods: type) -> None:
    """Give this module a generated subclass in which `methods` come before its own."""
    module.__class__ = _mixed(module.__class__, methods)


@functools.cache
def _mixed(base: type, methods: type) -> type:
    return type(base.__name__, (methods, base), {})


@functools.cache
def _subclass(base: type, names: tuple[tuple[str, Any], ...]) -> type:
    methods: dict[str, Any] = {}
    for owner in reversed(base.__mro__):
        methods.update(vars(owner))
    changed = {}
    for name, method in methods.items():
        if not isinstance(method, types.FunctionType) or method.__module__ == "mlx.nn.layers.base":
            continue
        if name.startswith("__") and name != "__call__":
            continue
        if any(key in method.__globals__ and _mentions(method.__code__, key) for key, _ in names):
            changed[name] = _with_globals(method, dict(names))
    if not changed:
        return base
    return type(base.__name__, (base,), {"__module__": base.__module__, **changed})


def _mentions(code: types.CodeType, name: str) -> bool:
    inner = (const for const in code.co_consts if isinstance(const, types.CodeType))
    return name in code.co_names or any(_mentions(const, name) for const in inner)


def _with_globals(method: types.FunctionType, names: dict[str, Any]) -> types.FunctionType:
    private = {**method.__globals__, **names}
    copy = types.FunctionType(
        method.__code__, private, method.__name__, method.__defaults__, method.__closure__
    )
    copy.__kwdefaults__ = method.__kwdefaults__
    return copy
