"""Tabulates the scores by method and by run, compares the methods, and states the conclusion.

For a user's own metrics, it is not known whether higher is better, so their tables say only whether
a gap is more than noise.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fewsync.reports.estimates import Conclusion, Gap, paired_gap, shown, summarise
from fewsync.reports.measures import Metric, RunMeasure, final_score
from fewsync.reports.methods import Method, contenders, mismatch, runs_of, short_paths
from fewsync.reports.runs import SCORES, Status, StoredRun, read_run
from fewsync.reports.tables import Cell, ReportTable, Tone

if TYPE_CHECKING:
    import pandas as pd

_TONES = {Conclusion.BETTER: Tone.GOOD, Conclusion.WORSE: Tone.BAD}


def ranked(methods: Sequence[Method], metric: Metric) -> list[Method]:
    """Sorts the methods by final score, best first.

    Methods with a diverged run come after the others, and references come last.
    """

    def rank(method: Method) -> tuple[bool, bool, float]:
        mean = summarise(method, final_score(metric)).numbers.get("mean")
        diverged = any(run.diverged for run in method.runs)
        return method.is_reference, diverged, math.inf if mean is None else -metric.sign * mean

    return sorted(methods, key=rank)


def name_cell(method: Method) -> Cell:
    if method.is_reference:
        return Cell(method.name, "reference", Tone.QUOTED)
    return Cell(method.name)


def seeds_cell(method: Method) -> Cell:
    counts = Counter(run.status for run in method.runs if run.status is not Status.FINISHED)
    note = ", ".join(f"{count} {status}" for status, count in counts.items())
    return Cell(str(len(method.runs)), note, Tone.BAD if counts[Status.DIVERGED] else Tone.PLAIN)


def _rounds_cell(method: Method) -> Cell:
    lengths = [run.history.rounds for run in method.runs]
    return Cell(" to ".join(map(str, sorted({min(lengths), max(lengths)}))))


def summary_rows(methods: Sequence[Method], measures: Sequence[RunMeasure]) -> list[list[Cell]]:
    """Returns a row of cells for each method, and marks the best cell in each column.

    Only a cell that covers all of its method's seeds can be the best, and never a reference's.
    """
    rows = [[summarise(method, measure) for measure in measures] for method in methods]
    competing = [row for row, method in zip(rows, methods, strict=True) if not method.is_reference]
    for index, measure in enumerate(measures):
        whole = [row for row in competing if row[index].tone is Tone.PLAIN]
        scores = [measure.sign * row[index].numbers["mean"] for row in whole]
        best = max(scores, default=0)
        for row, score in zip(whole, scores, strict=True):
            if score == best and scores.count(best) < len(competing):
                row[index] = replace(row[index], tone=Tone.BEST)
    return rows


def results_table(
    methods: Sequence[Method], metric: Metric, measures: Sequence[RunMeasure]
) -> ReportTable:
    runs = runs_of(methods)
    cells = summary_rows(methods, measures)
    notes = ["Mean ± sample standard deviation over seeds. Bold is the best mean, noise or not."]
    if any(cell.text.endswith("+") for row in cells for cell in row):
        notes.append("N+ means that no seed reached the target in N rounds.")
    if any(cell.note.endswith("reached") for row in cells for cell in row):
        notes.append("Where only some seeds reached a target, the mean of all can only be bounded.")
    if any(method.is_reference for method in methods):
        notes.append("A reference trains without federation, and is not ranked.")
    if any(run.diverged for run in runs):
        notes.append("A run that diverged has no final value. What it reached before still counts.")
    if any(run.status is Status.UNFINISHED for run in runs):
        notes.append("The last two columns use unfinished runs only where no seed has finished.")
    if any(run.settings.get("patience") for run in runs):
        notes.append("Under early stopping, the final model is that of the lowest validation loss.")
    if (intervals := sorted({run.settings.get("eval_every", 1) for run in runs})) != [1]:
        every = " or ".join(map(str, intervals))
        notes.append(f"Runs were evaluated every {every} rounds, and only those rounds count.")
    return ReportTable(
        "results",
        metric.name.capitalize(),
        ["Method", "Seeds", "Rounds run", *(measure.title for measure in measures)],
        [
            [name_cell(method), seeds_cell(method), _rounds_cell(method), *row]
            for method, row in zip(methods, cells, strict=True)
        ],
        notes,
    )


def _gap_text(gap: Gap, measure: RunMeasure) -> str:
    digits = "+" + measure.digits.replace("4g", "2g")
    bounds = ", ".join(shown(bound, digits) for bound in gap.interval or ())
    return shown(gap.mean, digits) + (f" [{bounds}]" if bounds else "")


def gap_cell(method: Method, baseline: Method, measure: RunMeasure) -> Cell:
    """Returns a cell with the paired difference from `baseline`, its interval and the verdict."""
    gap = paired_gap(method, baseline, measure)
    if not gap.differences:
        return Cell(gap.conclusion, gap.reason, Tone.FAINT)
    count = len(gap.differences)
    numbers = {"difference": gap.mean, "n": count}
    numbers |= zip(("low", "high"), gap.interval or (), strict=False)
    if mismatch([method, baseline], in_length=measure.depends_on_length):
        return Cell(_gap_text(gap, measure), "not comparable", Tone.CAUTION, numbers)
    note = f"{gap.conclusion}, in {count} pairs" if 1 < count < len(method.runs) else gap.conclusion
    return Cell(_gap_text(gap, measure), note, _TONES.get(gap.conclusion, Tone.PLAIN), numbers)


def differences_table(
    methods: Sequence[Method], baseline: Method, measures: Sequence[RunMeasure]
) -> ReportTable:
    return ReportTable(
        "differences",
        f"Difference from {baseline.name}",
        ["Method", *(measure.title.replace("(%)", "(points)") for measure in measures)],
        [
            [name_cell(method), *(gap_cell(method, baseline, measure) for measure in measures)]
            for method in methods
            if method is not baseline
        ],
        [
            "The mean difference between runs of the same seed, with its 95% Student's t interval. "
            "A gap is within noise if the interval holds zero: that does not show the methods to "
            "be equal.",
            "The intervals cover the seeds, not the choice of test examples. They are not widened "
            "for their number, so about one in twenty true ties will look like a gap.",
        ],
    )


def conclusion(methods: Sequence[Method], metric: Metric) -> str:
    """Returns a statement of which method leads, and whether its lead is more than noise.

    `methods` must be ranked with the best first. A reference never leads.
    """
    methods = contenders(methods)
    final, leader = final_score(metric), methods[0]
    if leader.is_reference and methods[1:]:
        return "No method is named the best, because all of these are references."
    cell, unit = summarise(leader, final), "%" if metric.is_accuracy else ""
    if any(run.diverged for run in leader.runs):
        return "Every method diverged in some seed." if methods[1:] else "Training diverged."
    if not cell.numbers and any(run.is_partial for run in leader.runs):
        return "Scores are withheld, because ε does not cover them. The private report has them."
    if not cell.numbers:
        return "No run has been evaluated yet."
    value = f"{cell.text}{unit}" + (f" ({cell.note})" if cell.note else "")
    if len(methods) == 1:
        return f"The final {metric.name} of {leader.name} is {value}."
    if mismatch(methods):
        return "No method is named the best, because more than the method differs between the runs."
    lead = f"Best final {metric.name}: {leader.name}, at {value}."
    gap = paired_gap(leader, methods[1], final)
    if gap.conclusion is Conclusion.ONE_SEED:
        return f"{lead} With one seed, its lead over {methods[1].name} cannot be told from noise."
    if gap.interval is None:
        reason = gap.reason or gap.conclusion
        return f"{lead} There is no verdict on its lead over {methods[1].name} ({reason})."
    conclusion = "within noise" if gap.conclusion is Conclusion.NOISE else "more than noise"
    size = _gap_text(gap, final) + (" points" if unit else "")
    return f"{lead} Its gap to the next, {methods[1].name}, is {conclusion}: {size}."


def runs_table(methods: Sequence[Method], measures: Sequence[RunMeasure]) -> ReportTable:
    short = short_paths(run.folder for run in runs_of(methods))

    def row(name: str, run: StoredRun) -> list[Cell]:
        cells = [summarise(Method(name, [run]), measure) for measure in measures]
        return [
            Cell(name),
            Cell(short(run.folder)),
            Cell(run.status, tone=Tone.BAD if run.diverged else Tone.PLAIN),
            Cell(str(run.seed)),
            Cell(str(run.history.rounds)),
            *(
                Cell(c.text, c.note, c.tone, {"value": c.numbers["mean"]} if c.numbers else {})
                for c in cells
            ),
        ]

    return ReportTable(
        "runs",
        "Each run",
        ["Method", "Folder", "Status", "Seed", "Rounds run", *(m.title for m in measures)],
        [row(method.name, run) for method in methods for run in method.runs],
        text_columns=3,
    )


def own_measures(runs: Sequence[StoredRun], ranked_by: Metric) -> list[RunMeasure]:
    """Returns the final values of the scores that the main table does not show.

    These are the user's own metrics, and the usual score if the methods are ranked by another.
    """
    own = (key for run in runs for key in run.history.metrics)
    keys = [
        key for key in dict.fromkeys([Metric.shared_by(runs).key, *own]) if key != ranked_by.key
    ]
    return [final_score(m)._replace(title=m.titled(f"Final {m.name}")) for m in map(Metric, keys)]


def unsigned_gap_cell(method: Method, baseline: Method, measure: RunMeasure) -> Cell:
    """Returns the cell of `gap_cell`, with "more than noise" in place of "better" or "worse"."""
    cell = gap_cell(method, baseline, measure)
    if cell.tone not in (Tone.GOOD, Tone.BAD):
        return cell
    side = Conclusion.BETTER if cell.tone is Tone.GOOD else Conclusion.WORSE
    return replace(cell, note=cell.note.replace(side, "more than noise"), tone=Tone.PLAIN)


def own_metric_tables(
    methods: Sequence[Method], baseline: Method, ranked_by: Metric
) -> list[ReportTable]:
    if not (measures := own_measures(runs_of(contenders(methods)), ranked_by)):
        return []
    columns = ["Method", *(measure.title for measure in measures)]
    rows = [[name_cell(m), *(summarise(m, measure) for measure in measures)] for m in methods]
    gaps = [
        [name_cell(m), *(unsigned_gap_cell(m, baseline, measure) for measure in measures)]
        for m in methods
        if m is not baseline
    ]
    title = f"Your metrics: difference from {baseline.name}"
    tables = [
        ReportTable("metrics", "Your metrics", columns, rows, ["Mean ± deviation over seeds."]),
        ReportTable("metric-differences", title, columns, gaps, ["Paired 95% intervals."]),
    ]
    return [table for table in tables if table.rows]


def _final(run: StoredRun, key: str) -> float:
    value = run.last_kept(key)
    return math.nan if run.diverged or value is None else value


def score_frame(rows: Iterable[tuple[str, Mapping[str, Any], Sequence[Path]]]) -> "pd.DataFrame":
    """Returns a row of final scores for each (label, setting, run folders) triple in `rows`."""
    import pandas as pd  # It is slow to import, and nothing else in a report needs it.

    records = []
    for label, setting, folders in rows:
        runs = list(map(read_run, folders))
        # pandas would take None for a missing value, and leave it out of groups.
        record = {"method": label} | {k: "none" if v is None else v for k, v in setting.items()}
        for key in dict.fromkeys([*SCORES, *(key for run in runs for key in run.history.metrics)]):
            if any(len(run.history.series(key).rounds) for run in runs):
                values = pd.Series([_final(run, key) for run in runs])
                record |= {key: values.mean(skipna=False), f"{key}_std": values.std(skipna=False)}
        records.append(record | {"seeds": len(runs), "diverged": sum(r.diverged for r in runs)})
    return pd.DataFrame(records)
