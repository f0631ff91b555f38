"""Agents written through the store itself, with no model."""

import os
import subprocess
import time

import numpy as np

from kvmem_core.cache.branch import Branch
from kvmem_core.cache.keys import Chain, root_id
from kvmem_core.cache.naming import Name
from kvmem_core.cache.spec import CacheSpec, GroupSpec
from kvmem_core.store.models import ModelRecord
from kvmem_core.store.store import Save
from kvmem_core.types import StoredResponse

SPEC = CacheSpec((GroupSpec(1, 1, 64, 64, "bfloat16", 4),))
MODEL = ModelRecord("none", "none", [1.0])


def branch_of(agent, texts, tokens=200, seed=None, **fields):
    seed = list((seed or agent).encode())
    ids = np.random.default_rng(seed).integers(50_000, size=4096, dtype=np.int32)[:tokens]
    entries = Chain(root_id("tag", "default", ""), ids).entries(SPEC, tokens)
    messages = [{"role": "user", "content": text} for text in texts]
    fields = {"last_used": time.time(), "id": agent} | fields
    return Branch(
        Name("default", agent), "tag", "", ids, tokens, (), entries, messages, {}, **fields
    )


def row_of(key, size=64):
    return np.frombuffer((key * size)[:size], np.uint8)


def save(store, branch, row_bytes=64):
    keys = list(branch.entries.keys() - store.pages.sizes(list(branch.entries)).keys())
    batches = [(keys, np.stack([row_of(key, row_bytes) for key in keys]))] if keys else []
    return store.save(Save(branch, MODEL, batches))


def is_whole(store, branch):
    """Whether its text and every one of its pages read back as they were saved."""
    stored = store.branch(branch.id)
    if not stored or stored.branch.messages != branch.messages:
        return False
    rows = {key: np.empty(64, np.uint8) for key in branch.entries}
    missing, _ = store.pages.read(rows)
    return not missing and all((row == row_of(key)).all() for key, row in rows.items())


def respond(store, agent, id, previous=None, text=None):
    """Store a response whose history is its parent's and one more item."""
    parent = previous and store.responses.get("default", previous, history=True)
    earlier = parent.history if parent else []
    response = StoredResponse(agent, {"id": id}, [*earlier, {"text": text or f"input of {id}"}])
    return store.responses.put(
        "default", id, response, parent and (previous, len(earlier)), 1 << 62
    )


def contents(folder):
    """Every byte in the folder, and every name."""
    paths = list(folder.rglob("*"))
    names = " ".join(str(path.relative_to(folder)) for path in paths).encode()
    # Closing the catalog in this process would drop SQLite's locks on it.
    files = [path for path in paths if path.is_file()]
    return names + subprocess.check_output(["cat", os.devnull, *files])
