"""Hashing the content of a model's files."""

import functools
import hashlib
import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from kvmem_core.model.files import weight_files

# Looks a value up by key, or computes and keeps it.
Memo = Callable[[str, Callable[[], str]], str]

_SETTINGS = (
    *("config.json", "adapter_config.json", "hf_quant_config.json", "*.py"),
    *("tokenizer.json", "vocab.*", "merges.txt", "added_tokens.json", "*.model", "*.tiktoken"),
)
_SOURCE_SUFFIXES = (".py", ".cu", ".cuh", ".metal")
_PIECE_BYTES = 16 << 20


def fingerprint(folder: Path, memo: Memo) -> str:
    """Hash the files that a model is loaded from. Weights are read again only when they change."""
    hashes = {path.name: _hash_file(path) for name in _SETTINGS for path in folder.glob(name)}
    weights = sorted([*weight_files(folder), *folder.glob("adapters.safetensors")])
    hashes["weights"] = memo(
        f"weights {_hash_json([str(folder.resolve()), stamps(weights)])}",
        lambda: _hash_json([_hash_file(path) for path in weights]),
    )
    return _hash_json(hashes)


@functools.cache
def code_hash() -> str:
    """Hash kvmem's own model code and kernels."""
    package = Path(__file__).parent.parent
    paths = [path for part in ("model", "backends") for path in (package / part).rglob("*.*")]
    sources = sorted(path for path in paths if path.suffix in _SOURCE_SUFFIXES)
    return xxhash.xxh3_128_hexdigest(b"".join(path.read_bytes() for path in sources))


def stamps(paths: list[Path]) -> list[tuple[str | int, ...]]:
    """Identify files without reading them. A write changes ctime even if it restores mtime."""
    stats = {path.name: path.stat() for path in paths if path.is_file()}
    return [(name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats.items()]


def folder_stamps(*folders: Path | None) -> list[tuple[Path, list[tuple[str | int, ...]]]]:
    """Identify all the files of a model, and of its adapter if it has one."""
    return [(each.resolve(), stamps(sorted(each.glob("*.*")))) for each in folders if each]


def _hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _hash_file(path: Path) -> str:
    with path.open("rb") as file, ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as threads:

        def piece(offset: int) -> str:
            return xxhash.xxh3_128_hexdigest(os.pread(file.fileno(), _PIECE_BYTES, offset))

        return _hash_json(list(threads.map(piece, range(0, path.stat().st_size, _PIECE_BYTES))))
