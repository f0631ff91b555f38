"""Running short passes as CUDA graphs, one for each size."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from kvmem_core.backends.cuda import stream
from kvmem_core.backends.cuda.driver import Device
from kvmem_core.backends.cuda.replay.program import Program
from kvmem_core.backends.cuda.replay.recording import MAX_ROWS, Frame, Recorder, padded_rows
from kvmem_core.backends.cuda.replay.sampler import Logits, Sampler
from kvmem_core.backends.cuda.replay.table import JobQueue, Table
from kvmem_core.backends.cuda.replay.trace import trace
from kvmem_core.backends.interface import Array, Run

_GRAPHS = 128
# A replay attends with the decode kernel. Past this many pairs of a query and a key, the prefill
# kernel saves a longer pass more time than replaying does.
_MOST_SCORES = 5 << 20
_ALWAYS_REPLAYED = 128  # tokens


class GraphReplayer:
    problem = None  # a pass that cannot be traced raises, which the probe sees
    takes_chunks = True

    def __init__(self, device: Device, kernels: Sequence[Any]) -> None:
        self._device, self._kernels, self._stream = device, kernels, stream.Stream(device)
        self._jobs = JobQueue(device, self._stream)
        self._graphs: dict[Frame, object] = {}  # the last used comes last

    def prepare(self, run: Run) -> None:
        """Tracing takes about half a second, for which the first request would stall the others."""

        def traced(tokens: mx.array, positions: mx.array, recorder: Recorder) -> mx.array:
            passes = [kernels.recorded(recorder, n) for n, kernels in enumerate(self._kernels)]
            logits = run(tokens, positions, passes)
            for step in passes:
                step.pending()
            return logits

        self._program = Program(self._device, trace(traced))
        self._tables = [Table(self._device, self._stream) for _ in self._program.sources]
        self._sampler = Sampler(self._device, self._stream, self._program)

    def replay(
        self, run: Run, tokens: Array, positions: Array, passes: Sequence[Any], rows: list[int]
    ) -> Logits | None:
        count = len(positions)
        if count > MAX_ROWS or isinstance(tokens, mx.array):
            return None
        if count > _ALWAYS_REPLAYED and positions.sum() > _MOST_SCORES:
            return None
        program = self._program
        for kernels in self._kernels:
            kernels.chain.give_way(self._jobs)
        bound = []
        for source, table in zip(program.sources, self._tables, strict=True):
            array, rest = source(passes)
            bound.append((table.upload(array), rest))
        if isinstance(tokens, Logits):  # its draw has left them in place
            self._stream.upload(program.positions, positions)
        else:
            both = np.zeros((2, MAX_ROWS), np.int32)
            both[0, :count], both[1, :count] = tokens, positions
            self._stream.upload(program.tokens, both)
        frame = Frame(padded_rows(count), tuple(bound), program.scratch)
        graphs = self._graphs
        graph = graphs[frame] = graphs.pop(frame, None) or self._stream.capture(
            program.launches(frame)
        )
        if len(graphs) > _GRAPHS:
            del graphs[next(iter(graphs))]
        self._stream.replay(graph)
        if not rows:  # or the host could queue a whole prompt, and no newcomer would get in
            self._stream.synchronize()
        return Logits(self._sampler, rows)
