"""Kernels that fill, seal and decode pages."""

from typing import NamedTuple

import numpy as np

from kvmem_core.backends.cpu.emit import LANES
from kvmem_core.backends.cpu.jit import Kernel, helper, record
from kvmem_core.backends.cpu.vectors import (
    FLOAT32,
    call,
    get_float,
    get_int,
    highest,
    load,
    lowest,
    maximum,
    minimum,
    read,
    store,
    transpose,
    write,
    write_codes,
)
from kvmem_core.cache.spec import PAGE

PACKED = 1  # added to a page's address in a table, where every true address is even
ROW = 4 * PAGE  # bytes in a panel's row of floats


class Layout(NamedTuple):
    """A `GroupSpec` as the kernels read it."""

    kv_heads: int
    key_dim: int
    value_dim: int
    value_groups: int
    dtype: int
    item: int  # bytes in one exact value
    bits: int
    window: int
    latent: int
    exact_layer: int  # bytes in one layer of a page
    packed_layer: int
    width: int  # floats in a token's row of scratch: either dim, rounded up to whole panels
    multiply: int  # kernels' addresses
    multiply_packed: int
    expand: int


read_layout = record(Layout)


@helper
def exact_fields(s: Layout, page: int, layer: int, head: int) -> tuple[int, int]:
    keys = page + layer * s.exact_layer
    values = keys + s.kv_heads * PAGE * s.key_dim * s.item
    return keys + head * PAGE * s.key_dim * s.item, values + head * PAGE * s.value_dim * s.item


@helper
def packed_fields(s: Layout, page: int, layer: int, head: int) -> tuple[int, ...]:
    """The addresses of one head's codes, scales and biases: for keys, and then for values."""
    group, keys, values = PAGE * s.bits // 8, s.key_dim, PAGE * s.value_groups
    key_codes = page + layer * s.packed_layer
    key_scales = key_codes + s.kv_heads * keys * group
    value_codes = key_scales + 2 * s.kv_heads * keys * s.item
    value_scales = value_codes + s.kv_heads * values * group
    return (
        key_codes + head * keys * group,
        key_scales + head * keys * s.item,
        key_scales + (s.kv_heads + head) * keys * s.item,
        value_codes + head * values * group,
        value_scales + head * values * s.item,
        value_scales + (s.kv_heads + head) * values * s.item,
    )


@helper
def widen(s: Layout, source: int, rows: int, dim: int, to: int) -> None:
    """Rows of `dim` stored values into rows of `s.width` floats."""
    for row in range(rows):
        for i in range(0, dim, LANES):
            store(to, row * s.width + i, read(source + row * dim * s.item, i, dim, s.dtype))


@helper
def widen_factors(s: Layout, scales: int, biases: int, count: int, to: int) -> tuple[int, int]:
    for i in range(0, count, LANES):
        store(to, i, read(scales, i, count, s.dtype))
        store(to, s.width + i, read(biases, i, count, s.dtype))
    return to, to + 4 * s.width


@helper
def flip(source: int, rows: int, columns: int, source_width: int, to: int, to_width: int) -> None:
    for row in range(0, rows, LANES):
        for column in range(0, columns, LANES):
            at = source + 4 * (row * source_width + column)
            transpose(at, 4 * source_width, to + 4 * (column * to_width + row), 4 * to_width)


@helper
def own_scratch(s: Layout, scratch: int, size: int, thread: int) -> tuple[int, int, int, int]:
    """Room for a page by tokens, for a page by channels, for its scales, and what is left."""
    start, page = scratch + thread * size, ROW * s.width
    return start, start + page, start + 2 * page, start + 2 * page + 16 * s.width


def scratch_bytes(s: Layout) -> int:
    return (2 * ROW + 16) * s.width


@Kernel
def append(
    token: int, thread: int, layout: int, layer: int, places: int, keys: int, values: int
) -> None:
    s = read_layout(layout, 0)
    page, offset = get_int(places, 2 * token), get_int(places, 2 * token + 1)
    for head in range(s.kv_heads):
        fields = exact_fields(s, page, layer, head)
        for field in range(2 - s.latent):
            source, dim = (values, s.value_dim) if field else (keys, s.key_dim)
            source += 4 * (token * s.kv_heads + head) * dim
            to = fields[field] + offset * dim * s.item
            for i in range(0, dim, LANES):
                write(to, i, dim, s.dtype, read(source, i, dim, FLOAT32))


