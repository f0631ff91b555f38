"""How a model writes tool calls, learnt from how its own template renders them.

One description serves the grammar and the reader, so what the model is held to, what is parsed
and what the next turn renders are the same text. Every string here is marked text.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import takewhile

from kvmem_core.chat.values import SURROGATE, Json, dumps

NAME = "probe_tool"
_A, _B, _TEXT, _NUMBER = "alpha_key", "omega_key", "probevalue", 7391


@dataclass(frozen=True)
class Fields:
    """Arguments written one by one. The pairs hold the text for a string, then for other values.

    `opens` stands between a key and its value, `joins` between a value and the next key, and
    `ends` after the last value. `empty` follows the name when there are no arguments.
    """

    opens: tuple[str, str]
    joins: tuple[str, str]
    ends: tuple[str, str]
    empty: str
    quoted: bool = False  # strings are JSON strings, like any other value
    nests: bool = False  # objects and arrays use this syntax too, not JSON
    tagged: bool = False  # values end with tags that are plain text, whose line breaks may vary

    @property
    def terminator(self) -> str:
        return shared_start(self.joins[0], self.ends[0])


@dataclass(frozen=True)
class Syntax:
    """Calls read: open, name, after_name, arguments, (between, name, ...), close.

    The arguments are a JSON object unless there are `fields`. `between` is None where a turn holds
    one call. `trigger` is the start of `open` that announces a call; Llama has none.
    """

    open: str
    after_name: str
    between: str | None
    close: str
    trigger: str
    fields: Fields | None = None

    def head(self, name: str) -> str:
        return name + self.after_name.replace(NAME, name)

    @property
    def inner_open(self) -> str:
        """What starts a call whose outer tag is left out."""
        return self.open[len(self.trigger) :].lstrip()

    @property
    def inner_close(self) -> str:
        """What ends a call whose outer tag is left out."""
        tag = re.compile(rf"\s*(<[^<>]+>|{SURROGATE.pattern})\Z")
        return tag.sub("", self.close) if self.trigger else self.close

    @property
    def optional_tags(self) -> bool:
        """Whether each call has outer tags of its own, and is plainly a call without them."""
        wrapped = self.between is not None and self.between.startswith(self.close)
        whole = self.fields is None or self.fields.tagged
        return bool(self.trigger and self.inner_open and wrapped and whole)

    @property
    def symbols(self) -> set[str]:
        """The control tokens that calls are written with."""
        fields = self.fields
        inside = (*fields.opens, *fields.joins) if fields else ()
        return set(SURROGATE.findall("".join([self.open, self.after_name, self.close, *inside])))

    def bare_triggers(self, name: str) -> dict[str, str]:
        """Map the starts of a call to this tool that lack its outer tag to the proper start."""
        if not self.inner_open:
            return {}
        head = self.head(name).rstrip()
        if self.fields:
            head = shared_start(head, name + self.fields.empty.replace(NAME, name) + self.close)
        usual = self.inner_open + head
        typed = usual.replace('{"name"', '{"type": "function", "name"')
        spellings = (usual, typed, usual.replace(" ", ""), typed.replace(" ", ""))
        return dict.fromkeys(spellings, self.open + head)


def learn(section: Callable[[list[Json]], str], known_trigger: str) -> Syntax | None:
    """`section` renders one turn's calls to `NAME`, given their arguments, or is empty."""
    arguments = {_A: _TEXT, _B: _NUMBER}
    one, two = section([arguments]), section([arguments, arguments])
    opening, found, rest = one.partition(NAME)
    if not found:
        return None
    fields = None
    spellings = (dumps(arguments), json.dumps(arguments, separators=(",", ":")))
    if last := next((spelling for spelling in spellings if spelling in rest), None):
        after_name, _, close = rest.partition(last)
    elif learnt := _learn_fields(section, rest):
        after_name, fields, close = learnt
        last = f"{_NUMBER}{fields.ends[1]}"
    else:
        return None
    between = two.partition(last)[2].partition(NAME)[0] if two.count(last) == 2 else None
    trigger = _trigger(opening, known_trigger)
    return _with_whole_tags(Syntax(opening, after_name, between, close, trigger, fields))


def _with_whole_tags(syntax: Syntax) -> Syntax:
    """Make the end of the arguments reach through the tag that closes the call.

    A value may quote its own closing tag, so only the tag after that one shows where it ends.
    """
    fields, between = syntax.fields, syntax.between
    if fields is None or fields.quoted:
        return syntax
    tags = re.match(r"(\s*<[^<>]+>){2}", fields.ends[0] + syntax.close)
    moved = tags[0][len(fields.ends[0]) :] if tags else ""
    if not moved or SURROGATE.search(fields.joins[0] + fields.ends[0] + moved):
        return syntax
    if between is not None and not between.startswith(moved):
        return syntax
    ends = fields.ends[0] + moved, fields.ends[1] + moved
    return replace(
        syntax,
        between=between and between.removeprefix(moved),
        close=syntax.close.removeprefix(moved),
        fields=replace(fields, ends=ends, empty=fields.empty + moved, tagged=True),
    )


def loosely(tags: str, escape: Callable[[str], str]) -> str:
    """Return a regex for some tags, with any little space between them."""
    return r"[ \t\r\n]{0,8}".join(map(escape, re.split(r"(?<=>)\s*(?=<)", tags.strip())))


def _learn_fields(
    section: Callable[[list[Json]], str], text_first: str
) -> tuple[str, Fields, str] | None:
    def after_name(arguments: Json) -> str:
        return section([arguments]).partition(NAME)[2]

    one = re.fullmatch(f"(?s)(.*){_A}(.+){_TEXT}(.+){_B}(.+){_NUMBER}(.*)", text_first)
    other = re.fullmatch(
        f"(?s).*{_A}.+{_NUMBER}(.+){_B}.+{_TEXT}(.*)", after_name({_A: _NUMBER, _B: _TEXT})
    )
    if not one or not other:
        return None
    first, open_text, join_text, open_other, end_other = one.groups()
    join_other, end_text = other.groups()
    endings = [end_text, end_other, after_name({})]
    close = shared_start(*(ending[::-1] for ending in endings))[::-1]
    end_text, end_other, empty = (ending.removesuffix(close) for ending in endings)
    fields = Fields(
        (open_text, open_other),
        (join_text, join_other),
        (end_text, end_other),
        empty,
    )
    if open_text in (open_other + "'", open_other + '"'):
        return first, replace(fields, quoted=True), close
    if not fields.terminator:
        return None
    nests = f"[{fields.terminator}{_TEXT}" in after_name({_A: [_TEXT]})
    return first, replace(fields, nests=nests), close


def shared_start(*texts: str) -> str:
    columns = zip(*texts, strict=False)
    return "".join(column[0] for column in takewhile(lambda c: len(set(c)) == 1, columns))


def _trigger(opening: str, known: str) -> str:
    if known and opening.startswith(known):
        return known
    if symbol := SURROGATE.search(opening):
        return opening[: symbol.end()]
    tag = re.match(r"<[^<>]+>", opening)
    return tag[0] if tag else ""
