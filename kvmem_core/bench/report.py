"""Medians, ranges and Markdown tables."""

import os
import statistics
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from kvmem_core.backends import device


def summary(values: Sequence[float]) -> str:
    """Format the median, and the range."""

    def short(value: float) -> str:
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    low, middle, high = map(short, (min(values), statistics.median(values), max(values)))
    return middle if low == high else f"{middle} ({low} to {high})"


def compared(
    results: Mapping[str, Mapping[str, Sequence[float]]], ours: Sequence[str] = ("kvmem",)
) -> list[dict[str, str]]:
    """Make a row for each label and a column for each contender. A peer's ends with our gain."""
    rows: dict[str, dict[str, str]] = {}
    for name, found in results.items():
        for label, values in found.items():
            cell = summary(values)
            if name not in ours and "kvmem" in results:
                ratio = statistics.median(values) / statistics.median(results["kvmem"][label])
                cell += f": {1 / ratio if label.endswith('/s') else ratio:.2f}×"
            rows.setdefault(label, {"": label})[name] = cell
    return list(rows.values())


def machine() -> dict[str, Any]:
    versions = {package: version(package) for package in ("mlx", "mlx-lm")}
    return {"device": device.chip(), "cores": os.cpu_count(), **versions}


def table(rows: Sequence[Mapping[str, object]]) -> str:
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    cells = [headings, *([str(row.get(heading, "")) for heading in headings] for row in rows)]
    first, *rest = (f"| {' | '.join(line)} |" for line in cells)
    return "\n".join([first, f"|{'---|' * len(headings)}", *rest])
