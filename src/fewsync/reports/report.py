"""Builds a report from folders of runs, and writes it to disk."""

import base64
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from fewsync.core.errors import InputError
from fewsync.core.output import OutputFolder
from fewsync.core.settings import checked
from fewsync.core.version import __version__
from fewsync.reports import ablation, results
from fewsync.reports.clients import client_images, client_tables, partition_images
from fewsync.reports.curves import (
    DEFAULT_LINK,
    MAX_FURTHER,
    LinkModel,
    curves,
    further_keys,
    style_of,
)
from fewsync.reports.estimates import summarise
from fewsync.reports.figures import Image
from fewsync.reports.measures import (
    Metric,
    RunMeasure,
    best_score,
    checked_round,
    default_rounds,
    default_targets,
    final_score,
    parse_target,
    rounds_to,
    score_at,
)
from fewsync.reports.methods import (
    Method,
    choose_baseline,
    contenders,
    heading,
    mismatch,
    pool,
    runs_of,
    settings_table,
)
from fewsync.reports.paper import Paper
from fewsync.reports.privacy import privacy_cautions, privacy_images, privacy_tables
from fewsync.reports.runs import Status, StoredRun, read_run
from fewsync.reports.tables import (
    Cell,
    ReportTable,
    one_line,
    to_csv,
    to_latex,
    to_markdown,
    to_text,
)
from fewsync.reports.tuning import tuning_tables
from fewsync.runs.comparison import ComparisonFolder
from fewsync.runs.discovery import find_runs
from fewsync.runs.private import private_folder, whole

_PAGE = "index.html"
_MAX_DRAWN = 24


@dataclass(frozen=True)
class Report:
    """The location and the summary of a report that `write_report` has written.

    Attributes:
        page: This is the path of the HTML page. The page's tables and figures are also saved beside
            it, in `tables/` and `figures/`.
        summary: This gives the main results as plain text.
    """

    page: Path
    summary: str


class Section(NamedTuple):
    title: str
    tables: Sequence[ReportTable] = ()
    images: Sequence[Image] = ()
    folded: Sequence[ReportTable] = ()
    """Tables that stay closed until the reader opens them."""


class Page(NamedTuple):
    title: str
    facts: Sequence[str]
    conclusion: str
    cautions: Sequence[str]
    sections: Sequence[Section]
    colours: Mapping[str, str]
    """The colour of each method that the figures show, by the method's name."""


class _Asked(NamedTuple):
    """What the user asked a report to show."""

    metric: Metric
    targets: Sequence[float | str]
    rounds: Sequence[int]
    baseline: str | None
    cautions: Sequence[str]
    """The sentences that say where the report departs from what was asked."""


