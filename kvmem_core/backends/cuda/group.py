"""One group's pools and kernels, and a forward pass over them."""

from collections.abc import Sequence
from functools import cache, cached_property
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from kvmem_core.backends.cuda import driver, paged, prefill
from kvmem_core.backends.cuda.jit import Kernel, compile_ahead, page_constants
from kvmem_core.backends.cuda.ordering import TOKEN_SHAPE, LaunchOrder
from kvmem_core.backends.cuda.replay.attention import RecordedPass
from kvmem_core.backends.cuda.replay.recording import Recorder
from kvmem_core.backends.cuda.storage import DeviceStorage, jobs
from kvmem_core.backends.interface import Span
from kvmem_core.backends.shared.tables import SpanTable, span_tables
from kvmem_core.cache.spec import PAGE, GroupSpec

_SCORE_BYTES = 256 << 20


@cache
def page_kernel(device: driver.Device, file: str, spec: GroupSpec, out: mx.Dtype) -> Kernel:
    return Kernel(device, file, {**page_constants(spec), "Out": out}, threads=128)


class _Attention(NamedTuple):
    paged: paged.PagedAttention
    prefill: prefill.PrefillAttention | None


class CudaKernels:
    """`device` overrides what the driver says of the GPU, to take the paths of a lesser one."""

    def __init__(self, spec: GroupSpec, device: driver.Device | None = None) -> None:
        self.spec = spec
        self.dtype = getattr(mx, spec.dtype)
        self.device = device or driver.current_device()
        self.chain = LaunchOrder()
        self.exact = DeviceStorage(self.device, self.chain, spec.layers, spec.exact_bytes)
        self.packed = DeviceStorage(self.device, self.chain, spec.layers, spec.packed_bytes)
        self.unused = mx.zeros(TOKEN_SHAPE)  # stands in for an operand that a kernel will not read
        self.fused = paged.supports(spec, self.device)
        self.append_kernel = page_kernel(self.device, "append", spec, self.dtype)
        self._seal_kernel = page_kernel(self.device, "seal", spec, self.dtype)
        self._attention: dict[int, _Attention] = {}

    def begin(self, spans: Sequence[Span]) -> "_Pass":
        self.chain.submit()
        return _Pass(self, spans)

    def recorded(self, recorder: Recorder, place: int) -> RecordedPass:
        if not self.fused:
            raise TypeError("the paged kernel does not cover this attention")
        return RecordedPass(self, recorder, place)

    def seal(self, exact: Sequence[int], packed: Sequence[int]) -> None:
        sources, targets = self.exact.addresses(exact), self.packed.addresses(packed)
        if len(sources):
            blocks = len(sources), self.spec.kv_heads, 1
            pools = self.exact.arrays + self.packed.arrays
            self.chain.start(self._seal_kernel, jobs(sources, targets), blocks, pools)

    def attention(self, heads: int) -> _Attention:
        if heads not in self._attention:
            arguments = self.spec, self.device, heads // self.spec.kv_heads
            long = prefill.supports(self.spec)
            short = paged.PagedAttention(*arguments)
            chunks = prefill.PrefillAttention(*arguments) if long else None
            self._attention[heads] = _Attention(short, chunks)
            compile_ahead([short.kernel, short.merge, self.append_kernel, self._seal_kernel])
            if chunks:
                compile_ahead([chunks.kernel, chunks.unpack])
        return self._attention[heads]


class _Route:
    """Which kernel takes which span of a pass. Built once, and used by every layer."""

    def __init__(self, attention: _Attention, tables: list[SpanTable]) -> None:
        self.launches = attention.paged.launches
        self.prefill = attention.prefill
        self.long = [table for table in tables if self.prefill and self.prefill.pays_for(table)]
        short = [table for table in tables if table not in self.long]
        self.plan = attention.paged.plan(short) if short else None
        self.tiles = self.prefill.workspace(self.long) if self.prefill and self.long else None
        # The paged kernel stores a token once for every block that reads it.
        self.appends = all(table.count <= PAGE for table in tables)
        # The output in order: a long span, or rows of the paged kernel's result.
        self.pieces: list[SpanTable | slice] = []
        for table in tables:
            if table in self.long:
                self.pieces.append(table)
            elif self.pieces and isinstance(before := self.pieces[-1], slice):
                self.pieces[-1] = slice(before.start, table.rows.stop)
            else:
                self.pieces.append(table.rows)


