"""Reports each method's privacy guarantee, and its score against the ε spent."""

import math
from collections.abc import Sequence

import numpy as np

from fewsync.reports.curves import plot
from fewsync.reports.figures import Image, render_image
from fewsync.reports.measures import Metric
from fewsync.reports.methods import Method, runs_of, written
from fewsync.reports.runs import Array, StoredRun
from fewsync.reports.tables import Cell, ReportTable, Tone

_MEANINGS = {
    "client": "For adding or removing one client, in one run, over all its rounds.",
    "example": "For adding or removing one example, in one run, over all its rounds. The clients' "
    "numbers of examples count as public. ε and the noise multiplier are the largest over the "
    "clients.",
}
"""What ε means, for each unit that it may protect."""


def _is_private(method: Method) -> bool:
    return all("privacy" in run.identity for run in method.runs)


def _by_unit(methods: Sequence[Method]) -> dict[str, list[Method]]:
    found = {u: [m for m in methods if m.runs[0].privacy_unit == u] for u in _MEANINGS}
    return {unit: alike for unit, alike in found.items() if alike}


def _epsilon(method: Method) -> float:
    """Returns the largest ε that any seed has spent. A history stores infinity as NaN."""
    spent = float(np.max([run.history.epsilon[-1] for run in method.runs]))
    return math.inf if math.isnan(spent) else spent


def _rounded_up(epsilon: float) -> str:
    return "∞" if epsilon == math.inf else f"{math.ceil(epsilon * 1000) / 1000:g}"


def _reasons(methods: Sequence[Method]) -> list[str]:
    """Returns the distinct reasons why some of the methods' runs are not private."""
    given = (run.not_private for run in runs_of(methods))
    return list(dict.fromkeys(filter(None, given)))


def _row(method: Method) -> list[Cell]:
    run, epsilon = method.runs[0], _epsilon(method)
    clip = written(run.identity.get("privacy.clip"))
    label = ("not private", Tone.BAD) if _reasons([method]) else ("", Tone.PLAIN)
    return [
        Cell(method.name),
        Cell(_rounded_up(epsilon), *label, numbers={"value": epsilon}),
        Cell(written(run.identity.get("privacy.delta"))),
        Cell(written(max(each.noise_multiplier or 0.0 for each in method.runs))),
        Cell(clip, "at first" if run.identity.get("privacy.adaptive") else ""),
        Cell(f"each {run.privacy_unit}"),
    ]


def _spent(run: StoredRun) -> Array:
    return np.diff(run.history.epsilon, prepend=0)


def privacy_tables(methods: Sequence[Method]) -> list[ReportTable]:
    if not (private := list(filter(_is_private, methods))):
        return []
    table = ReportTable(
        "privacy",
        "Privacy",
        ["Method", "ε", "δ", "Noise multiplier", "Clip", "Protects"],
        list(map(_row, private)),
        [" ".join([*(_MEANINGS[unit] for unit in _by_unit(private)), "ε is rounded up."])],
    )
    return [table]


def privacy_images(methods: Sequence[Method], metric: Metric) -> list[Image]:
    """Returns the figure of the score against ε, or an empty list unless every ε is finite."""
    if not all(_is_private(method) and _epsilon(method) < math.inf for method in methods):
        return []
    caption = "Each run's score in each round, against the ε that it had spent by then."
    figure = plot(methods, metric, _spent, "ε (not private)" if _reasons(methods) else "ε")
    return [render_image("epsilon", "By privacy spent", caption, figure)]


def privacy_cautions(methods: Sequence[Method]) -> list[str]:
    if not (private := list(filter(_is_private, methods))):
        return []
    cautions = []
    for reason in _reasons(private):
        names = ", ".join(dict.fromkeys(m.name for m in private if reason in _reasons([m])))
        cautions.append(f"The ε of {names} is no guarantee. Such a run is not private: {reason}.")
    # An ε for clients and an ε for examples promise different things, so they are never added.
    for unit, real in (units := _by_unit([m for m in private if not _reasons([m])])).items():
        whose = "run's" if len(real) == len(methods) else "private run's"
        largest = _rounded_up(max(map(_epsilon, real)))
        if len(units) > 1:
            cautions.append(f"Among the runs that protect each {unit}, no ε is above {largest}.")
        else:
            cautions.append(f"No {whose} ε is above {largest}. It protects each {unit}.")
        if (count := sum(len(method.runs) for method in real)) > 1:
            total = _rounded_up(sum(_epsilon(method) * len(method.runs) for method in real))
            cautions[-1] += (
                f" Releasing all {count} runs spends at most {total}, and the sum of their δ."
            )
    if len(private) < len(methods):
        cautions.append(
            "This report is not private: it also shows runs without privacy, which no ε covers."
        )
    elif not all(run.is_partial for method in private for run in method.runs):
        cautions.append("Keep this report private: ε does not cover its scores, costs or clients.")
    return cautions
