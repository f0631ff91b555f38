"""A model's panels on disk. A later start maps them, and so neither copies nor rearranges them.

A file's name is three hashes: of the model's folder, of all that its panels depend on, and of its
bytes. A file that fails the last is not used, so none has to be synced.
"""

import contextlib
import mmap
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import platformdirs
import xxhash
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

LEAST_BYTES = 512 << 20  # a smaller model is rearranged in a moment
MOST_BYTES = 16 << 30  # of all models
_SUFFIX = ".panels"  # nothing else in the folder is ever deleted
_DISK_SHARE = 1 / 4  # of the space that would be free without them


def folder() -> Path:
    chosen = os.environ.get("KVMEM_WEIGHTS_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("kvmem-weights")


class SavedPanels:
    def __init__(self, model: Path, version: str) -> None:
        self._model = xxhash.xxh3_64_hexdigest(os.fsencode(model.resolve()))
        self._name = f"{self._model}-{xxhash.xxh3_128_hexdigest(os.fsencode(version))}"

    def load(self) -> Bytes | None:
        """Map the panels, if they are there and whole."""
        for path in folder().glob(f"{self._name}-*{_SUFFIX}"):
            with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
                memory = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
                if path.stem.endswith(xxhash.xxh3_128_hexdigest(memory)):
                    with contextlib.suppress(OSError):  # the folder may be read-only
                        os.utime(path)
                    return np.frombuffer(memory, np.uint8)
        return None

    def save(self, parts: Sequence[Bytes]) -> None:
        """Keep the panels, if there is room. If not, only the next start suffers."""
        size = sum(part.nbytes for part in parts)
        with contextlib.suppress(OSError):
            if size >= LEAST_BYTES and self._make_room(size):
                self._write(parts)

    def _make_room(self, size: int) -> bool:
        """Delete this model's other versions, and then the models that were used longest ago."""
        folder().mkdir(0o700, parents=True, exist_ok=True)
        for path in folder().glob(f"{self._model}-*{_SUFFIX}"):
            path.unlink()
        files = sorted(folder().glob(f"*{_SUFFIX}"), key=os.path.getmtime)
        used = sum(map(os.path.getsize, files))
        limit = min(MOST_BYTES, (shutil.disk_usage(folder()).free + used) * _DISK_SHARE)
        while size <= limit < used + size:
            used -= os.path.getsize(files[0])
            files.pop(0).unlink()
        return size <= limit

    def _write(self, parts: Sequence[Bytes]) -> None:
        digest = xxhash.xxh3_128()
        prefix = f"{self._model}-"  # so that a later save deletes what a crash leaves
        descriptor, partial = tempfile.mkstemp(_SUFFIX, prefix, folder())
        try:
            with open(descriptor, "wb") as file:
                for part in parts:
                    digest.update(part.data)
                    file.write(part.data)
            os.replace(partial, folder() / f"{self._name}-{digest.hexdigest()}{_SUFFIX}")
        finally:
            Path(partial).unlink(missing_ok=True)
