"""Parses the table's targets, rounds and baseline, or chooses defaults for them from the runs."""

import math
from collections.abc import Sequence
from decimal import ROUND_CEILING, Context
from functools import reduce
from numbers import Integral

import numpy as np

from fewsync.core.errors import InputError, unknown_name
from fewsync.reports.measures import Metric
from fewsync.reports.methods import Method
from fewsync.reports.runs import StoredRun


def parse_target(given: float | str, metric: Metric) -> float:
    """Returns a target in the displayed unit. As accuracies, 0.71, 71 and "71%" all give 71."""
    text = str(given).strip()
    try:
        value = float(text.removesuffix("%"))
    except ValueError:
        value = math.nan
    if not metric.is_accuracy:
        if text.endswith("%") or not math.isfinite(value):
            raise InputError(
                f"These runs are judged by {metric.name}, so a target is a loss such as 0.5, "
                f"not {text!r}."
            )
        return value
    if not 0 < value <= 100:
        raise InputError(f"A target is an accuracy such as 0.71, 71 or 71%, not {text!r}.")
    return value if text.endswith("%") or value > 1 else round(100 * value, 10)


def checked_round(given: int) -> int:
    if not isinstance(given, Integral) or given < 1:
        raise InputError(f"A round is a whole number from 1, not {given!r}.")
    return int(given)


def default_targets(runs: Sequence[StoredRun], metric: Metric) -> list[float]:
    """Returns rounded scores that the median run reaches in its first quarter and by its end."""
    curves = [metric.sign * metric.of(run).values for run in runs if not run.diverged]
    bests = [np.maximum.accumulate(c[np.isfinite(c)]) for c in curves if np.isfinite(c).any()]
    if not bests:
        return []
    levels = metric.sign * np.median([(best[len(best) // 4], best[-1]) for best in bests], axis=0)
    if metric.is_accuracy:
        return [float(level) for level in np.floor(levels) if level > 0]
    two_digits = Context(prec=2, rounding=ROUND_CEILING)
    return [float(two_digits.create_decimal(str(level))) for level in levels]


def default_rounds(runs: Sequence[StoredRun], metric: Metric) -> list[int]:
    """Returns the middle one of the rounds at which every run was evaluated.

    The last such round is added too, unless it would repeat every run's final score.
    """
    undiverged = [run for run in runs if not run.diverged]
    evaluated = [rounds for run in undiverged if len(rounds := metric.of(run).rounds)]
    shared = reduce(np.intersect1d, evaluated).tolist() if evaluated else []
    if not shared:
        return []
    middle = [shared[len(shared) // 2 - 1]] if len(shared) > 1 else []
    all_end_there = all(
        run.complete and run.best_round == shared[-1] for run in runs if not run.diverged
    )
    return middle if all_end_there else [*middle, shared[-1]]


def choose_baseline(methods: Sequence[Method], name: str | None) -> Method:
    """Returns the method called `name`. The default is FedAvg or local SGD, or else the first."""
    if name is None:
        averaging = (
            method
            for method in methods
            if str(method.settings.get("algorithm")).lower() in ("fedavg", "local-sgd")
        )
        return next(averaging, methods[0])
    wanted = name.strip().casefold()
    found = [m for m in methods if m.name == name] or [
        m for m in methods if wanted in (m.name.casefold(), m.label.casefold())
    ]
    if not found:
        raise unknown_name("baseline", name, (method.name for method in methods))
    if len(found) > 1:
        names = ", ".join(repr(method.name) for method in found)
        raise InputError(f"The baseline {name!r} fits several methods. Choose from: {names}.")
    return found[0]