def write_report(
    folders: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    out: str | os.PathLike[str] | None = None,
    *,
    targets: Iterable[float | str] = (),
    rounds: Iterable[int] = (),
    link: str | None = None,
    baseline: str | None = None,
    rank_by: str | None = None,
    rank_goal: str | None = None,
) -> Report:
    """Writes a report that compares stored runs, and returns its path and a summary.

    The report is an HTML page, with tables in CSV, Markdown and LaTeX, and figures in PNG and PDF.

    **A method** is a group of runs that have the same label, and the same settings apart from the
    seed. A run's label is its `label` setting, or else its algorithm. A run made from Python is
    labelled by its folder's name without the seed, so `adam-0` and `adam/seed-1` are both `adam`.
    If runs share a label but differ in a setting, the setting is added to their names, as in
    `fedavg (lr=0.01)`. Settings that only affect how a run executes, such as `workers` and
    `device`, are ignored. A repeated run counts once, and tuning trials are not counted. If the
    runs differ in data, partition, model, cohort or length, the report warns you and names no
    method as the best.

    **A comparison's folder** gives only the methods, seeds and combinations that its plan lists. To
    report runs that were dropped from the plan or set aside, name their own folder.

    **References** are the methods `pooled` and `alone`. They get the last rows of the tables, and
    dashed lines at their final scores. They are never the best method or the default baseline, and
    are left out of the comparisons of traffic, time and rounds to a target.

    **The score** is the one that `rank_by` names. By default it is the test accuracy, or the
    clients' mean accuracy if every run has `client_test`. Without an accuracy, the score is the
    corresponding loss. Without test data, it is the validation score, or else the training loss.
    Under early stopping, the final score is that of the model that the run kept. The report of a
    recipe also quotes the results that Hou et al. published, and lists how the runs depart from
    their protocol.

    **Private runs** get a table of their ε and noise, and a figure of the score against ε. They
    also get two pages. The usual page is made only from the runs' shareable files. It is safe to
    share unless it says "not private", which it does if any run was trained without privacy. The
    second page, in a `private/` folder, adds the results that ε does not cover. The returned
    summary describes the second page, and gives its path.

    **Figures** show the best 24 methods. Lines are means over seeds, and bands run from the lowest
    seed to the highest. Up to 12 further numbers in the history get a figure each, such as the
    drift, your `metrics` and what your callbacks record. If a method is asynchronous, the score is
    also drawn against virtual time. If Matplotlib's font lacks the characters of a name, another
    installed font is used. You get a warning if no font has them.

    **Modelled time** estimates how long a run would take if each client had its own network link.
    The model ignores slow clients and congestion at the server, and uses the training time of the
    machine that ran the simulation:

        a round = round trip + ((bytes down + bytes up) / rate + training seconds) / clients

    **Each client's score** is read from the `outcome.json` that the `fewsync` command writes. A
    client is scored on its own test examples if the data set defines the clients, or if the run has
    `client_test`. Otherwise its score is an estimate: the score on each class of the test set,
    weighted by the client's mix of classes.

    Args:
        folders: Each folder is a run, a comparison, or a folder that contains runs or comparisons.
        out: The report is written to this folder. The default is `report` inside the given folder,
            or inside the current folder if you give several. An earlier report there is replaced,
            but nothing is written if a file that you created or edited would be overwritten.
        targets: The report counts the rounds needed to reach each of these accuracies. You may
            write 0.71, 71 or "71%", and a bare 1 means 100%. If the score is not an accuracy, the
            targets are values of that score. The defaults are the recipe's targets, or else the
            scores that the median run reaches in its first quarter and by its end.
        rounds: The report gives the score at each of these rounds. The defaults are the recipe's
            rounds, or else the middle round.
        link: This gives each client's bandwidth and, optionally, its round-trip time, as in
            "100Mbit" or "10 MB/s, 50 ms". A small b means bits, and a capital B means bytes. The
            default is "100 Mbit/s, 20 ms".
        baseline: The other methods are compared with the method that has this label. The default is
            FedAvg, or else the first method.
        rank_by: The methods are ranked by this key of the history, such as "test_loss". For one of
            your `metrics`, its name is enough, so "perplexity" means "test_perplexity".
        rank_goal: This says whether that score should be low ("min") or high ("max"). You can leave
            it out if the name ends in a well-known word, such as loss, error, perplexity, accuracy,
            f1 or auc.

    Raises:
        InputError: If an argument or a run's file cannot be used. Nothing is written in that case.

    Examples:
        >>> import torch, fewsync
        >>> model, clients = torch.nn.Linear(3, 3), [(torch.eye(3), torch.arange(3))] * 4
        >>> for name in ("fedavg", "fedadamom"):
        ...     algorithm, folder = fewsync.algorithm(name), f"runs/{name}"
        ...     _ = fewsync.simulate(model, clients, algorithm, rounds=5, checkpoint=folder)
        >>> fewsync.reports.write_report("runs").page.as_posix()
        'runs/report/index.html'
    """
    several = [folders] if isinstance(folders, str | os.PathLike) else folders
    given = [Path(folder).expanduser() for folder in several]
    network = LinkModel.parse(DEFAULT_LINK if link is None else link)
    checked("rank_goal", rank_goal, Literal["min", "max"] | None)
    if rank_goal is not None and rank_by is None:
        raise InputError("rank_goal needs rank_by, which names the score to rank by.")
    places, targets, rounds = find_runs(given), list(targets), list(rounds)

    def made(reads_private: bool) -> tuple[Page, str]:
        found = [read_run(place, reads_private) for place in places]
        is_scored = any(len(s.rounds) for run in found for s in run.history.scores.values())
        if not is_scored and any(run.is_partial or run.privacy_unit == "example" for run in found):
            return _without_scores(found)
        if not (started := [run for run in found if run.history.rounds]):
            raise InputError("No run has finished a round yet.")
        metric, goals = (
            Metric.shared_by([r for r in started if not r.is_reference] or started),
            targets,
        )
        cautions = []
        if rank_by is not None:
            try:
                metric = Metric.named(rank_by, rank_goal, started)
            except InputError:
                if reads_private or not any(run.is_partial for run in found):
                    raise
                goals = []  # They are values of the score that is missing.
                cautions.append(
                    f"The shareable files cannot rank the methods by {rank_by}, so this page uses "
                    f"the {metric.name}."
                )
        asked = _Asked(metric, goals, rounds, baseline, cautions)
        if len(given) == 1 and ComparisonFolder(given[0]).read_varied():
            return _by_setting(given[0].resolve(), found, asked)
        return _by_method(found, asked, network)

    is_inside = out is None and len(given) == 1
    folder = given[0] / "report" if is_inside else Path(out or "report").expanduser()
    fuller = made(True) if any(whole(place) != place for place in places) else None
    page, summary = made(False)
    OutputFolder(folder, "report").write(_files(page))
    if fuller is None:
        return Report(folder / _PAGE, summary)
    if is_inside and (given[0].resolve() in places or ComparisonFolder(given[0]).is_private):
        hidden = private_folder(given[0]) / "report"
    else:
        hidden = private_folder(folder)
    OutputFolder(hidden, "report").write(_files(fuller[0]))
    return Report(folder / _PAGE, f"{fuller[1]}\n\nPrivate report: {hidden / _PAGE}")