@helper
def _quantize(s: Layout, source: int, count: int, to: tuple[int, ...], factors: int) -> None:
    """Successive groups of 64 floats."""
    codes, scales, biases = to
    top = np.float32((1 << s.bits) - 1)
    for group in range(count):
        low = high = load(source, group * PAGE)
        for i in range(group * PAGE + LANES, (group + 1) * PAGE, LANES):
            low, high = minimum(low, load(source, i)), maximum(high, load(source, i))
        # A store fills 16 lanes, of which the next group's overwrites all but the first.
        store(factors, group, (highest(high) - lowest(low)) / top)
        store(factors, s.width + LANES + group, lowest(low))
    for i in range(0, count, LANES):
        write(scales, i, count, s.dtype, load(factors, i))
        write(biases, i, count, s.dtype, load(factors, s.width + LANES + i))
    # Codes are chosen for the scales and biases as they were stored, after rounding.
    scales, biases = widen_factors(s, scales, biases, count, factors)
    for group in range(count):
        scale, bias = get_float(scales, group), get_float(biases, group)
        divisor = scale if scale > 0 else np.float32(1)
        for i in range(group * PAGE, (group + 1) * PAGE, LANES):
            steps = (load(source, i) - bias) / divisor
            write_codes(codes, i, s.bits, minimum(maximum(steps, 0.0), top))


@Kernel
def seal(
    index: int, thread: int, layout: int, layers: int, pairs: int, scratch: int, size: int
) -> None:
    s = read_layout(layout, 0)
    tokens, channels, factors, _ = own_scratch(s, scratch, size, thread)
    pair, layer, head = (
        index // s.kv_heads // layers,
        index // s.kv_heads % layers,
        index % s.kv_heads,
    )
    keys, values = exact_fields(s, get_int(pairs, 2 * pair), layer, head)
    fields = packed_fields(s, get_int(pairs, 2 * pair + 1), layer, head)
    page = np.int64(PAGE)
    widen(s, keys, page, s.key_dim, tokens)
    flip(tokens, page, s.key_dim, s.width, channels, page)
    _quantize(s, channels, s.key_dim, fields[:3], factors)
    if s.latent:
        return
    widen(s, values, page, s.value_dim, tokens)
    padded = PAGE * s.value_groups
    for token in range(PAGE):
        row, to = tokens + 4 * token * s.width, channels + 4 * token * padded
        for i in range(0, s.value_dim, LANES):
            store(to, i, load(row, i))
        # Repeating a real channel leaves the group's range as it is, which zeros might not.
        for i in range(s.value_dim, padded, LANES):
            store(to, i, get_float(row, s.value_dim - 1))
    _quantize(s, channels, padded, fields[3:], factors)


@Kernel
def fetch(
    index: int, thread: int, layout: int, layer: int, table: int, pages: int,
    keys: int, values: int, scratch: int, size: int,
) -> None:  # fmt: skip
    """Decode into `[kv_heads, pages, 64, width]` floats."""
    s = read_layout(layout, 0)
    _, channels, factors, _ = own_scratch(s, scratch, size, thread)
    head, page, full = index // pages, get_int(table, index % pages), np.int64(PAGE)
    keys, values = keys + index * ROW * s.width, values + index * ROW * s.width
    if not page & PACKED:
        exact_keys, exact_values = exact_fields(s, page, layer, head)
        widen(s, exact_keys, full, s.key_dim, keys)
        if not s.latent:
            widen(s, exact_values, full, s.value_dim, values)
        return
    fields = packed_fields(s, page - PACKED, layer, head)
    group, groups = PAGE * s.bits // 8, s.value_groups
    scales, biases = widen_factors(s, fields[1], fields[2], s.key_dim, factors)
    call(s.expand, channels, fields[0], group, s.key_dim, scales, biases, 4, channels, 0)
    flip(channels, s.key_dim, full, full, keys, s.width)
    if not s.latent:
        scales, biases = widen_factors(s, fields[4], fields[5], PAGE * groups, factors)
        call(s.expand, channels, fields[3], group, PAGE * groups, scales, biases, 4, channels, 0)
        for token in range(PAGE):
            for i in range(0, PAGE * groups, LANES):
                store(values, token * s.width + i, load(channels, token * PAGE * groups + i))
