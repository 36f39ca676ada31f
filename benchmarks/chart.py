"""Draws the ratios: a row for each group, and a dot for each case."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure


def draw(machine: str, rows: Sequence[dict[str, Any]], path: Path) -> None:
    groups = list(dict.fromkeys(row["group"] for row in rows))
    figure = Figure(figsize=(8, 1.3 + 0.3 * len(groups)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="black", linewidth=1)
    for offset, threads in enumerate(sorted({row["threads"] for row in rows})):
        chosen = [row for row in rows if row["threads"] == threads]
        heights = [groups.index(row["group"]) + 0.3 * offset - 0.15 for row in chosen]
        axes.scatter([row["ratio"] for row in chosen], heights, s=18, alpha=0.8, label=f"{threads} thread(s)")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(groups)), groups)
    axes.invert_yaxis()
    axes.grid(axis="x", alpha=0.3)
    axes.set_xlabel("The fastest peer's time over Wave's: to the right of 1x, Wave is faster")
    axes.set_title(machine, fontsize="medium")
    axes.legend(loc="best")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "wave"}):
        figure.savefig(path, metadata={"Date": None})
