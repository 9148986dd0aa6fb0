"""`fewsync.compare`. It imports its parts on first use, as they load pandas and matplotlib."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from torch import nn

from fewsync.core.errors import InputError
from fewsync.core.settings import Count, checked
from fewsync.simulation.options import RoundCount

if TYPE_CHECKING:
    import pandas as pd

_GOALS = {"validation_loss": "min", "validation_accuracy": "max"}


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """What `compare` returns. A notebook shows it as its table.

    Attributes:
        table: A row for each method and setting: `method`, the keys of `vary`, and then the final
            scores. A score is the mean over the seeds, and its `_std` their deviation, which for
            `client_accuracy` is not the history's deviation over clients. It is NaN if a seed
            diverged.
        report: The HTML page. Under `privacy` it leaves out what ε does not cover, and `summary`
            names a second page, in `private/`, that has it all.
        summary: The main results and the verdict, as plain text.
    """

    table: "pd.DataFrame"
    report: Path
    summary: str

    def __repr__(self) -> str:
        return self.summary

    def _repr_html_(self) -> str:
        return self.table.to_html(index=False)


def compare(
    model: nn.Module | Callable[[], nn.Module],
    clients: Sequence[Any] | Callable[..., Sequence[Any]],
    methods: Sequence[Any] | Mapping[str, Any],
    *,
    rounds: int = 100,
    seeds: int | Sequence[int] = 3,
    trials: int | None = None,
    search: Literal["grid", "random"] = "grid",
    tuning_rounds: int | None = None,
    tuning_share: float = 0.1,
    tuning_measure: str = "validation_loss",
    tuning_goal: Literal["min", "max"] | None = None,
    vary: Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    jobs: int | None = None,
    progress: bool = True,
    **options: Any,
) -> Comparison:
    """Tune each method equally, run its winner on every seed, and write a report.

    On one seed, every method gets the same clients, starting weights, cohorts and batches. Trials
    run on the first seed, and are judged by the mean of their last three evaluations on validation
    data. Models, clients and algorithms may be defined in a notebook.

    Args:
        model: A module, which starts every seed alike, or a function of no arguments that is
            called under each seed.
        clients: As for `simulate`, or a function of `seed` and of those keys of `vary` that are
            not options of `simulate`.
        methods: Names and algorithms, or a dict of them by label. An algorithm's own values are its
            first trial. In place of one, give a dict of its "algorithm", of settings to fix, and of
            lists of values to search: ``{"algorithm": mine, "lr": [0.01, 0.1]}``. Beside its
            hyperparameters, a method may set its rate's decay, its compression, batch size, local
            work, aggregator, personal tensors, fine-tuning and privacy's clip. All else, ε and the
            attack included, is the same for every method.
        rounds: Of each final run.
        seeds: A count, or the seeds themselves. At most 1,000.
        trials: For each method, at most 10,000. By default 15, or the size of your grid. With 0,
            nothing is tuned.
        search: "grid" walks from the defaults in steps of √10: further out while the best trial is
            at an edge, then to its neighbours, then in half steps. "random" first draws half of the
            trials, or all of them within your own ranges, as a Latin hypercube.
        tuning_rounds: Of each trial. By default 100, or `rounds` if fewer. Short trials favour
            high rates.
        tuning_share: What each client, or 100 lazy ones, holds out to judge the trials, if there is
            no `validation`. Graphs, and clients of unlike shapes, need `validation`. The final runs
            train on all the data.
        tuning_measure: Or "validation_accuracy", or "validation_" and a name from `metrics`.
        tuning_goal: Whether a metric of your own is to be low or high.
        vary: For each option, its values, or a dict of them by name. A value may be an object,
            such as a `Privacy`. Every combination is tuned and run apart.
        out: The folder, by default a new one under runs/. Give it again to carry on. A change in
            your code, weights or data is then refused, so seed a module that you make yourself.
        jobs: Runs at once, each in a process. By default, as cores and memory allow, or one on a
            GPU. What cannot be pickled needs 1.
        progress: Show it on standard error.
        **options: For `simulate`, such as `test` and `clients_per_round`. `metrics` reach the table
            and the report. `callbacks` run in the final runs alone, and in their processes.

    Returns:
        The table of scores, and the report's path.

    Raises:
        InputError: Before any training, if the arguments do not fit together, or `out` holds a
            comparison that they would change.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.randn(20, 4), torch.randint(3, (20,))) for _ in range(4)]
        >>> comparison = fewsync.compare(
        ...     lambda: torch.nn.Linear(4, 3), clients[1:], ["fedavg", fewsync.FedAdamom()],
        ...     test=clients[0], rounds=3, seeds=2, trials=2, jobs=1, progress=False,
        ... )
        >>> len(comparison.table), comparison.report.is_file()
        (2, True)
    """
    from fewsync.core.output import new_folder
    from fewsync.experiments.comparison import given
    from fewsync.experiments.comparison.budget import seeds_from, settled_tuning
    from fewsync.experiments.comparison.execute import carry_out
    from fewsync.experiments.comparison.in_memory import InMemory, stored_tuning_rounds
    from fewsync.experiments.comparison.pool import threads_for
    from fewsync.experiments.comparison.variation import Variation, crossed
    from fewsync.migration import check_no_seeded_noise
    from fewsync.reports import write_report
    from fewsync.reports.frame import score_frame
    from fewsync.runs.comparison import ComparisonFolder

    rounds, jobs = checked("rounds", rounds, RoundCount), checked("jobs", jobs, Count | None)
    maximises = _goal(tuning_measure, tuning_goal) == "max"
    settings = crossed({} if vary is None else vary)
    varied = [key for key in settings[0].values if key in given.OPTIONS]
    given.check_options([*options, *varied])
    planned = given.methods_from(methods, trials != 0, varied)
    folder = new_folder("comparison") if out is None else Path(out).expanduser()
    check_no_seeded_noise(folder)
    if tuning_rounds is None:  # More rounds then extend the runs, and leave the trials as they are.
        tuning_rounds = stored_tuning_rounds(ComparisonFolder(folder))
    asked = {"trials": trials, "search": search, "tuning_rounds": tuning_rounds}
    tuning = settled_tuning(asked | {"tuning_share": tuning_share}, planned, rounds)
    numbers = seeds_from(list(seeds) if isinstance(seeds, tuple | range) else seeds)
    experiments = [
        InMemory(
            model,
            clients,
            options=given.overlaid(options, {key: setting.values[key] for key in varied}),
            arguments={key: value for key, value in setting.values.items() if key not in varied},
            folder=ComparisonFolder(folder / setting.stored.folder),
            methods=planned,
            seeds=numbers,
            rounds=rounds,
            tuning=tuning,
            measure=tuning_measure,
            maximises=maximises,
            threads=threads_for(len(settings) * len(planned) * len(numbers)),
        )
        for setting in settings
    ]
    variation = (
        Variation(ComparisonFolder(folder), settings, experiments[0].to_toml()) if vary else None
    )
    say = partial(print, file=sys.stderr) if progress else None
    carry_out(experiments, folder, jobs, say, variation=variation)
    report = write_report([folder])
    rows = [
        (method.label, setting.stored.values, [c.folder.final(method.slug, n) for n in numbers])
        for setting, c in zip(settings, experiments, strict=True)
        for method in planned
    ]
    return Comparison(score_frame(rows), report.page, report.summary)


def _goal(measure: str, goal: str | None) -> str:
    checked("tuning_goal", goal, Literal["min", "max"] | None)
    if not str(measure).startswith("validation_"):
        raise InputError(
            f"tuning_measure must be such as validation_loss, or validation_f1 for a metric called "
            f"f1, not {measure!r}."
        )
    if (found := goal or _GOALS.get(measure)) is None:
        raise InputError(f'Is {measure} to be low or high? Give tuning_goal="min" or "max".')
    return found
