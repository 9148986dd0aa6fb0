"""Draws the partition: how many examples each client holds, and of which classes."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fewsync.core.figures import PALETTE, new_figure
from fewsync.reports.methods import Method
from fewsync.reports.pictures import Picture, label, picture
from fewsync.reports.runs import ClientColumns

_MAX_NAMED = 20
_MAX_NAME_LENGTH = 14


def _name_clients(axes: Axes, names: Sequence[str]) -> None:
    axes.set_xlim(0.5, len(names) + 0.5)
    if len(names) <= _MAX_NAMED:
        crowded = len(names) * max(map(len, names)) > 28
        axes.set_xticks(
            range(1, len(names) + 1),
            [label(name, _MAX_NAME_LENGTH) for name in names],
            rotation=90 if crowded else 0,
        )


def _draw_sizes(axes: Axes, sizes: Sequence[int]) -> None:
    if len(sizes) <= _MAX_NAMED:
        axes.bar(range(1, len(sizes) + 1), sizes, color=PALETTE[0])
    else:
        axes.stairs(sizes, np.arange(len(sizes) + 1) + 0.5, fill=True, color=PALETTE[0])
    axes.set_ylabel("Examples")
    axes.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
    axes.grid(visible=False, axis="x")


def plot(clients: ClientColumns) -> Figure:
    counts = clients.classes
    if counts is None:
        order = np.argsort(-clients.examples, kind="stable")
        figure, (sizes,) = new_figure(size=(6, 4.2))
        below, across = sizes, "Clients, largest first"
    else:
        shares = counts / np.maximum(1, counts.sum(axis=1, keepdims=True))
        order = np.lexsort((-shares.max(axis=1), shares.argmax(axis=1)))
        figure, (sizes, below) = new_figure(2, size=(6, 5.6), sharex=True, height_ratios=(2, 5))
        across, classes = "Clients, by their commonest class", counts.shape[1]
        # A few tiny clients may hold a single class. Scaling the colours to them would make all the
        # other clients pale, so use a high quantile.
        darkest = float(np.quantile(shares.max(axis=1), 0.95, method="higher"))
        image = below.imshow(
            shares[order].T,
            cmap="Blues",
            norm=PowerNorm(0.6, vmin=0, vmax=darkest),  # so that small shares show
            aspect="auto",
            extent=(0.5, len(order) + 0.5, classes - 0.5, -0.5),
            interpolation="nearest" if len(order) <= 500 else "antialiased",
        )
        figure.colorbar(
            image,
            ax=below,
            format=PercentFormatter(1),
            label="Share of a client's examples",
            extend="max" if darkest < shares.max() else "neither",
        )
        below.grid(visible=False)
        below.set_ylabel("Class")
        below.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
        if classes == len(clients.class_names) <= _MAX_NAMED:
            below.set_yticks(
                range(classes), [label(n, _MAX_NAME_LENGTH) for n in clients.class_names]
            )
    _draw_sizes(sizes, clients.examples[order].tolist())
    _name_clients(below, [clients.names[index] for index in order])
    below.set_xlabel(across)
    return figure


def partition_pictures(methods: Sequence[Method]) -> list[Picture]:
    """Returns the figure for the first run that recorded its clients, or an empty list."""
    for method in methods:
        for run in method.runs:
            if sizes := run.clients.examples.tolist():
                each = " to ".join(f"{size:,}" for size in sorted({min(sizes), max(sizes)}))
                caption = (
                    f"The training data of {method.name} with seed {run.seed}: {len(sizes):,} "
                    f"clients of {each} examples."
                )
                return [picture("partition", "The partition", caption, plot(run.clients))]
    return []
