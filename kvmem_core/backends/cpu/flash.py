"""Attention a page at a time, with a running softmax, for decodes and prefill chunks alike.

A task takes some tokens' queries for one key head through some pages, and leaves a *partial*
for each query: its weighted values, then a vector of summed weights, then a score near its peak.
`merge` joins the partials of tasks that split a context. Scores are in powers of two.
"""

from typing import NamedTuple

import numpy as np

from kvmem_core.backends.cpu.emit import LANES
from kvmem_core.backends.cpu.formats import DECODED_ROWS
from kvmem_core.backends.cpu.jit import Kernel, helper, record
from kvmem_core.backends.cpu.pages import (
    PACKED,
    ROW,
    Layout,
    exact_fields,
    flip,
    own_scratch,
    packed_fields,
    read_layout,
    widen,
    widen_factors,
)
from kvmem_core.backends.cpu.vectors import (
    FLOAT32,
    LOG2E,
    call,
    exp2,
    fma,
    get_float,
    get_int,
    highest,
    load,
    mask,
    maximum,
    prefetch,
    read,
    real,
    splat,
    store,
    total,
    write,
)
from kvmem_core.cache.spec import PAGE

_FLOOR = -1e30  # the peak before any key; finite, so that differences are too
_HEADROOM = 8  # scores may pass the peak by this much, which spares most rescaling


class Task(NamedTuple):
    token: int  # the first one's row in the pass
    tokens: int
    position: int  # the first token's, counted from the start of the page table
    reach: int  # every token sees at least up to here; 0 in causal attention
    head: int
    first_page: int
    end_page: int
    partial: int  # its first query's
    splits: int  # tasks for these queries, whose partials follow one another


_read_task = record(Task)


def partial_bytes(s: Layout) -> int:
    return 4 * (PAGE * s.value_groups + 2 * LANES)


_partial_bytes = helper(partial_bytes)


@helper
def _soften(s: Layout, scores: int, partial: int, rows: int, first: int, end: int) -> None:
    """Turn rows of scores into weights. Only the keys from `first` to `end` count."""
    sums = PAGE * s.value_groups
    for _ in range(rows):
        a, b, c, d = load(scores, 0), load(scores, 16), load(scores, 32), load(scores, 48)
        if first > 0 or end < PAGE:
            a, b = mask(a, first, end), mask(b, first - 16, end - 16)
            c, d = mask(c, first - 32, end - 32), mask(d, first - 48, end - 48)
        peak = get_float(partial, sums + LANES)
        top = highest(maximum(maximum(a, b), maximum(c, d)))
        if top > peak + np.float32(_HEADROOM):
            shrink = exp2(peak - top)
            for i in range(0, sums + LANES, LANES):
                store(partial, i, load(partial, i) * shrink)
            store(partial, sums + LANES, top)
            peak = top
        a, b, c, d = exp2(a - peak), exp2(b - peak), exp2(c - peak), exp2(d - peak)
        store(scores, 0, a)
        store(scores, 16, b)
        store(scores, 32, c)
        store(scores, 48, d)
        store(partial, sums, load(partial, sums) + ((a + b) + (c + d)))
        scores += ROW
        partial += _partial_bytes(s)


