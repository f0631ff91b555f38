"""The catalog's tables. An agent appears only as the digest of its name, and no text at all."""

FORMAT_VERSION = 2

_TABLES = """
CREATE TABLE branches (
    number INTEGER PRIMARY KEY, id TEXT UNIQUE, agent TEXT, namespace TEXT, tag TEXT,
    agent_salt TEXT, length INTEGER, last_used REAL, resumed INTEGER, reason TEXT,
    upload TEXT, size INTEGER);
CREATE INDEX branches_by_agent ON branches (agent, last_used);
CREATE INDEX branches_by_age ON branches (last_used);
CREATE INDEX branches_never_resumed ON branches (last_used) WHERE NOT resumed;
CREATE INDEX branches_to_upload ON branches (upload) WHERE upload NOT NULL;
CREATE TABLE digests (
    branch INTEGER, depth INTEGER, digest INTEGER, PRIMARY KEY (branch, depth)) WITHOUT ROWID;
CREATE INDEX digests_by_value ON digests (digest);
CREATE TABLE refs (branch INTEGER, key BLOB, PRIMARY KEY (branch, key)) WITHOUT ROWID;
CREATE INDEX refs_by_key ON refs (key);
CREATE TABLE files (
    number INTEGER PRIMARY KEY, name TEXT UNIQUE, size INTEGER, row_bytes INTEGER,
    rows INTEGER, live INTEGER, part INTEGER, dead_rows_of TEXT);
CREATE INDEX files_with_dead_rows ON files (live) WHERE live < rows;
CREATE TABLE pages (key BLOB PRIMARY KEY, file INTEGER) WITHOUT ROWID;
CREATE INDEX pages_by_file ON pages (file);
CREATE TABLE responses (
    key TEXT PRIMARY KEY, agent TEXT, parent TEXT, time REAL, visible INTEGER,
    size INTEGER) WITHOUT ROWID;
CREATE INDEX responses_by_agent ON responses (agent, parent);
CREATE INDEX responses_by_age ON responses (time);
CREATE TABLE images (
    agent TEXT, digest TEXT, size INTEGER, PRIMARY KEY (agent, digest)) WITHOUT ROWID;
CREATE TABLE image_refs (
    owner TEXT, agent TEXT, digest TEXT, PRIMARY KEY (owner, digest)) WITHOUT ROWID;
CREATE INDEX image_refs_by_image ON image_refs (agent, digest);
CREATE TABLE pins (agent TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE evicted (digest INTEGER PRIMARY KEY, agent TEXT, time REAL);
CREATE INDEX evicted_by_agent ON evicted (agent);
CREATE TABLE tombstones (agent TEXT PRIMARY KEY, epoch INTEGER) WITHOUT ROWID;
CREATE INDEX tombstones_by_epoch ON tombstones (epoch);
CREATE TABLE memos (key TEXT PRIMARY KEY, value TEXT) WITHOUT ROWID;
CREATE TABLE usage (kind TEXT PRIMARY KEY, bytes INTEGER) WITHOUT ROWID
"""

# Triggers keep the sum of each one's sizes in `usage`.
SIZED = ("files", "branches", "responses", "images")
_CHANGES = {"INSERT": "new.size", "DELETE": "-old.size", "UPDATE OF size": "new.size - old.size"}

STATEMENTS = [statement.strip() for statement in _TABLES.split(";")] + [
    f"CREATE TRIGGER {table}_{event[:6]} AFTER {event} ON {table} BEGIN "
    f"UPDATE usage SET bytes = bytes + {change} WHERE kind = '{table}'; END"
    for table in SIZED
    for event, change in _CHANGES.items()
]
STATEMENTS += [
    f"CREATE TRIGGER {table}_images AFTER DELETE ON {table} BEGIN "
    f"DELETE FROM image_refs WHERE owner = old.{column}; END"
    for table, column in [("branches", "id"), ("responses", "key")]
]
