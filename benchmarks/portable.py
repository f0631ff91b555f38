"""A decode step by each backend, beside stock mlx-lm: MLX operations built, and milliseconds.

    python -m benchmarks.portable --model FOLDER --text FILE [--agents 1 4 16] [--context 4096]

Count on a GPU: MLX's CPU build spells its fused operations out. On NVIDIA, `metal` is the Metal
text compiled as CUDA, which shows the host's work and says nothing of a Mac's GPU.
"""

import argparse
import contextlib
import io
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx
import mlx_lm
import numpy as np
from mlx_lm.models.cache import BatchKVCache, make_prompt_cache

from benchmarks.common import arguments, publish, read_prompts
from kvmem_core.backends import select
from kvmem_core.backends.portable.tuning import decodes
from kvmem_core.bench.contenders import Kvmem, MlxLm
from kvmem_core.bench.prompts import Prompts
from kvmem_core.bench.report import summary
from kvmem_core.config import Config
from kvmem_core.model.files import locate
from kvmem_core.model.model import Model
from kvmem_core.model.network import SequenceInput


def operations(*outputs: mx.array) -> int:
    """Count the primitives, views included, that evaluating these arrays would run."""
    mx.export_to_dot(graph := io.StringIO(), *outputs)
    return graph.getvalue().count("shape=rectangle")


def stock_operations(model: str, agents: list[int]) -> Iterator[int]:
    module, _ = mlx_lm.load(str(locate(model)))
    for count in agents:
        caches = make_prompt_cache(module)
        if count > 1:
            caches = [BatchKVCache([0] * count) for _ in caches]
        mx.eval(module(mx.zeros((count, 8), mx.int32), caches), [c.state for c in caches])
        yield operations(module(mx.array([[0]] * count), caches))


def our_operations(name: str, agents: list[int], context: int) -> Iterator[int]:
    model = Model(name, Config.parse({}), lambda key, compute: compute())
    for count in agents:
        network = model.network(4)
        network.starts_early = False  # or part of the graph would be gone before it is counted
        spans = zip(*(decodes(k, [context] * count) for k in network.kernels), strict=True)
        parts = [SequenceInput(np.zeros(1, np.int32), context, each, None, 1) for each in spans]
        yield operations(network.forward(parts).logits)
    model.close()


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.dict(os.environ, KVMEM_KERNELS=name))
        if name == "metal" and not mx.metal.is_available():
            from tests.metal import on_cuda

            patches.enter_context(mock.patch.object(mx.fast, "metal_kernel", on_cuda.metal_kernel))
            patches.enter_context(mock.patch.object(select, "backend_name", lambda _: name))
        yield


def measure(name: str, args: argparse.Namespace, prompts: Prompts) -> list[dict[str, Any]]:
    if name == "mlx-lm":
        counts = list(stock_operations(args.model, args.agents))
    else:
        counts = list(our_operations(args.model, args.agents, args.context))
    results = []
    with tempfile.TemporaryDirectory() as folder:
        contender = (MlxLm if name == "mlx-lm" else Kvmem)(args.model, prompts, Path(folder))
        with contextlib.closing(contender):
            for agents, count in zip(args.agents, counts, strict=True):
                briefings = [prompts.briefing(args.context) for _ in range(agents)]
                rates = contender.decode(briefings, 64, 1 + args.repeats)[1:]
                results.append({"operations": count, "ms": [1000 * agents / r for r in rates]})
                print(name, agents, results[-1], flush=True)
    return results


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--agents", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--kernels", nargs="+", default=["portable", select.backend_name(None)])
    args = parser.parse_args()
    prompts = read_prompts(args)
    results = {"mlx-lm": measure("mlx-lm", args, prompts)}
    for name in args.kernels:
        with backend(name):
            results[name] = measure(name, args, prompts)
    rows = [
        {"Agents": agents}
        | {f"{name}, ms": summary(found[row]["ms"]) for name, found in results.items()}
        | {f"{name}, operations": found[row]["operations"] for name, found in results.items()}
        for row, agents in enumerate(args.agents)
    ]
    publish(rows, results, args.json)


if __name__ == "__main__":
    main()
