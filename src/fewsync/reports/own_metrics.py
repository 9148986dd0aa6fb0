"""Builds the tables of the user's own metrics.

It is not known whether higher is better, so the tables say only whether a gap is more than noise.
"""

from collections.abc import Sequence
from dataclasses import replace

from fewsync.reports.estimates import Conclusion, summarise
from fewsync.reports.measures import Metric, RunMeasure, final_score
from fewsync.reports.methods import Method
from fewsync.reports.results import gap_cell
from fewsync.reports.runs import StoredRun
from fewsync.reports.tables import Cell, ReportTable, Tone


def own_measures(runs: Sequence[StoredRun]) -> list[RunMeasure]:
    keys = dict.fromkeys(key for run in runs for key in run.history.metrics)
    return [final_score(Metric(key))._replace(title=f"Final {Metric(key).name}") for key in keys]


def unsigned_gap_cell(method: Method, baseline: Method, measure: RunMeasure) -> Cell:
    """Returns the cell of `gap_cell`, with "more than noise" in place of "better" or "worse"."""
    cell = gap_cell(method, baseline, measure)
    if cell.tone not in (Tone.GOOD, Tone.BAD):
        return cell
    side = Conclusion.BETTER if cell.tone is Tone.GOOD else Conclusion.WORSE
    return replace(cell, note=cell.note.replace(side, "more than noise"), tone=Tone.PLAIN)


def own_metric_tables(methods: Sequence[Method], baseline: Method) -> list[ReportTable]:
    if not (measures := own_measures([run for method in methods for run in method.runs])):
        return []
    columns = ["Method", *(measure.title for measure in measures)]
    rows = [[Cell(m.name), *(summarise(m, measure) for measure in measures)] for m in methods]
    gaps = [
        [Cell(m.name), *(unsigned_gap_cell(m, baseline, measure) for measure in measures)]
        for m in methods
        if m is not baseline
    ]
    title = f"Your metrics: difference from {baseline.name}"
    tables = [
        ReportTable("metrics", "Your metrics", columns, rows, ["Mean ± deviation over seeds."]),
        ReportTable("metric-differences", title, columns, gaps, ["Paired 95% intervals."]),
    ]
    return [table for table in tables if table.rows]
