"""What the portable kernels ask of a device for one layer's attention: operations and bytes.

    python -m benchmarks.portable [--context 8192]

These are counted from MLX's graph, with Llama 3.1 8B's shapes, so any machine gives the same. An
operation moves its inputs and its outputs, but a gather reads only the rows that it picks, and a
broadcast is read at its true size. Views are free. Dequantizing and attention count as one each,
as on Metal.
"""

import argparse
import math
from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx
import numpy as np

from benchmarks.common import publish
from kvmem_core.backends.base import Span
from kvmem_core.backends.portable.group import STRATEGIES, PortableKernels, Strategy
from kvmem_core.cache.spec import PAGE, GroupSpec

SPEC, HEADS = GroupSpec(1, 8, 128, 128, "bfloat16", 4), 32
VIEWS = {"Broadcast", "ExpandDims", "Flatten", "Reshape", "Slice", "Squeeze"}
VIEWS |= {"Transpose", "Unflatten"}


# MLX's CPU backend spells these two out in many operations, so each has a stand-in.
def dequantize(codes: mx.array, scales: mx.array, biases: mx.array, *_: int) -> mx.array:
    shape = (*scales.shape[:-1], scales.shape[-1] * PAGE)
    return mx.depends(mx.zeros(shape, scales.dtype), [codes, scales, biases])


def attention(queries: mx.array, keys: mx.array, values: mx.array, **_: Any) -> mx.array:
    return mx.depends(mx.zeros(queries.shape, queries.dtype), [queries, keys, values])


def count(strategy: Strategy, context: int, tokens: int) -> tuple[int, int]:
    kernels, pages = PortableKernels(SPEC, strategy), context // PAGE
    new_pages = -(-tokens // PAGE)
    kernels.packed.resize(pages - 1)  # no spare slots, so the pool is just what is read
    kernels.exact.resize(1 + new_pages)
    slots = np.array([~0, *range(pages - 1), *(~n for n in range(1, 1 + new_pages))], np.int32)
    step = kernels.begin([Span(pages * PAGE, tokens, slots)])
    graph: list[dict[str, Any]] = []
    queries = mx.zeros((tokens, HEADS, SPEC.key_dim), mx.bfloat16)
    with (
        mock.patch.object(mx, "dequantize", dequantize),
        mock.patch.object(mx.fast, "scaled_dot_product_attention", attention),
    ):
        mx.export_function(graph.append, lambda q: step.attend(0, q, 0.1), queries)
    true_sizes: dict[str, int] = {}

    def size(array: Any) -> int:
        name, shape, dtype = array
        return min(math.prod(shape) * dtype.size, true_sizes.get(name, math.inf))

    operations = moved = 0
    for node in (node for node in graph if node["type"] == "primitive"):
        if node["name"] == "Depends":
            if len(node["outputs"]) == 1:  # a stand-in's inputs
                moved += sum(map(size, node["inputs"][1:]))
        elif node["name"] in VIEWS:
            true_sizes[node["outputs"][0][0]] = size(node["inputs"][0])
        else:
            written = sum(map(size, node["outputs"]))
            read = written if node["name"] == "Gather" else sum(map(size, node["inputs"]))
            operations, moved = operations + 1, moved + read + written
    return operations, moved


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=8192)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    results = {f"Decode, `{name}`": count(name, args.context, 1) for name in STRATEGIES}
    results["A chunk of 512"] = count("dequantize", args.context, 512)
    plain = args.context // PAGE * SPEC.exact_bytes
    rows = [
        {"": name, "Operations": operations, "MiB moved": f"{moved / 2**20:.0f}"}
        | {"Against one read of a 16-bit cache": f"{moved / plain:.2f}"}
        for name, (operations, moved) in results.items()
    ]
    publish(rows, results, args.json)


if __name__ == "__main__":
    main()
