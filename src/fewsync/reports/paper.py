"""Sets a recipe's measured results beside those that its paper published."""

from collections import defaultdict
from collections.abc import Sequence

from fewsync.experiments.recipes import PublishedFigure, departures, published
from fewsync.reports.estimates import summarise
from fewsync.reports.measures import Metric, RunMeasure, best_score, rounds_to, score_at
from fewsync.reports.methods import Method
from fewsync.reports.tables import Cell, ReportTable, Tone

_METRIC = Metric("test_accuracy")


def _measure(kind: str, at: float) -> RunMeasure:
    if kind == "rounds_to":
        return rounds_to(_METRIC, at)
    return score_at(_METRIC, int(at)) if kind == "accuracy_at" else best_score(_METRIC)


def _column(figure: PublishedFigure) -> tuple[str, float]:
    scale = _METRIC.scale if figure.measure == "rounds_to" else 1
    return figure.measure, round(scale * (figure.at or 0), 10)


class Paper:
    """The published results for the recipes that `methods` ran."""

    def __init__(self, methods: Sequence[Method], metric: Metric) -> None:
        self._methods: dict[str, list[Method]] = defaultdict(list)
        for method in methods:
            if metric == _METRIC and "recipe" in method.settings:
                self._methods[str(method.settings["recipe"])].append(method)
        self._figures = {recipe: published(recipe) for recipe in self._methods}

    def points(self, kind: str) -> list[float]:
        """Returns the paper's targets in percent ("rounds_to"), or its rounds ("accuracy_at")."""
        columns = (_column(figure) for each in self._figures.values() for figure in each)
        return sorted({at for measure, at in columns if measure == kind})

    def tables(self) -> list[ReportTable]:
        labels = {recipe: {f.label for f in figures} for recipe, figures in self._figures.items()}
        recipes = [r for r in labels if any(m.label in labels[r] for m in self._methods[r])]
        return [
            self._table(recipe, f"published-{number}" if recipes[1:] else "published")
            for number, recipe in enumerate(recipes, 1)
        ]

    def _table(self, recipe: str, name: str) -> ReportTable:
        figures, methods = self._figures[recipe], self._methods[recipe]
        measures = {column: _measure(*column) for column in map(_column, figures)}
        rows = []
        for method in methods:
            measured = (summarise(method, measure) for measure in measures.values())
            rows.append([Cell(method.name), Cell("measured"), *measured])
            own = [figure for figure in figures if figure.label == method.label]
            for table in dict.fromkeys(figure.table for figure in own):
                values = {_column(figure): figure.value for figure in own if figure.table == table}
                source = f"published, Table {table}" if table else "published"
                texts = [source, *(values.get(c, "") for c in measures)]
                rows.append([Cell(text, tone=Tone.QUOTED) for text in (method.name, *texts)])
        return ReportTable(
            name,
            f"Measured and published: {recipe}",
            ["Method", "Source", *(measure.title for measure in measures.values())],
            rows,
            [
                "Published rows are quoted from Hou et al., and were not measured here.",
                *_departures(recipe, methods),
            ],
            text_columns=2,
        )


def _departures(recipe: str, methods: Sequence[Method]) -> list[str]:
    concerns: dict[str, list[str]] = defaultdict(list)
    for method in methods:
        for sentence in departures(recipe, method.runs[0].config):
            concerns[sentence].append(method.name)
    sentences = [
        sentence if len(names) == len(methods) else f"For {', '.join(names)}: {sentence}"
        for sentence, names in concerns.items()
    ]
    return [f"How these runs depart from the paper: {' '.join(sentences)}"] if sentences else []
