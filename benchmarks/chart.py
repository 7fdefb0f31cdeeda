"""The ratios to peers, as bars."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from timing import Row

_WIN, _LOSS = "#2a7ab9", "#d9822b"
# A bar that would be longer ends here, and only its label says how far it goes.
_LEAST = 0.15


def draw(rows: Sequence[Row], path: Path) -> None:
    ratios = [row.speedup or 1.0 for row in rows]
    figure = Figure(figsize=(10, 1 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, (row, ratio) in enumerate(zip(rows, ratios, strict=True)):
        axes.barh(place, max(ratio, _LEAST) - 1, left=1, color=_WIN if ratio >= 1 else _LOSS)
        figures = f"{ratio:.3g}" if ratio >= 1 else f"{ratio:.2g}"
        axes.text(1.06 * max(ratio, 1), place, f"{figures}× {row.rival}", va="center", fontsize=9)
    axes.set_xscale("log")
    axes.set_xlim(_LEAST, 8 * max(ratios, default=1))
    axes.set_xticks(
        [0.2, 0.5, 1, 2, 5, 10, 20, 50], ["0.2", "0.5", "1", "2", "5", "10", "20", "50"]
    )
    axes.set_yticks(range(len(rows)), [row.work.replace("`", "") for row in rows], fontsize=9)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("ndwire's speed as a multiple of the peer's")
    figure.savefig(path, dpi=110)
