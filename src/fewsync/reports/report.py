"""From folders of runs to a report on disk."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fewsync.core.errors import InputError
from fewsync.core.figures import line_style
from fewsync.core.output import OutputFolder
from fewsync.reports import ablation, choices, inventory, results
from fewsync.reports.clients import client_pictures, client_tables
from fewsync.reports.comparability import mismatch
from fewsync.reports.curves import curves
from fewsync.reports.estimates import summarise
from fewsync.reports.link import DEFAULT_LINK, LinkModel
from fewsync.reports.measures import (
    Metric,
    RunMeasure,
    best_score,
    final_score,
    rounds_to,
    score_at,
)
from fewsync.reports.methods import Method, pool
from fewsync.reports.own_metrics import own_metric_tables
from fewsync.reports.page import Page, Section, to_html
from fewsync.reports.paper import Paper
from fewsync.reports.partition import partition_pictures
from fewsync.reports.privacy import privacy_cautions, privacy_section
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
_MOST_DRAWN = 24


@dataclass(frozen=True)
class Report:
    """What `write_report` returns.

    Attributes:
        page: The HTML page. Its tables and figures lie beside it as files too.
        summary: The main results, as plain text.
    """

    page: Path
    summary: str


def write_report(
    folders: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    out: str | os.PathLike[str] | None = None,
    *,
    targets: Iterable[float | str] = (),
    rounds: Iterable[int] = (),
    link: str | None = None,
    baseline: str | None = None,
) -> Report:
    """Write an HTML page, tables in CSV, Markdown and LaTeX, and figures in PNG and PDF.

    **A method** is the runs with one label and the same settings but for the seed. The label is the
    `label` setting, or else the algorithm. A run made from Python takes its folder's name without
    the seed, so `adam-0` and `adam/seed-1` are both `adam`. Runs that share a label but differ in a
    setting are named by it, as `fedavg (lr=0.01)`; `workers`, `device` and the like do not count.
    A repeated run counts once, and a tuning trial never. If the runs differ in data, partition,
    model, cohort or length, a warning says so and no method is named the best.

    **The score** is the test accuracy or, if every run has `client_test`, the clients' mean.
    Failing that it is the loss, then the validation set's, then the training loss. Under early
    stopping, the final model is the one that the run kept. Private runs get a table of their ε and
    noise, and a figure of the score against ε. A recipe's report quotes the figures of Hou et al.,
    and lists how the runs depart from their protocol.

    **Private runs** get two pages. The usual one is made from their shared files alone, and so is
    safe to share, unless it says "not private", as it does if any run has no privacy. A second one,
    in a `private/` folder, also has what ε does not cover. The summary is of the second page, and
    names it.

    **Figures** show the best 24 methods. Lines are means over seeds, and bands run from the lowest
    seed to the highest. A name in a script that Matplotlib's font lacks is drawn in an installed
    font that has it, or else a warning says that none has.

    **Modelled time** gives each client its own link. It leaves out slow clients and a full link at
    the server, and the training time is that of the machine that ran the simulation:

        a round = round trip + ((bytes down + bytes up) / rate + training seconds) / clients

    **Each client's score** comes from the `outcome.json` of a run from the command. A natural
    client, or any under `client_test`, is scored on its own test examples. Any other gets the score
    on each class of the test set, weighted by its own mix of classes.

    Args:
        folders: Each a run, a comparison, or a folder that holds some.
        out: By default `report` inside the folder if there is one, or else in the current one. An
            earlier report there is replaced. A file of yours, or one that you edited, stops it.
        targets: Accuracies to count the rounds to, as 0.71, 71 or "71%"; a bare 1 is 100%. For runs
            that have no accuracy, losses. By default a recipe's, or else what the median run passes
            in its first quarter and by its end.
        rounds: Rounds to give the score at. By default a recipe's, or else the middle one.
        link: Each client's rate and perhaps round-trip time, such as "100Mbit" or "10 MB/s, 50 ms".
            b is bits and B is bytes. By default "100 Mbit/s, 20 ms".
        baseline: The method that the others are set against. By default FedAvg, or else the first.

    Raises:
        InputError: If an argument or a run's file cannot be used. Nothing is written then.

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
    places, targets, rounds = find_runs(given), list(targets), list(rounds)

    def made(reads_private: bool) -> tuple[Page, str]:
        found = [read_run(place, reads_private) for place in places]
        is_scored = any(len(s.rounds) for run in found for s in run.history.scores.values())
        if not is_scored and any(run.is_partial for run in found):
            return _without_scores(found)
        if len(given) == 1 and ComparisonFolder(given[0]).read_varied():
            return _by_setting(given[0].resolve(), found, targets, rounds, baseline)
        return _by_method(found, targets, rounds, network, baseline)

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
    """The report of private runs whose every score comes from the clients' own data."""
    methods, left_out = pool(found)
    if not methods:
        raise InputError("No run has finished a round yet.")
    metric, settings = Metric.shared_by(found), inventory.settings_table(methods)
    privacy = privacy_section(methods, [], metric)
    page = Page(
        *inventory.heading(methods),
        conclusion="Scores are left out, because ε does not cover them.",
        cautions=[*_cautions(methods), *privacy_cautions(methods), *left_out],
        sections=[privacy, Section("Settings", [settings, inventory.runs_table(methods, [])])],
        colours={},
    )
    table = to_text(privacy.tables[0].columns, privacy.tables[0].rows)
    return page, "\n".join([table, "", *map(one_line, [page.conclusion, *page.cautions])])


