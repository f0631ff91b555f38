"""Model tags: which caches were computed by the same arithmetic."""

import hashlib
import json
from dataclasses import dataclass
from sqlite3 import Connection

import numpy as np

# Relative. Rounding in 16 bits stays well below this; another formula lands far above it.
PROBE_TOLERANCE = 0.05


@dataclass(frozen=True)
class ModelRecord:
    name: str
    base: str  # a hash of the weights, the config, the tokenizer and the codec
    probe: list[float]  # a sample of the logits for a fixed input

    def agrees_with(self, other: "ModelRecord") -> bool:
        if self.base != other.base or len(self.probe) != len(other.probe):
            return False
        gap = np.linalg.norm(np.subtract(self.probe, other.probe))
        return bool(gap <= PROBE_TOLERANCE * np.linalg.norm(self.probe))

    @property
    def own_tag(self) -> str:
        return hashlib.sha256(json.dumps([self.base, self.probe]).encode()).hexdigest()[:32]


def find_tag(sql: Connection, model: ModelRecord) -> str:
    """Return the tag of a known model that agrees with this one, else a new tag."""
    tags = [row[0] for row in sql.execute("SELECT tag FROM models WHERE base = ?", (model.base,))]
    known = [tag for tag in tags if (other := read(sql, tag)) and other.agrees_with(model)]
    if len(known) > 1:  # an engine started while it could not read the catalog
        query = "SELECT coalesce(max(last_used), 0) FROM branches WHERE tag = ?"
        return max(known, key=lambda tag: sql.execute(query, (tag,)).fetchone()[0])
    return known[0] if known else model.own_tag


def read(sql: Connection, tag: str) -> ModelRecord | None:
    row = sql.execute("SELECT name, base, probe FROM models WHERE tag = ?", (tag,)).fetchone()
    return ModelRecord(row[0], row[1], json.loads(row[2])) if row else None


def register(sql: Connection, tag: str, model: ModelRecord) -> None:
    row = (tag, model.base, model.name, json.dumps(model.probe))
    sql.execute("INSERT OR IGNORE INTO models VALUES (?, ?, ?, ?)", row)
