"""The `fewsync list` command."""

import inspect
from collections.abc import Iterable
from dataclasses import fields


def list_choices() -> None:
    """Show the algorithms, data sets, models, recipes and settings."""
    from fewsync.algorithms.catalogue import ALGORITHMS
    from fewsync.core.declarations import declarations
    from fewsync.data import DATASETS
    from fewsync.experiments.baselines import BASELINES
    from fewsync.experiments.config import Tuning
    from fewsync.experiments.recipes import RECIPES
    from fewsync.experiments.resolving import DECLARED
    from fewsync.models import MODELS

    shared = ("clip_value", "clip_norm", "weight_decay")
    _table(
        f"Algorithms (all also take {', '.join(shared)})",
        (
            (
                name,
                (inspect.getdoc(cls) or "").partition("\n")[0],
                " ".join(f"{f.name}={f.default}" for f in fields(cls) if f.name not in shared),
            )
            for name, cls in (ALGORITHMS | BASELINES).items()
        ),
    )
    _table("Data sets", ((name, entry.description) for name, entry in DATASETS.items()))
    _table("Models", ((name, entry.description) for name, entry in MODELS.items()))
    _table("Recipes", ((name, entry.description) for name, entry in RECIPES.items()))
    for title, settings in (
        ("Settings (for a TOML file or --set)", DECLARED),
        ("More settings for fewsync compare", declarations(Tuning)),
    ):
        _table(
            title,
            (
                (name, each.help.text, "" if each.default in (None, {}, []) else str(each.default))
                for name, each in settings.items()
            ),
        )


def _table(title: str, rows: Iterable[tuple[str, ...]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(Column(style="cyan", no_wrap=True), box=None, show_header=False)
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False)
    console.print(title, style="bold")
    console.print(table)
    console.print()
