"""Hashing the content of a model's files."""

import hashlib
import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

# Looks a value up by key, or computes and keeps it.
Memo = Callable[[str, Callable[[], str]], str]

_WEIGHTS = ("model*.safetensors", "adapters.safetensors")
_SETTINGS = (
    *("config.json", "adapter_config.json", "hf_quant_config.json", "*.py"),
    *("tokenizer.json", "vocab.*", "merges.txt", "added_tokens.json", "*.model", "*.tiktoken"),
)
_PIECE_BYTES = 16 << 20


def fingerprint(folder: Path, memo: Memo) -> str:
    """Independent of where the folder lies. Weights are read again only when they change."""
    hashes = {}
    for path in (path for pattern in _SETTINGS for path in folder.glob(pattern)):
        hashes[path.name] = _hash_file(path)
    weights = sorted(path for pattern in _WEIGHTS for path in folder.glob(pattern))
    # ctime moves with any write, even one that puts mtime back.
    stamps = [
        (path.name, (stat := path.stat()).st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        for path in weights
    ]
    hashes["weights"] = memo(
        f"weights {_hash_json([str(folder.resolve()), stamps])}",
        lambda: _hash_json([_hash_file(path) for path in weights]),
    )
    return _hash_json(hashes)


def _hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _hash_file(path: Path) -> str:
    with path.open("rb") as file, ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as threads:

        def piece(offset: int) -> str:
            return xxhash.xxh3_128_hexdigest(os.pread(file.fileno(), _PIECE_BYTES, offset))

        return _hash_json(list(threads.map(piece, range(0, path.stat().st_size, _PIECE_BYTES))))
