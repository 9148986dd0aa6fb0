"""The results that Hou et al. published (CVPR 2026), for reports to quote."""

import csv
from importlib.resources import files
from typing import Literal, NamedTuple, cast

from fewsync.experiments.recipes.settings import RECIPES

Measure = Literal["accuracy_at", "rounds_to", "top_accuracy"]

# In the order of each recipe's methods.
_SWEEPS = {
    "sweep-server-lr": ("45.9", "88.73", "88.93", "87.94", "87.33", "84.89", "69.55"),
    "sweep-eps": ("88.28", "88.33", "88.80", "88.93", "88.91", "88.64", "88.58"),
}


class PublishedFigure(NamedTuple):
    """One number from the paper, for the method called `label`."""

    table: int | None
    """The number of the paper's table, or None for the sensitivity sweeps."""
    label: str
    measure: Measure
    at: float | None
    """The round, or the target accuracy from 0 to 1."""
    value: str
    """The number exactly as the paper prints it."""


def published(recipe: str) -> list[PublishedFigure]:
    """Returns the paper's results for a recipe, or an empty list if it has none."""
    if recipe in _SWEEPS:
        pairs = zip(RECIPES[recipe].settings["methods"], _SWEEPS[recipe], strict=True)
        return [PublishedFigure(None, label, "top_accuracy", None, value) for label, value in pairs]
    text = files(__package__).joinpath("tables.csv").read_text(encoding="utf-8")
    header, *rows = csv.reader(text.splitlines())
    return [
        PublishedFigure(int(table), label, cast(Measure, measure), float(at) if at else None, value)
        for name, table, measure, at, *values in rows
        if name == recipe
        for label, value in zip(header[4:], values, strict=True)
    ]