def _by_method(
    found: Sequence[StoredRun],
    targets: Iterable[float | str],
    rounds: Iterable[int],
    network: LinkModel,
    baseline: str | None,
) -> tuple[Page, str]:
    methods, left_out = pool(found)
    if not methods:
        raise InputError("No run has finished a round yet.")
    reference = choices.choose_baseline(methods, baseline)
    runs = [run for method in methods for run in method.runs]
    metric = Metric.shared_by(runs)
    methods = results.ranked(methods, metric)
    paper = Paper(methods, metric)
    measures = _measures(runs, metric, paper, targets, rounds)
    tuned, drawn = tuning_tables(runs), methods[:_MOST_DRAWN]
    differences = [results.differences_table(methods, reference, measures)] if methods[1:] else []
    sections = [
        Section("Results", [results.results_table(methods, metric, measures), *differences]),
        Section("Your metrics", own_metric_tables(methods, reference)),
        Section("Beside the paper", paper.tables()),
        Section("Curves", pictures=curves(drawn, metric, network)),
        privacy_section(methods, drawn, metric),
        Section(
            "Clients",
            client_tables(methods, metric),
            [*partition_pictures(methods), *client_pictures(drawn, metric)],
        ),
        Section("Tuning", tuned.winners, folded=tuned.trials),
        Section(
            "Settings",
            [inventory.settings_table(methods)],
            folded=[inventory.runs_table(methods, measures)],
        ),
    ]
    page = Page(
        *inventory.heading(methods),
        conclusion=results.conclusion(methods, metric),
        cautions=[
            *_cautions(methods),
            *privacy_cautions(methods),
            *tuned.cautions,
            *left_out,
        ],
        sections=[section for section in sections if section.tables or section.pictures],
        colours={method.name: line_style(index)["color"] for index, method in enumerate(drawn)},
    )
    return page, _summary(page, methods, reference, measures)


