"""A branch as a file: a header, and then a line for each turn with what that turn changed."""

import base64
import contextlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kvmem_core.cache.branch import Branch
from kvmem_core.cache.keys import Entries, Fence, common_length
from kvmem_core.cache.naming import Name
from kvmem_core.errors import DamageError
from kvmem_core.store.text_files import seal, unseal

_SLACK_BYTES = 32 << 10


@dataclass(frozen=True)
class StoredBranch:
    """A branch, and what the store keeps beside it."""

    branch: Branch
    agent_salt: str = ""  # from an import or a fork; it overrides `share_prefixes`
    reason: str = ""  # of its last turn
    upload: str | None = None  # the shared tier that is to get it


class Journal(NamedTuple):
    latest: StoredBranch
    size: int  # up to the end of the last whole line
    first_size: int  # up to the end of the first turn


def read(data: bytes) -> Journal:
    """Replay the turns up to the first that is torn or damaged. Raises if there is none."""
    lines = io.BytesIO(data)
    header = unseal(lines.readline())
    state: dict[str, Any] = {}
    messages: list[dict[str, Any]] = []
    tokens = bytearray()
    entries: Entries = {}
    ends = []
    with contextlib.suppress(DamageError):
        for line in lines:
            state |= unseal(line)
            messages[state["kept_messages"] :] = state["messages"]
            tokens[4 * state["kept_tokens"] :] = base64.b64decode(state["tokens"])
            for key in state["dropped"]:
                del entries[bytes.fromhex(key)]
            entries.update((bytes.fromhex(key), end) for key, end in state["entries"].items())
            ends.append(lines.tell())
    if not ends:
        raise DamageError("its first turn fails its checksum")
    branch = Branch(
        name=Name(*header["name"]),
        id=header["id"],
        tag=header["tag"],
        salt=header["salt"],
        fences=tuple(Fence(*fence) for fence in header["fences"]),
        tokens=np.frombuffer(bytes(tokens), "<i4"),
        messages=messages,
        entries=entries,
        checkpoints=tuple(state["checkpoints"]),
        **{field: state[field] for field in ("stem", "rendering", "last_used", "resumed")},
    )
    stored = StoredBranch(branch, header["agent_salt"], state["reason"], state["upload"])
    return Journal(stored, ends[-1], ends[0])


def encode(new: StoredBranch, old: Journal | None = None) -> tuple[int, bytes]:
    """Return the offset and the bytes that bring a file up to date. Offset 0 is a new file.

    A file is written anew each time that it has doubled, which drops what turns have replaced.
    """
    header = _header(new)
    if old and _header(old.latest) == header and old.size < 2 * old.first_size + _SLACK_BYTES:
        return old.size, seal(_turn(new, old.latest.branch))
    return 0, seal(header) + seal(_turn(new, None))


def _header(stored: StoredBranch) -> dict[str, Any]:
    branch = stored.branch
    header = {field: getattr(branch, field) for field in ("name", "id", "tag", "salt", "fences")}
    return header | {"agent_salt": stored.agent_salt, "label": branch.label}


def _turn(stored: StoredBranch, old: Branch | None) -> dict[str, Any]:
    new = stored.branch
    kept_messages = _common_items(old.messages, new.messages) if old else 0
    kept_tokens = common_length(old.tokens, new.tokens) if old else 0
    old_entries = old.entries if old else {}
    turn = {field: getattr(new, field) for field in ("last_used", "stem", "checkpoints", "resumed")}
    if not old or old.rendering != new.rendering:
        turn["rendering"] = new.rendering
    return turn | {
        "reason": stored.reason,
        "upload": stored.upload,
        "kept_messages": kept_messages,
        "messages": new.messages[kept_messages:],
        "kept_tokens": kept_tokens,
        "tokens": base64.b64encode(new.tokens[kept_tokens:].astype("<i4").tobytes()).decode(),
        "dropped": [key.hex() for key in old_entries.keys() - new.entries.keys()],
        "entries": {key.hex(): end for key, end in new.entries.items() if key not in old_entries},
    }


def _common_items(a: Sequence[Any], b: Sequence[Any]) -> int:
    different = (index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(different, min(len(a), len(b)))