class _Pass:
    def __init__(self, kernels: CudaKernels, spans: Sequence[Span]) -> None:
        self._kernels, self._spec, self._chain = kernels, kernels.spec, kernels.chain
        self._dtype = kernels.dtype
        self.tables = span_tables(self._spec, spans)
        self._rows = sum(int(span.count) for span in spans)
        # RoPE leaves a lone chunk's queries and keys with the heads outermost. A lazy array does
        # not tell its layout, so this is a guess, and where it is wrong MLX copies them.
        self._head_tokens = self._rows if len(spans) == 1 and self._rows > 1 else 0
        self._both_ways = any(span.both_ways for span in spans)  # our kernels are causal
        self._routes: dict[int, _Route] = {}
        # An append waits here for its layer's attention, which can often do it on the way.
        self._held: tuple[int, mx.array, mx.array] | None = None

    def append(self, layer: int, keys: mx.array, values: mx.array | None) -> None:
        self._chain.end()
        keys = self._rotated(self._cast(keys))
        self._held = layer, keys, keys if values is None else self._cast(values)
        self._chain.deferred = self._append_held

    def attend(
        self, layer: int, queries: mx.array, scale: float, sinks: mx.array | None = None
    ) -> mx.array:
        kernels = self._kernels
        if not kernels.fused or queries.dtype != self._dtype or self._both_ways:
            return self._attend_gathered(layer, queries, scale, sinks)
        heads = queries.shape[1]
        route = self._routes.get(heads)
        if route is None:
            route = self._routes[heads] = _Route(kernels.attention(heads), self.tables)

        pools = kernels.exact.arrays[layer], kernels.packed.arrays[layer]
        unused = keys = values = kernels.unused
        appends = False
        if self._held and self._held[0] == layer and route.appends:
            (_, keys, values), appends = self._held, True
            self._held = self._chain.deferred = None
        operands = self._rotated(queries), unused if sinks is None else self._cast(sinks)
        # MLX refuses a scalar that float32 cannot hold exactly.
        scalars = paged.Scalars(float(np.float32(scale)), int(sinks is not None), self._head_tokens)

        if route.plan:
            attend, merge = route.launches(route.plan.size, self._rows, scalars, appends)
            self._chain.repeat(attend, operands[0], keys, values, *pools, *route.plan.inputs)
            short = self._chain.repeat(merge, operands[1], *route.plan.inputs)
            if not route.long:
                return short
        assert route.prefill is not None
        outputs = [
            short[piece]
            if isinstance(piece, slice)
            else route.prefill.attend(self._chain, piece, pools, route.tiles, operands, scalars)
            for piece in route.pieces
        ]
        return outputs[0] if len(outputs) == 1 else mx.concatenate(outputs)

    def fetch(self, layer: int, span: int) -> tuple[mx.array, mx.array | None]:
        return self._gather(layer, self.tables[span], self._dtype)

    def pending(self) -> list[mx.array]:
        return [self._chain.end()]

    def _cast(self, array: mx.array) -> mx.array:
        return array if array.dtype == self._dtype else array.astype(self._dtype)

    def _rotated(self, array: mx.array) -> mx.array:
        return array.swapaxes(0, 1) if self._head_tokens else array

    @cached_property
    def _places(self) -> mx.array:
        return mx.array(np.concatenate([table.places() for table in self.tables], dtype=np.int32))

    def _append_held(self) -> None:
        assert self._held is not None
        (layer, keys, values), self._held = self._held, None
        inputs = keys, values, self._places, self._kernels.exact.arrays[layer]
        kernel, blocks = self._kernels.append_kernel, (self._rows, 1, 1)
        self._chain.launch(kernel, inputs, blocks, scalars=[self._head_tokens])

    def _gather(
        self, layer: int, table: SpanTable, dtype: mx.Dtype
    ) -> tuple[mx.array, mx.array | None]:
        spec, kernels = self._spec, self._kernels
        lead = spec.kv_heads, table.end - table.first
        keys, values = self._chain.launch(
            page_kernel(kernels.device, "gather", spec, dtype),
            [table.array, kernels.exact.arrays[layer], kernels.packed.arrays[layer]],
            (table.pages, spec.kv_heads, 1),
            [(*lead, spec.key_dim), TOKEN_SHAPE if spec.latent else (*lead, spec.value_dim)],
            dtype,
        )
        return keys, None if spec.latent else values

    def _attend_gathered(
        self, layer: int, queries: mx.array, scale: float, sinks: mx.array | None
    ) -> mx.array:
        rows = mx.expand_dims(queries, 2)
        outputs = []
        for table in self.tables:
            dense = [x[None] for x in self._gather(layer, table, queries.dtype) if x is not None]
            # On this path MLX has no fused kernel, and builds every score of its queries at once.
            token_bytes = 4 * queries.shape[1] * (table.end - table.first)
            pieces = table.split(max(1, _SCORE_BYTES // token_bytes))
            for piece, seen in pieces:
                outputs.append(piece.attend(rows, [x[:, :, seen] for x in dense], scale, sinks))
                if len(pieces) > 1:
                    mx.eval(outputs[-1])
        return (outputs[0] if len(outputs) == 1 else mx.concatenate(outputs)).squeeze(2)