def _without_scores(found: Sequence[StoredRun]) -> tuple[Page, str]:
    """Returns the page and summary for private runs that have no score that may be shared."""
    methods, left_out = pool(found)
    if not methods:
        raise InputError("No run has finished a round yet.")
    settings = settings_table(methods)
    privacy = Section("Privacy", privacy_tables(methods))
    page = Page(
        *heading(methods),
        conclusion="Scores are left out, because ε does not cover them.",
        cautions=[*_cautions(methods), *privacy_cautions(methods), *left_out],
        sections=[privacy, Section("Settings", [settings, results.runs_table(methods, [])])],
        colours={},
    )
    table = to_text(privacy.tables[0].columns, privacy.tables[0].rows)
    return page, "\n".join([table, "", *map(one_line, [page.conclusion, *page.cautions])])


def _by_method(found: Sequence[StoredRun], asked: _Asked, network: LinkModel) -> tuple[Page, str]:
    """Returns the page and summary of the usual report, which has a row for each method."""
    methods, left_out = pool(found)
    baseline, metric = choose_baseline(methods, asked.baseline), asked.metric
    runs = runs_of(contenders(methods))
    methods = results.ranked(methods, metric)
    paper = Paper(methods, metric)
    measures = _measures(runs, metric, paper, asked.targets, asked.rounds)
    tuned, drawn = tuning_tables(runs), _drawn(methods)
    # Clients have only the built-in scores, whatever the methods are ranked by.
    usual = Metric.shared_by(runs)
    differences = [results.differences_table(methods, baseline, measures)] if methods[1:] else []
    sections = [
        Section("Results", [results.results_table(methods, metric, measures), *differences]),
        Section("Your metrics", results.own_metric_tables(methods, baseline, metric)),
        Section("Beside the paper", paper.tables()),
        Section("Curves", images=curves(drawn, metric, network)),
        Section("Privacy", privacy_tables(methods), privacy_images(contenders(drawn), metric)),
        Section(
            "Clients",
            client_tables(methods, usual),
            [*partition_images(contenders(methods)), *client_images(contenders(drawn), usual)],
        ),
        Section("Tuning", tuned.winners, folded=tuned.trials),
        Section(
            "Settings",
            [settings_table(methods)],
            folded=[results.runs_table(methods, measures)],
        ),
    ]
    page = Page(
        *heading(methods),
        conclusion=results.conclusion(methods, metric),
        cautions=[
            *asked.cautions,
            *_cautions(methods),
            *_undrawn(runs, metric),
            *privacy_cautions(methods),
            *tuned.cautions,
            *left_out,
        ],
        sections=[section for section in sections if section.tables or section.images],
        colours={method.name: style_of(method)["color"] for method in drawn},
    )
    return page, _summary(page, methods, baseline, measures)