@Kernel
def attend(
    index: int, thread: int, layout: int, layer: int, tasks: int, table: int,
    queries: int, sharing: int, scale: int, partials: int, scratch: int, size: int,
) -> None:  # fmt: skip
    """`sharing` query heads use each key head."""
    s, task = read_layout(layout, 0), _read_task(tasks, index)
    by_token, by_channel, factors, scores = own_scratch(s, scratch, size, thread)
    stride, full, groups = _partial_bytes(s), np.int64(PAGE), s.value_groups
    scaled = scores + ROW * task.tokens * sharing
    partials += task.partial * stride
    for row in range(task.tokens * sharing):
        head = ((task.token + row // sharing) * s.kv_heads + task.head) * sharing + row % sharing
        for i in range(0, s.key_dim, LANES):
            query = read(queries + 4 * head * s.key_dim, i, s.key_dim, FLOAT32)
            store(scaled, row * s.width + i, query * (real(scale) * LOG2E))
        for i in range(0, PAGE * groups + LANES, LANES):
            store(partials + row * stride, i, 0.0)
        store(partials + row * stride, PAGE * groups + LANES, _FLOOR)

    window = s.window if s.window else 1 << 30
    group = PAGE * s.bits // 8
    for number in range(task.first_page, task.end_page):
        page = get_int(table, number)
        offset = task.position - number * PAGE  # of the first token, from this page's start
        reach = task.reach - number * PAGE
        low = 0 if reach > 0 else max(0, -offset)
        high = min(task.tokens, PAGE + window - 1 - offset)
        filled = min(PAGE, max(offset + task.tokens, reach))  # anything may lie past the last token
        rows = (high - low) * sharing
        q, partial = scaled + 4 * low * sharing * s.width, partials + low * sharing * stride
        keys, values = exact_fields(s, page, layer, task.head)
        fields = packed_fields(s, page - PACKED, layer, task.head)
        in_place = page & PACKED and rows <= DECODED_ROWS and not s.latent
        # Pages lie far apart, so the processor cannot guess the next one.
        later = get_int(table, min(number + 1, task.end_page - 1))
        step = later - page if later & PACKED else 0

        if page & PACKED:
            for i in range(0, s.width * s.item + 1, 64):
                for field in (1, 2, 4, 5):
                    prefetch(fields[field] + step + i)
            scales, biases = widen_factors(s, fields[1], fields[2], s.key_dim, factors)
            codes = fields[0], group, s.key_dim, scales, biases, 4, fields[0] + step, group
            if in_place:
                call(s.multiply_packed, q, 4 * s.width, rows, scores, ROW, 0, *codes)
            else:
                call(s.expand, by_channel, *codes)
        else:
            widen(s, keys, filled, s.key_dim, by_token)
            flip(by_token, filled, s.key_dim, s.width, by_channel, full)
        if not in_place:
            panel = by_channel, ROW, s.key_dim, 0, 0, 0, by_channel, 0
            call(s.multiply, q, 4 * s.width, rows, scores, ROW, 0, *panel)

        if max(offset + 1, reach) >= PAGE and offset + high <= window:  # all see the whole page
            _soften(s, scores, partial, rows, np.int64(0), full)
        else:
            for token in range(low, high):
                row, end = (token - low) * sharing, offset + token + 1
                first, end = max(0, end - window), min(PAGE, max(end, reach))
                _soften(s, scores + row * ROW, partial + row * stride, sharing, first, end)

        if s.latent:
            if page & PACKED:
                flip(by_channel, s.value_dim, full, full, by_token, s.width)
        elif page & PACKED:
            scales, biases = widen_factors(s, fields[4], fields[5], PAGE * groups, factors)
        else:
            widen(s, values, filled, s.value_dim, by_token)
        for g in range(groups):
            out = partial + g * ROW
            source, source_stride = by_token + g * ROW, 4 * s.width
            if page & PACKED and not s.latent:
                at, ahead = fields[3] + g * group, fields[3] + step + g * PAGE * group
                scales, biases = factors + 4 * g, factors + 4 * (s.width + g)
                codes = at, groups * group, filled, scales, biases, 4 * groups, ahead, group
                if in_place:
                    call(s.multiply_packed, scores, ROW, rows, out, stride, 1, *codes)
                    continue
                call(s.expand, by_channel, *codes)
                source, source_stride = by_channel, ROW
            panel = source, source_stride, filled, 0, 0, 0, source, 0
            call(s.multiply, scores, ROW, rows, out, stride, 1, *panel)


@Kernel
def merge(
    index: int, thread: int, layout: int, tasks: int, sharing: int, partials: int,
    sinks: int, out: int,
) -> None:  # fmt: skip
    s, task = read_layout(layout, 0), _read_task(tasks, index)
    sums, rows = PAGE * s.value_groups, task.tokens * sharing
    step = rows * _partial_bytes(s)
    for row in range(rows):
        first = partials + (task.partial + row) * _partial_bytes(s)
        parts = range(first, first + task.splits * step, step)
        head = task.head * sharing + row % sharing
        sink = splat(get_float(sinks, head) * LOG2E if sinks else -np.inf)
        peak = sink
        for part in parts:
            peak = maximum(peak, load(part, sums + LANES))
        weight = splat(0.0)
        for part in parts:
            share = exp2(load(part, sums + LANES) - peak)
            store(part, sums + LANES, share)
            weight = fma(share, load(part, sums), weight)
        inverse = 1.0 / (total(weight) + exp2(sink - peak))
        to = out + 4 * ((task.token + row // sharing) * s.kv_heads * sharing + head) * s.value_dim
        for i in range(0, s.value_dim, LANES):
            value = splat(0.0)
            for part in parts:
                value = fma(load(part, i), load(part, sums + LANES), value)
            write(to, i, s.value_dim, FLOAT32, value * inverse)
