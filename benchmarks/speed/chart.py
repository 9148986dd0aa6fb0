"""The README's chart: a panel a workload, a bar a library."""

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.speed.contenders import PEER_VARIANTS, TITLES
from benchmarks.speed.results import Comparison
from benchmarks.speed.table import three_digits

ACCENT, PEER, PLAIN, TEXT, FAINT = "#1f6feb", "#8c959f", "#c9d1d9", "#1f2328", "#656d76"
BAR_COLOURS = {"fewsync": ACCENT, **dict.fromkeys(PEER_VARIANTS, PEER), "plain": PLAIN}
CAPTION = (
    "Medians and quartiles, each panel on its own scale, each peer at its fastest setting.\n"
    "In blue: fewsync's speed-up on the fastest peer."
)


def draw(comparisons: Sequence[Comparison], path: Path) -> None:
    columns = min(len(comparisons), 3)
    rows = math.ceil(len(comparisons) / columns)
    figure = Figure(figsize=(max(3.6 * columns, 7), 1.8 * rows + 0.9), layout="constrained")
    figure.get_layout_engine().set(h_pad=0.1, w_pad=0.1)
    for index, comparison in enumerate(comparisons, start=1):
        _draw_panel(figure.add_subplot(rows, columns, index), comparison)
    figure.suptitle("Seconds a round (shorter is faster)", color=TEXT, weight="bold")
    machines = "; ".join(sorted({comparison.machine for comparison in comparisons}))
    figure.supxlabel(f"{CAPTION}\n{machines}", color=FAINT, fontsize=8)
    figure.savefig(path, dpi=160)


def _draw_panel(axes: Axes, comparison: Comparison) -> None:
    entries = {library: comparison.fastest(library) for library in BAR_COLOURS}
    entries["fewsync"] = comparison.fewsync
    longest = max((entry.quartiles[1] for entry in entries.values() if entry), default=1.0)
    for row, (library, entry) in enumerate(entries.items()):
        label, end = "not run", 0.0
        if entry:
            label, end = three_digits(entry.median), entry.quartiles[1]
            axes.barh(row, entry.median, height=0.7, color=BAR_COLOURS[library])
            axes.hlines(row, *entry.quartiles, color=TEXT, linewidth=0.8)
        colour = TEXT if entry else FAINT
        axes.text(end + 0.02 * longest, row, label, va="center", fontsize=9, color=colour)

    axes.set(xlim=(0, 1.2 * longest), ylim=(len(entries) - 0.5, -0.5), xticks=[])
    axes.set_yticks(range(len(entries)), [TITLES[library] for library in entries])
    axes.tick_params(length=0, labelsize=9, labelcolor=TEXT)
    axes.spines[:].set_visible(False)
    axes.set_title(comparison.workload.name, loc="left", fontsize=10, weight="bold", color=TEXT)
    if (ours := comparison.fewsync) and (peer := comparison.fastest_peer):
        speed_up = f"{peer.median / ours.median:.1f}× {TITLES[peer.contender.library]}"
        axes.set_title(speed_up, loc="right", fontsize=9, color=ACCENT)
