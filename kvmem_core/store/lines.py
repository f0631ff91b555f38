"""A JSON value as one line with a checksum. Every file but the pages is made of such lines."""

import json
from typing import Any

import xxhash

from kvmem_core.errors import DamageError


def seal(value: Any) -> bytes:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    data = text.encode(errors="surrogatepass")
    return b"%s %s\n" % (xxhash.xxh3_64_hexdigest(data).encode(), data)


def unseal(line: bytes) -> Any:
    checksum, _, data = line[:-1].partition(b" ")
    if not line.endswith(b"\n") or checksum != xxhash.xxh3_64_hexdigest(data).encode():
        raise DamageError("it fails its checksum")
    return json.loads(data)
