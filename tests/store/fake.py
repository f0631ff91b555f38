"""Agents written through the store itself, with no model."""

import time

import numpy as np

from kvmem_core.cache.branch import Branch, Name
from kvmem_core.cache.keys import Chain, root_id
from kvmem_core.cache.spec import CacheSpec, GroupSpec
from kvmem_core.store import agents
from kvmem_core.store.models import ModelRecord
from kvmem_core.store.store import Save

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
    keys = list(branch.entries.keys() - store.locate(list(branch.entries)).keys())
    batches = [(keys, np.stack([row_of(key, row_bytes) for key in keys]))] if keys else []
    return store.save(Save(branch, MODEL, batches))


def is_whole(store, branch):
    """Whether its text and every one of its pages read back as they were saved."""
    if not agents.list_agents(store, *branch.name):
        return False
    with store.database.reading() as sql:
        # Damage may have changed its id.
        known = sql.execute("SELECT 1 FROM branches WHERE id = ?", (branch.id,)).fetchone()
        stored = known and store.read_branch(sql, branch.id)
    places = store.locate(list(branch.entries))
    if not stored or stored.messages != branch.messages or len(places) < len(branch.entries):
        return False
    rows = {key: store.read(place.file, [(place.row, key)]) for key, place in places.items()}
    return all(row is not None and (row == row_of(key)).all() for key, row in rows.items())
