"""What privacy each method has, and its score against the ε spent."""

import math
from collections.abc import Sequence

import numpy as np

from fewsync.reports.curves import plot
from fewsync.reports.history import Array
from fewsync.reports.measures import Metric
from fewsync.reports.methods import Method, written
from fewsync.reports.page import Section
from fewsync.reports.pictures import picture
from fewsync.reports.runs import StoredRun
from fewsync.reports.tables import Cell, ReportTable
from fewsync.runs.history import UNPROTECTED


def _is_private(method: Method) -> bool:
    return all("privacy" in run.identity for run in method.runs)


def _epsilon(method: Method) -> float:
    """The most that any seed has spent. A history holds infinity as NaN."""
    spent = float(np.max([run.history.epsilon[-1] for run in method.runs]))
    return math.inf if math.isnan(spent) else spent


def _rounded_up(epsilon: float) -> str:
    return "∞" if epsilon == math.inf else f"{math.ceil(epsilon * 1000) / 1000:g}"


def _row(method: Method) -> list[Cell]:
    run, epsilon = method.runs[0], _epsilon(method)
    clip = written(run.identity.get("privacy.clip"))
    return [
        Cell(method.name),
        Cell(_rounded_up(epsilon), numbers={"value": epsilon}),
        Cell(written(run.identity.get("privacy.delta"))),
        Cell(written(run.noise_multiplier)),
        Cell(clip, "at first" if run.identity.get("privacy.adaptive") else ""),
    ]


def _spent(run: StoredRun) -> Array:
    return np.diff(run.history.epsilon, prepend=0)


def privacy_section(methods: Sequence[Method], drawn: Sequence[Method], metric: Metric) -> Section:
    if not (private := list(filter(_is_private, methods))):
        return Section("Privacy")
    table = ReportTable(
        "privacy",
        "Privacy",
        ["Method", "ε", "δ", "Noise multiplier", "Clip"],
        list(map(_row, private)),
        ["For adding or removing one client, in one run, over all its rounds. ε is rounded up."],
    )
    if not all(method in private and _epsilon(method) < math.inf for method in drawn):
        return Section("Privacy", [table])
    caption = "Each run's score in each round, against the ε that it had spent by then."
    figure = plot(drawn, metric, _spent, "ε")
    return Section("Privacy", [table], [picture("epsilon", "By privacy spent", caption, figure)])


def privacy_cautions(methods: Sequence[Method]) -> list[str]:
    if not (private := list(filter(_is_private, methods))):
        return []
    whose = "run's" if len(private) == len(methods) else "private run's"
    return [f"No {whose} ε is above {_rounded_up(max(map(_epsilon, private)))}. {UNPROTECTED}"]
