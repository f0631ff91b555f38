"""Running short passes as CUDA graphs, one for each number of tokens."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from kvmem_core.backends.cuda import stream
from kvmem_core.backends.cuda.driver import Device
from kvmem_core.backends.cuda.linear import MAX_TOKENS
from kvmem_core.backends.cuda.replay.program import Program
from kvmem_core.backends.cuda.replay.recording import Frame, Recorder
from kvmem_core.backends.cuda.replay.sampler import Logits, Sampler
from kvmem_core.backends.cuda.replay.table import Table
from kvmem_core.backends.cuda.replay.trace import trace
from kvmem_core.backends.interface import Array, Run

_GRAPHS = 128


class GraphReplayer:
    problem = None  # a pass that cannot be traced raises, which the probe sees

    def __init__(self, device: Device, kernels: Sequence[Any]) -> None:
        self._device, self._kernels, self._stream = device, kernels, stream.Stream(device)
        self._program: Program | None = None
        self._graphs: dict[Frame, object] = {}  # the last used comes last

    def replay(
        self, run: Run, tokens: Array, positions: Array, passes: Sequence[Any], rows: list[int]
    ) -> Logits | None:
        count = len(positions)
        if count > MAX_TOKENS or isinstance(tokens, mx.array):
            return None
        program = self._program or self._record(run)
        for kernels in self._kernels:
            kernels.chain.give_way(self._stream.synchronize)
        bound = []
        for source, table in zip(program.sources, self._tables, strict=True):
            array, rest = source(passes)
            bound.append((table.upload(array), rest))
        if isinstance(tokens, Logits):  # its draw has left them in place
            self._stream.upload(program.positions, positions)
        else:
            both = np.zeros((2, MAX_TOKENS), np.int32)
            both[0, :count], both[1, :count] = tokens, positions
            self._stream.upload(program.tokens, both)
        frame, graphs = Frame(count, tuple(bound)), self._graphs
        graph = graphs[frame] = graphs.pop(frame, None) or self._stream.capture(
            program.launches(frame)
        )
        if len(graphs) > _GRAPHS:
            del graphs[next(iter(graphs))]
        self._stream.replay(graph)
        if not rows:  # or the host could queue a whole prompt, and no newcomer would get in
            self._stream.synchronize()
        return Logits(self._sampler, rows)

    def _record(self, run: Run) -> Program:
        def traced(tokens: mx.array, positions: mx.array, recorder: Recorder) -> mx.array:
            passes = [kernels.recorded(recorder, n) for n, kernels in enumerate(self._kernels)]
            logits = run(tokens, positions, passes)
            for step in passes:
                step.pending()
            return logits

        program = Program(self._device, trace(traced))
        self._tables = [Table(self._device, self._stream) for _ in program.sources]
        self._sampler, self._program = Sampler(self._device, self._stream, program), program
        return program
