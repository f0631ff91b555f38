"""The catalog's tables. docs/internals/storage.md says what each holds."""

from kvmem_core.store.files import FORMAT_VERSION

ANYONE = 0  # the owner of dead rows that may have been any agent's

FORMAT_1 = f"""
PRAGMA page_size = 4096;
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
BEGIN;
CREATE TABLE models (tag TEXT PRIMARY KEY, base TEXT, name TEXT, probe TEXT) WITHOUT ROWID;
CREATE TABLE memos (key TEXT PRIMARY KEY, value TEXT) WITHOUT ROWID;
CREATE TABLE agents (
    namespace TEXT, agent TEXT, salt TEXT, pinned INTEGER, reason TEXT, last_used REAL,
    PRIMARY KEY (namespace, agent)) WITHOUT ROWID;
CREATE TABLE branches (
    number INTEGER PRIMARY KEY, id TEXT UNIQUE, namespace TEXT, agent TEXT, tag TEXT,
    length INTEGER, last_used REAL, checksum TEXT);
CREATE INDEX branches_by_agent ON branches (namespace, agent);
CREATE INDEX branches_by_age ON branches (last_used);
CREATE TABLE pieces (
    branch INTEGER, kind TEXT, number INTEGER, data BLOB, PRIMARY KEY (branch, kind, number));
CREATE TABLE refs (
    branch INTEGER, key BLOB, position INTEGER, PRIMARY KEY (branch, key)) WITHOUT ROWID;
CREATE INDEX refs_by_key ON refs (key);
CREATE TABLE files (
    number INTEGER PRIMARY KEY, name TEXT UNIQUE, size INTEGER, row_bytes INTEGER,
    rows INTEGER, live INTEGER, family INTEGER);
CREATE INDEX files_with_dead_rows ON files (live) WHERE live < rows;
CREATE TABLE pages (key BLOB PRIMARY KEY, file INTEGER, row INTEGER) WITHOUT ROWID;
CREATE INDEX pages_by_file ON pages (file);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""

# Added to a catalog that lacks them. A kvmem that does not know them can still use the folder,
# and the triggers keep them in step with its deletions.
ADDITIONS = (
    "CREATE INDEX branches_by_use ON branches (namespace, agent, last_used)",
    """CREATE TABLE digests (
        branch INTEGER, depth INTEGER, digest INTEGER,
        PRIMARY KEY (branch, depth)) WITHOUT ROWID""",
    "CREATE INDEX digests_by_value ON digests (digest)",
    "CREATE TABLE unresumed (branch INTEGER PRIMARY KEY)",
    "CREATE TABLE evicted (digest INTEGER PRIMARY KEY, owner INTEGER, time REAL)",
    "CREATE TABLE litter (file INTEGER, owner INTEGER, PRIMARY KEY (file, owner)) WITHOUT ROWID",
    """CREATE TRIGGER file_deleted AFTER DELETE ON files BEGIN
        DELETE FROM litter WHERE file = old.number;
    END""",
    """CREATE TABLE records (
        namespace TEXT, agent TEXT, key TEXT, time REAL, checksum TEXT, value BLOB,
        UNIQUE (namespace, key))""",
    f"INSERT INTO litter SELECT number, {ANYONE} FROM files WHERE live < rows",
    "CREATE INDEX records_by_agent ON records (namespace, agent)",
    """CREATE TRIGGER branch_deleted AFTER DELETE ON branches BEGIN
        DELETE FROM digests WHERE branch = old.number;
        DELETE FROM unresumed WHERE branch = old.number;
    END""",
)
HAS_ADDITIONS = "SELECT 1 FROM sqlite_master WHERE name = 'branch_deleted'"

# The types of each table's columns, for the tables whose rows cannot be derived from others.
# They all differ, so a row that is found in a damaged file can be told by its types alone.
COLUMNS: dict[str, tuple[type, ...]] = {
    "models": (str, str, str, str),
    "memos": (str, str),
    "agents": (str, str, str, int, str, float),
    "branches": (int, str, str, str, str, int, float, str),
    "pieces": (int, str, int, bytes),
    "refs": (int, bytes, int),
    "unresumed": (int,),
    "records": (str, str, str, float, str, bytes),
}
