"""Builds the heading, and the tables that list the settings and each run's results."""

from collections.abc import Sequence
from typing import Any

from fewsync.reports.estimates import summarise
from fewsync.reports.measures import RunMeasure
from fewsync.reports.methods import Method, assignments, differing, short_paths, written
from fewsync.reports.runs import StoredRun
from fewsync.reports.tables import Cell, ReportTable, Tone


def _shared(methods: Sequence[Method]) -> dict[str, Any]:
    apart = {*differing([method.settings for method in methods]), "the model's structure"}
    return {name: value for name, value in methods[0].settings.items() if name not in apart}


def heading(methods: Sequence[Method]) -> tuple[str, list[str]]:
    """Returns the report's title, and a phrase for each main setting that all methods share."""
    shared = _shared(methods)
    title = methods[0].name if len(methods) == 1 else f"{len(methods)} methods"
    if data := shared.get("dataset") or shared.get("data"):
        title += f" on {data}"
    if shared.get("partition") != "dirichlet":
        shared.pop("dirichlet_alpha", None)
    phrases = {
        "recipe": "recipe {}",
        "model": "model {}",
        "clients": "{} clients",
        "client_column": "clients by {}",
        "clients_per_round": "{} a round",
        "dirichlet_alpha": "Dirichlet α {}",
        "local_epochs": "local epochs {}",
        "local_steps": "local steps {}",
        "batch_size": "batch {}",
    }
    return title, [text.format(written(shared[n])) for n, text in phrases.items() if n in shared]


def settings_table(methods: Sequence[Method]) -> ReportTable:
    apart = differing([method.settings for method in methods])
    own = [{n: m.settings[n] for n in apart if n in m.settings} for m in methods]
    rows = [[Cell(m.name), Cell(assignments(each))] for m, each in zip(methods, own, strict=True)]
    shared = [Cell("All methods"), Cell(assignments(_shared(methods)))]
    rows = [shared, *rows] if apart else [shared]
    return ReportTable("settings", "Settings", ["Method", "Settings"], rows, text_columns=2)


def runs_table(methods: Sequence[Method], measures: Sequence[RunMeasure]) -> ReportTable:
    short = short_paths(run.folder for method in methods for run in method.runs)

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
