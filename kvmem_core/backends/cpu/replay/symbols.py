"""Stand-ins for what changes from step to step, while a step is written to a tape.

None of them has a value to show, so no code can branch on one or compute with one unseen. Whatever
they do not support raises, and that step is then not taped.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn, Protocol

import mlx.core as mx
import numpy as np

Source = Callable[[Any], Sequence[Any]]  # from what a replay is given, to arguments


class Recording(Protocol):
    """What an operation on a stand-in asks of its tape."""

    def variables(self, key: Hashable, count: int, source: Source) -> list["Variable"]: ...

    def blank(self, shape: Sequence[int]) -> "Symbol": ...

    def fed(self, shape: Sequence[int], source: Callable[[Any], np.ndarray]) -> "Symbol": ...

    def contiguous(self, x: "Symbol") -> "Symbol": ...

    def combine(self, x: "Symbol", operator: str, y: Any, out: Any = None) -> "Symbol": ...


class Opaque:
    __array_ufunc__ = None

    def __init__(self, tape: Recording) -> None:
        self.tape = tape

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a taped step has no values yet")

    __array__ = __bool__ = __eq__ = __ne__ = __iter__ = _refuse


class Variable(Opaque):
    """One argument of a launch: a number, or the address of an array."""

    def __init__(self, tape: Recording, index: int) -> None:
        super().__init__(tape)
        self.index = index


class Given(Opaque):
    """The tokens or the positions. `read` finds them in what a replay is given."""

    def __init__(self, tape: Recording, shape: tuple[int, ...], read: Callable[[Any], Any]) -> None:
        super().__init__(tape)
        self.shape, self.read = shape, read


class Symbol(Opaque):
    """An activation: a view of the tape's memory, which is free again once `owner` is dropped."""

    dtype = mx.float32

    def __init__(self, tape: Recording, view: np.ndarray, owner: object) -> None:
        super().__init__(tape)
        self.view, self._owner = view, owner
        self.shape, self.size, self.ndim = view.shape, view.size, view.ndim

    def __len__(self) -> int:
        return len(self.view)

    def __getitem__(self, index: Any) -> "Symbol":
        return self._seen_as(self.view[index])

    def reshape(self, *shape: Any) -> "Symbol":
        if not np.may_share_memory(view := self.view.reshape(*shape), self.view):
            return self.tape.contiguous(self).reshape(*shape)
        return self._seen_as(view)

    def flatten(self, start_axis: int = 0, end_axis: int = -1) -> "Symbol":
        return self.reshape(*self.shape[:start_axis], -1, *self.shape[end_axis:][1:])

    def transpose(self, *axes: Any) -> "Symbol":
        return self._seen_as(self.view.transpose(*axes))

    def swapaxes(self, first: int, second: int) -> "Symbol":
        return self._seen_as(self.view.swapaxes(first, second))

    def split(self, indices_or_sections: Any, axis: int = 0) -> list["Symbol"]:
        return list(map(self._seen_as, np.split(self.view, indices_or_sections, axis)))

    def astype(self, dtype: mx.Dtype) -> "Symbol":
        return self if dtype == self.dtype else self._refuse()

    def __add__(self, other: Any) -> "Symbol":
        return self.tape.combine(self, "+", other)

    def __mul__(self, other: Any) -> "Symbol":
        return self.tape.combine(self, "*", other)

    def __truediv__(self, divisor: float) -> "Symbol":
        return self * (1 / divisor)

    def __iadd__(self, other: Any) -> "Symbol":
        return self.tape.combine(self, "+", other, out=self)

    def __imul__(self, other: Any) -> "Symbol":
        return self.tape.combine(self, "*", other, out=self)

    __radd__, __rmul__ = __add__, __mul__

    def _seen_as(self, view: Any) -> "Symbol":
        if not np.may_share_memory(view, self.view):  # NumPy made a copy, which no tape would redo
            self._refuse()
        return Symbol(self.tape, view, self._owner)