def _by_setting(
    path: Path,
    found: Sequence[StoredRun],
    targets: Iterable[float | str],
    rounds: Iterable[int],
    baseline: str | None,
) -> tuple[Page, str]:
    metric, columns, cautions = Metric.shared_by(found), [], []
    for setting in ComparisonFolder(path).read_varied():
        own = [run for run in found if run.folder.is_relative_to(path / setting.folder)]
        methods, left_out = pool(own) if own else ([], ["There is no run yet."])
        if methods:
            reference = choices.choose_baseline(methods, baseline)
            baseline = reference.name
            columns.append(
                ablation.SettingResults(setting, results.ranked(methods, metric), reference)
            )
        cautions += [f"{setting.folder}: {each}" for each in _cautions(methods) + left_out]
    if not columns:
        raise InputError("No run has finished a round yet.")
    asked = [rounds_to(metric, choices.parse_target(target, metric)) for target in targets]
    asked += [score_at(metric, choices.checked_round(number)) for number in rounds]
    methods = [method for column in columns for method in column.methods]
    names, tuned = ablation.names_in(columns)[:_MOST_DRAWN], tuning_tables(found)
    tables = ablation.tables(columns, metric, asked)
    verdicts = [[Cell(c.title), Cell(results.conclusion(c.methods, metric))] for c in columns]
    more = "For a setting's curves, clients and runs, report its own folder."
    tables.append(ReportTable("verdicts", "Verdicts", ["Setting", "Verdict"], verdicts, [more], 2))
    sections = [
        Section("By setting", tables, ablation.pictures(columns, names, metric)),
        Section("Tuning", tuned.winners, folded=tuned.trials),
    ]
    page = Page(
        f"Methods by {', '.join(columns[0].setting.values)}",
        inventory.heading(methods)[1],
        conclusion=f"The final {metric.name} of each method, in {len(columns)} settings.",
        cautions=[*cautions, *privacy_cautions(methods), *tuned.cautions],
        sections=[section for section in sections if section.tables],
        colours={name: line_style(index)["color"] for index, name in enumerate(names)},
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
        [choices.parse_target(target, metric) for target in targets]
        or paper.points("rounds_to")
        or choices.default_targets(runs, metric)
    )
    stops = (
        [choices.checked_round(number) for number in rounds]
        or [int(number) for number in paper.points("accuracy_at") if number <= longest]
        or choices.default_rounds(runs, metric)
    )
    return [
        *(rounds_to(metric, goal) for goal in sorted(set(goals), reverse=metric.sign < 0)),
        *(score_at(metric, stop) for stop in sorted(set(stops))),
        best_score(metric),
        final_score(metric),
    ]


def _cautions(methods: Sequence[Method]) -> list[str]:
    cautions = [sentence] if (sentence := mismatch(methods)) else []
    doubted = ((method.name, run.caution) for method in methods for run in method.runs)
    cautions += [f"For {name}, {caution}." for name, caution in dict.fromkeys(doubted) if caution]
    for status in (Status.DIVERGED, Status.UNFINISHED):
        counts = {method: sum(run.status is status for run in method.runs) for method in methods}
        if named := [
            f"{m.name} ({count} of {len(m.runs)})" for m, count in counts.items() if count
        ]:
            cautions.append(f"{status.capitalize()} runs: {', '.join(named)}.")
    if len(methods) > _MOST_DRAWN:
        cautions.append(f"The figures show the best {_MOST_DRAWN} methods. The tables have all.")
    return cautions


def _files(page: Page) -> dict[str, bytes]:
    texts = {_PAGE: to_html(page)}
    images: dict[str, bytes] = {}
    for section in page.sections:
        for table in (*section.tables, *section.folded):
            for suffix, form in {"csv": to_csv, "md": to_markdown, "tex": to_latex}.items():
                texts[f"tables/{table.name}.{suffix}"] = form(table)
        for picture in section.pictures:
            images[f"figures/{picture.name}.png"] = picture.png
            images[f"figures/{picture.name}.pdf"] = picture.pdf
    return {name: text.encode(errors="replace") for name, text in texts.items()} | images


def _summary(
    page: Page, methods: Sequence[Method], baseline: Method, measures: Sequence[RunMeasure]
) -> str:
    """Few enough columns for a terminal: the hardest target met, the final score and its gap."""
    final, goals = measures[-1], [measure for measure in measures if measure.counts_rounds]
    met = [goal for goal in goals if any(summarise(method, goal).numbers for method in methods)]
    kept = [*(met[-1:] or goals[:1]), final]
    columns = ["Method", "Seeds", *(measure.title for measure in kept)]
    rows = [
        [Cell(m.name), Cell(str(len(m.runs))), *(summarise(m, k) for k in kept)] for m in methods
    ]
    if methods[1:]:
        columns.append(f"Against {baseline.name}")
        for method, row in zip(methods, rows, strict=True):
            row.append(
                Cell("") if method is baseline else results.gap_cell(method, baseline, final)
            )
    sentences = map(one_line, [page.conclusion, *page.cautions])
    return "\n".join([to_text(columns, rows), "", *sentences])
