"""Draw what `benchmarks.speed` measured: medians, with bars for the range.

python -m benchmarks.plots SPEED.json PLOT.png [TITLE]
"""

import json
import re
import statistics
import sys
from collections.abc import Iterable
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from kvmem_core.bench.speed import lengths

STYLES = {"cold": ":", "from disk": "-.", "from page cache": "--", "from memory": "-"}


def spread(samples: Iterable[list[float]]) -> tuple[list[float], list[list[float]]]:
    """Medians, and how far each range reaches below and above."""
    rows = [(m := statistics.median(v), m - min(v), max(v) - m) for v in samples]
    return [row[0] for row in rows], [[row[side] for row in rows] for side in (1, 2)]


def series(found: dict[str, list[float]], pattern: str) -> dict[str, list[float]]:
    matches = ((re.fullmatch(pattern, label), values) for label, values in found.items())
    return {match[1]: values for match, values in matches if match}


def batch_name(batch: str) -> str:
    sizes = lengths(batch)
    span = f"{sizes[0]:,}" if sizes[0] == sizes[-1] else f"{sizes[0]:,} to {sizes[-1]:,}"
    return f"{len(sizes)} of {span} {batch.partition(':')[2]}".strip()


def draw(source: Path, target: Path, title: str = "") -> None:
    run = json.loads(source.read_text())
    figure = Figure(figsize=(11, 4.4), dpi=100, layout="constrained")
    waits, rates = figure.subplots(1, 2)
    height = 0.8 / len(run["results"])
    for number, (name, found) in enumerate(run["results"].items()):
        color = f"C{number}"
        for case, dashes in STYLES.items():
            if points := series(found, rf"First token, (\d+) {case}, ms"):
                style = {"color": color, "linestyle": dashes, "marker": "o", "markersize": 3}
                waits.errorbar(list(map(int, points)), *spread(points.values()), **style)
        bars = series(found, r"Decode, (.+), tokens/s")
        batches = sorted(bars, key=lambda batch: len(lengths(batch)))
        middles, errors = spread(bars[batch] for batch in batches)
        places = [row + (number + 0.5) * height - 0.4 for row in range(len(batches))]
        drawn = rates.barh(places, middles, height, xerr=errors, color=color, label=name)
        rates.bar_label(drawn, fmt="{:,.0f}", padding=3, fontsize=8)
        rates.set_yticks(range(len(batches)), map(batch_name, batches))
    waits.set(title="Time to the first token, ms", xlabel="Tokens of history", yscale="log")
    waits.set_xscale("log", base=2)
    for axis in (waits.xaxis, waits.yaxis):
        axis.set(major_formatter=StrMethodFormatter("{x:,.0f}"), minor_formatter=NullFormatter())
    waits.grid(alpha=0.3)
    keys = [Line2D([], [], color="gray", linestyle=dashes) for dashes in STYLES.values()]
    waits.legend(keys, STYLES, fontsize=8)
    rates.set(title="Decode", xlabel="Tokens a second", ylabel="Agents, and their tokens")
    rates.margins(x=0.12)
    rates.invert_yaxis()
    rates.legend(fontsize=8)
    figure.suptitle(", ".join(filter(None, [title, run["machine"]["device"]])))
    figure.savefig(target)


if __name__ == "__main__":
    draw(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])
