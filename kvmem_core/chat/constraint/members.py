"""The grammar of an object's members: each key at most once, and all the required ones.

llguidance's rules take a 64-bit parameter, so any order costs one alternative for each key.
"""

import functools
from dataclasses import dataclass
from itertools import pairwise

from kvmem_core.chat.constraint.lark import Lark
from kvmem_core.chat.template.syntax import shared_start
from kvmem_core.chat.values import Json

_KEY_BITS = 56  # one for each key that was written. The rest count the members before this one.
_COUNT, _MAX_COUNT = f"[{_KEY_BITS}:64]", 255
_MAX_PARTS = 5
# llguidance loses the parameter of a rule that it inlines, which a condition prevents.
_ALWAYS = "ge(_, 0)"


@dataclass(frozen=True)
class Form:
    """One way to write what follows a key: up to the next key, and up to the object's end.

    An `unchecked` form may stand even where the object must, or must not, go on.
    """

    joined: str
    ended: str
    unchecked: bool = False


@dataclass(frozen=True)
class Member:
    """`name` is None where the expression `key` stands for keys that are not listed."""

    name: str | None
    key: str
    forms: tuple[Form, ...]


def in_order(lark: Lark, members: list[Member], shape: Json) -> str:
    """Return one or more members in the order given. The parameter is the next one's position."""
    pick, choices, needed = lark.name(), [], 0
    listed = [member for member in members if member.name is not None]
    last = max((at for at, m in enumerate(listed, 1) if m.name in shape["required"]), default=0)
    more = f"le(_, {len(listed) - (listed == members)})"
    value = functools.partial(_value, lark, f"{pick}::_", more, f"ge(_, {last})")
    for at, member in enumerate(listed):
        choices.append(
            f"{member.key} {value(member)}::{at + 1:#x} %if and(ge(_, {needed}), le(_, {at}))"
        )
        needed = at + 1 if member.name in shape["required"] else needed
    choices += [
        f"{member.key} {value(member)}::{len(listed):#x} %if ge(_, {last})"
        for member in members[len(listed) :]
    ]
    lark.define(f"{pick}::_", *choices)
    return f"{pick}::0x0"


def in_any_order(lark: Lark, members: list[Member], shape: Json) -> str:
    """Return one or more members in any order."""
    names = [member.name for member in members if member.name is not None]
    parts = _partition(sorted(names))[:_MAX_PARTS]
    lark.parts = max(lark.parts, len(parts))
    tracked = sorted(parts[lark.part % len(parts)], key=lambda n: n not in shape["required"])
    bits: dict[str | None, int] = {name: bit for bit, name in enumerate(tracked)}

    most = len(names) if len(names) == len(members) else _MAX_COUNT
    most = min(most, shape.get("maxProperties", most))
    least = max(shape.get("minProperties", 0), len(shape["required"]))
    more = f"lt({_COUNT}, {max(most - 1, 0)})" if most < _MAX_COUNT else _ALWAYS
    done = f"ge({_COUNT}, {min(max(least - 1, 0), _MAX_COUNT)})"
    if needed := sum(name in shape["required"] for name in tracked):
        done = f"and({done}, is_ones([0:{needed}]))"

    pick = lark.name()
    value = functools.partial(_value, lark, f"{pick}::incr({_COUNT})", more, done)
    choices = [
        f"{member.key} {value(member)}::set_bit({bit}) %if bit_clear({bit})"
        if (bit := bits.get(member.name)) is not None
        else f"{member.key} {value(member)}::_ %if {_ALWAYS}"
        for member in members
    ]
    lark.define(f"{pick}::_", *choices)
    return f"{pick}::0x0"


def _value(lark: Lark, following: str, more: str, done: str, member: Member) -> str:
    """Return the rule for a member's value and all that comes after it."""
    options = []
    for form in member.forms:
        options.append(f"{form.joined} {following} %if {more}")
        if form.unchecked:
            options += [form.ended, f"{form.joined} /(?s:.+)/ %if not({more})"]
        else:
            options.append(f"{form.ended} %if {done}")
    return lark.rule(*options, attributes="::_")


def _partition(names: list[str]) -> list[list[str]]:
    """Cut sorted names into parts that fit the bits, where neighbours have least in common.

    A part cannot tell that another part's keys are used up, so they should share no prefix.
    """
    shared = [len(shared_start(*pair)) for pair in pairwise(names)]
    parts, start = [], 0
    while len(names) - start > _KEY_BITS:
        ends = range(start + _KEY_BITS, start + _KEY_BITS * 3 // 4, -1)
        end = min(ends, key=lambda end: shared[end - 1])
        parts.append(names[start:end])
        start = end
    return [*parts, names[start:]]
