"""`fewsync.compare`, which imports its parts when called, as they load pandas and matplotlib."""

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
    """The scores and the report that `compare` returns. A notebook displays the table.

    Attributes:
        table: A DataFrame with one row for each method and each combination of `vary`. Its columns
            are `method`, the keys of `vary`, and the final scores. A score is the mean over the
            seeds, and is NaN if any seed diverged. A `_std` column is the standard deviation over
            the seeds. So `client_accuracy_std` differs here from the history's key of that name,
            which is a deviation over clients.
        report: The path of the HTML page. Under `privacy`, the page leaves out what ε does not
            cover, and `summary` names a complete second page in `private/`.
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
    """Tunes each method equally, runs its best settings on every seed, and writes a report.

    For a given seed, every method gets the same clients, starting weights, cohorts and batches. A
    trial is one tuning run. Trials use the first seed, and each is scored by the mean of its last
    three evaluations on validation data. Models, clients and algorithms may be defined in a
    notebook.

    Args:
        model: The model to train. Give a module to start every seed from the same weights. Give a
            function of no arguments to build a new model under each seed.
        clients: The clients' data, as for `simulate`, or a function that returns it. The function
            receives `seed`, and each key of `vary` that is not an option of `simulate`, as keyword
            arguments.
        methods: The methods to compare, as a list, or as a dict by label. A method is an algorithm
            or an algorithm's name, and its own values are its first trial. A method may also be a
            dict that holds its "algorithm", any settings to fix, and lists of values to search,
            such as ``{"algorithm": mine, "lr": [0.01, 0.1]}``. Besides its hyperparameters, a
            method may set `lr_decay`, `lr_schedule`, `compression`, `batch_size`, `local_epochs`,
            `local_steps`, `aggregator`, `personal`, `finetune_epochs` and `finetune_lr`. Everything
            else, including `privacy` and `attack`, is the same for every method.
        rounds: The number of rounds in each final run.
        seeds: The number of seeds, or a list of the seeds themselves. The limit is 1,000 seeds.
        trials: The number of trials for each method, up to 10,000. The default is 15, or the size
            of your grid. With 0, nothing is tuned.
        search: How the values to try are chosen. Unless you give values to search, "grid" starts at
            the defaults, and multiplies or divides them by up to √10 at each step. It moves
            outwards while the best trial is at an edge, then tries that trial's neighbours, and
            then takes half steps. "random" draws half of the trials as a Latin hypercube, and then
            continues as "grid" does. If you give your own ranges, "random" draws all of the trials
            from them.
        tuning_rounds: The number of rounds in each trial. The default is 100, or `rounds` if that
            is smaller. Short trials favour high learning rates.
        tuning_share: The share of each client's examples that is held out to score the trials, if
            there is no `validation`. If the clients are lazy, at most 100 of them hold examples
            out. Graphs need `validation`, and so do clients whose examples differ in shape. The
            final runs train on all the data.
        tuning_measure: The score that picks the best trial. It is "validation_loss",
            "validation_accuracy", or "validation_" followed by a name from `metrics`.
        tuning_goal: Whether tuning minimises ("min") or maximises ("max") that score. A metric of
            your own needs this argument.
        vary: The options to repeat the comparison over, such as ``{"local_steps": [1, 8]}``. Give
            each option a list of values, or a dict of values by name. A value may be an object,
            such as a `Privacy`. Every combination is tuned and run separately.
        out: The folder for the results. The default is a new folder under runs/. Give the same
            folder again to continue a comparison. That is refused if your code, weights or data
            have changed, so seed any module that you build yourself.
        jobs: The number of runs that train at once, each in its own process. The default is as many
            as the cores and memory allow, or one on a GPU. Use 1 if an argument cannot be pickled.
        progress: Whether to show progress on standard error.
        **options: Further arguments for `simulate`, such as `test` and `clients_per_round`. The
            scores from `metrics` appear in the table and the report. `callbacks` are called only in
            the final runs, inside those runs' processes.

    Returns:
        A `Comparison`, which holds the table of scores and the report's path.

    Raises:
        InputError: Before any training, if the arguments do not fit together, or if they conflict
            with a comparison that `out` already holds.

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
    from fewsync.experiments.comparison.execute import carry_out
    from fewsync.experiments.comparison.in_memory import (
        OPTIONS,
        InMemory,
        check_options,
        methods_from,
        overlaid,
        stored_tuning_rounds,
    )
    from fewsync.experiments.comparison.plan import seeds_from, settled_tuning
    from fewsync.experiments.comparison.pool import threads_for
    from fewsync.experiments.comparison.variation import Variation, crossed
    from fewsync.migration import check_no_seeded_noise
    from fewsync.reports import write_report
    from fewsync.reports.results import score_frame
    from fewsync.runs.comparison import ComparisonFolder

    rounds, jobs = checked("rounds", rounds, RoundCount), checked("jobs", jobs, Count | None)
    maximises = _goal(tuning_measure, tuning_goal) == "max"
    settings = crossed({} if vary is None else vary)
    varied = [key for key in settings[0].values if key in OPTIONS]
    check_options([*options, *varied])
    planned = methods_from(methods, trials != 0, varied)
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
            options=overlaid(options, {key: setting.values[key] for key in varied}),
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