def _drawn(methods: Sequence[Method]) -> list[Method]:
    """Returns the methods that the figures show: the first few, and the references."""
    return [m for at, m in enumerate(methods) if at < _MAX_DRAWN or m.is_reference]


def _undrawn(runs: Sequence[StoredRun], metric: Metric) -> list[str]:
    keys = ", ".join(further_keys(runs, metric)[MAX_FURTHER:])
    return [f"The history has too many numbers, so these have no figure: {keys}."] if keys else []


def _by_setting(path: Path, found: Sequence[StoredRun], asked: _Asked) -> tuple[Page, str]:
    """Returns the page and summary of a comparison with `vary`, with a column for each setting."""
    metric, begun, cautions = asked.metric, [], list(asked.cautions)
    for setting in ComparisonFolder(path).read_varied():
        own = [run for run in found if run.folder.is_relative_to(path / setting.folder)]
        methods, left_out = pool(own) if own else ([], ["There is no run yet."])
        if methods:
            begun.append((setting, results.ranked(methods, metric)))
        cautions += [f"{setting.folder}: {each}" for each in _cautions(methods) + left_out]
    if not begun:
        raise InputError("No run has finished a round yet.")
    listed = ablation.in_order(methods for _, methods in begun)
    name, columns = choose_baseline(listed, asked.baseline).name, []
    for setting, methods in begun:
        baseline = next((method for method in methods if method.name == name), Method(name, []))
        columns.append(ablation.SettingResults(setting, methods, baseline))
    measures = [rounds_to(metric, parse_target(target, metric)) for target in asked.targets]
    measures += [score_at(metric, checked_round(number)) for number in asked.rounds]
    methods = [method for column in columns for method in column.methods]
    drawn, tuned = _drawn(listed), tuning_tables(found)
    cautions += _undrawn(runs_of(contenders(methods)), metric)
    tables = ablation.tables(columns, metric, measures)
    verdicts = [[Cell(c.title), Cell(results.conclusion(c.methods, metric))] for c in columns]
    more = "For a setting's traffic, clients and runs, report its own folder."
    tables.append(ReportTable("verdicts", "Verdicts", ["Setting", "Verdict"], verdicts, [more], 2))
    sections = [
        Section("By setting", tables, ablation.images(columns, drawn, metric)),
        Section("Curves", images=ablation.curve_images(columns, drawn, metric)),
        Section("Tuning", tuned.winners, folded=tuned.trials),
    ]
    page = Page(
        f"Methods by {', '.join(columns[0].setting.values)}",
        heading(methods)[1],
        conclusion=f"The final {metric.name} of each method, in {len(columns)} settings.",
        cautions=[*cautions, *privacy_cautions(methods), *tuned.cautions],
        sections=[section for section in sections if section.tables or section.images],
        colours={method.name: style_of(method)["color"] for method in drawn},
    )
    lines = [*(f"{setting}: {verdict}" for setting, verdict in verdicts), *page.cautions]
    table = to_text(tables[0].columns, tables[0].rows)
    return page, "\n".join([tables[0].title, table, "", *map(one_line, lines)])


