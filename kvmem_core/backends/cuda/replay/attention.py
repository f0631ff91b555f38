"""One group's attention in a traced pass. Each replay takes its table from the real pass."""

from collections.abc import Hashable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from kvmem_core.backends.cuda.replay.recording import Command, Frame, Recorder

_POOLS_BYTES = 16  # the addresses of a layer's two pools. All layers' come before the table.


class RecordedPass:
    def __init__(self, kernels: Any, recorder: Recorder, place: int) -> None:
        self._kernels, self._recorder, self._place = kernels, recorder, place
        self._held: dict[int, list[mx.array]] = {}  # appends, which the attention does on its way

    def append(self, layer: int, keys: mx.array, values: mx.array) -> None:
        self._held[layer] = [x.astype(self._kernels.dtype) for x in (keys, values)]

    def attend(
        self, layer: int, queries: mx.array, scale: float, sinks: mx.array | None = None
    ) -> mx.array:
        kernels, (rows, heads, _) = self._kernels, queries.shape
        if queries.dtype != kernels.dtype:
            raise TypeError("the model's queries and keys differ in their dtype")
        paged, place, new = kernels.attention(heads).paged, self._place, self._held.pop(layer, [])
        logits = 0 if sinks is None else sinks.astype(kernels.dtype)

        def source(passes: Sequence[Any]) -> tuple[np.ndarray, Hashable]:
            table, blocks = paged.table(passes[place].tables, padded=True)
            pools = np.array([kernels.exact.bases, kernels.packed.bases]).ravel("F").view(np.int32)
            return np.concatenate([pools, table]), (blocks, len(paged.partials))

        index = self._recorder.source((place, heads), source)

        def build(frame: Frame, queries: int, keys: int = 0, values: int = 0) -> Command:
            pools, (blocks, _) = frame.tables[index]
            table = pools + _POOLS_BYTES * kernels.spec.layers
            grid = blocks, 1, 1
            common = table, paged.partials, 0
            merge = Command(paged.merge, grid, [logits, *common], [int(sinks is not None)])
            inputs = queries, keys, values, pools + _POOLS_BYTES * layer, 0, *common
            return Command(paged.kernel, grid, inputs, [float(scale), 0, int(bool(new))], merge)

        shape = rows, heads, kernels.spec.value_dim
        return self._recorder.call([queries, *new], [shape], kernels.dtype, build)[0]

    def pending(self) -> None:
        if self._held:
            raise TypeError("a layer stores keys that it does not attend to")