def _measures(
    runs: Sequence[StoredRun],
    metric: Metric,
    paper: Paper,
    targets: Iterable[float | str],
    rounds: Iterable[int],
) -> list[RunMeasure]:
    longest = max(run.history.rounds for run in runs)
    goals = (
        [parse_target(target, metric) for target in targets]
        or paper.points("rounds_to")
        or default_targets(runs, metric)
    )
    stops = (
        [checked_round(number) for number in rounds]
        or [int(number) for number in paper.points("accuracy_at") if number <= longest]
        or default_rounds(runs, metric)
    )
    return [
        *(rounds_to(metric, goal) for goal in sorted(set(goals), reverse=metric.sign < 0)),
        *(score_at(metric, stop) for stop in sorted(set(stops))),
        best_score(metric),
        final_score(metric),
    ]


def _cautions(methods: Sequence[Method]) -> list[str]:
    cautions = [sentence] if (sentence := mismatch(methods)) else []
    warned = ((method.name, run.caution) for method in methods for run in method.runs)
    cautions += [f"For {name}, {caution}." for name, caution in dict.fromkeys(warned) if caution]
    for status in (Status.DIVERGED, Status.UNFINISHED):
        counts = {method: sum(run.status is status for run in method.runs) for method in methods}
        if named := [
            f"{m.name} ({count} of {len(m.runs)})" for m, count in counts.items() if count
        ]:
            cautions.append(f"{status.capitalize()} runs: {', '.join(named)}.")
    if len(methods) > _MAX_DRAWN:
        cautions.append(f"The figures show only {_MAX_DRAWN} methods. The tables have all.")
    return cautions


def _to_html(page: Page) -> str:
    """Returns the report as one HTML page, which needs no other file and runs no script."""
    environment = Environment(
        loader=PackageLoader("fewsync.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    return environment.get_template("page.html").render(page=page, version=__version__)


def _files(page: Page) -> dict[str, bytes]:
    texts = {_PAGE: _to_html(page)}
    images: dict[str, bytes] = {}
    for section in page.sections:
        for table in (*section.tables, *section.folded):
            for suffix, form in {"csv": to_csv, "md": to_markdown, "tex": to_latex}.items():
                texts[f"tables/{table.name}.{suffix}"] = form(table)
        for image in section.images:
            images |= {f"figures/{name}": content for name, content in image.files.items()}
    return {name: text.encode(errors="replace") for name, text in texts.items()} | images


def _summary(
    page: Page, methods: Sequence[Method], baseline: Method, measures: Sequence[RunMeasure]
) -> str:
    """Returns the text for a terminal: the hardest target met, the final score and its gap."""
    final, goals = measures[-1], [measure for measure in measures if measure.counts_rounds]
    met = [goal for goal in goals if any(summarise(method, goal).numbers for method in methods)]
    kept = [*(met[-1:] or goals[:1]), final]
    columns = ["Method", "Seeds", *(measure.title for measure in kept)]
    rows = [
        [results.name_cell(m), Cell(str(len(m.runs))), *(summarise(m, k) for k in kept)]
        for m in methods
    ]
    if methods[1:]:
        columns.append(f"Against {baseline.name}")
        for method, row in zip(methods, rows, strict=True):
            row.append(
                Cell("") if method is baseline else results.gap_cell(method, baseline, final)
            )
    sentences = map(one_line, [page.conclusion, *page.cautions])
    return "\n".join([to_text(columns, rows), "", *sentences])
