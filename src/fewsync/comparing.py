"""`fewsync.compare`, which imports its parts when called, as they load pandas and matplotlib."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from torch import nn

from fewsync.core.declarations import Help, declarations, declared_by
from fewsync.core.output import new_folder
from fewsync.core.settings import Settings
from fewsync.experiments.config import ComparisonSettings
from fewsync.simulation.options import Surroundings

if TYPE_CHECKING:
    import pandas as pd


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


@dataclass(frozen=True)
class _Arguments(Surroundings, ComparisonSettings):
    """Every argument of `compare`."""

    model: Annotated[
        nn.Module | Callable[[], nn.Module],
        Help(
            "The model to train. Give a module to start every seed from the same weights. Give a "
            "function of no arguments to build a new model under each seed."
        ),
    ]
    clients: Annotated[
        Sequence[Any] | Callable[..., Sequence[Any]],
        Help(
            "The clients' data, as for `simulate`, or a function that returns it. The function "
            "receives `seed`, and each key of `vary` that is not an option of `simulate`, as "
            "keyword arguments."
        ),
    ]
    methods: Annotated[
        Sequence[Any] | Mapping[str, Any],
        Help(
            "The methods to compare, as a list, or as a dict by label. A method is an algorithm or "
            "an algorithm's name, and its own values are its first trial. A method may also be a "
            'dict that holds its "algorithm", any settings to fix, and lists of values to search, '
            'such as ``{"algorithm": mine, "lr": [0.01, 0.1]}``. Besides its hyperparameters, a '
            "method may set its local work, its batch size, its learning rate's schedule, its "
            "compression, its aggregator, its LoRA rule, its personalisation and `privacy_clip`. "
            "Everything else, including the ε and the attack, is the same for every method."
        ),
    ]
    _: KW_ONLY
    vary: Annotated[
        Mapping[str, Any] | None,
        Help(
            'The options to repeat the comparison over, such as ``{"local_steps": [1, 8]}``. Give '
            "each option a list of values, or a dict of values by name. A value may be an object, "
            "such as a `Privacy`. Every combination is tuned and run separately."
        ),
    ] = None
    out: Annotated[
        str | os.PathLike[str] | None,
        Help(
            "The folder for the results. The default is a new folder under runs/. Give the same "
            "folder again to continue a comparison. That is refused if your code, weights or data "
            "have changed, so seed any module that you build yourself."
        ),
    ] = None
    progress: Annotated[bool, Help("Whether to show progress on standard error.")] = True
    # The comparison gives these to each run itself.
    seed: int = field(default=0, init=False)
    sweep_rounds: None = field(default=None, init=False)

    def __post_init__(self) -> None:
        # Each value is checked alone, since a method may add the settings that go with it.
        Settings.__post_init__(self)


@declared_by(_Arguments)
def compare(given: dict[str, Any]) -> Comparison:
    """Tunes each method equally, runs its best settings on every seed, and writes a report.

    For a given seed, every method gets the same clients, starting weights, cohorts and batches. A
    trial is one tuning run. Trials use the first seed, and each is scored by the mean of its last
    three evaluations on `validation`. If you give none, `tuning_share` of each client's examples is
    held out, from at most 100 clients if they are lazy. Graphs need `validation`, and so do clients
    whose examples differ in shape.

    The options of `simulate` apply to every run. The scores from `metrics` appear in the table and
    the report. `callbacks` are called only in the final runs, inside those runs' processes. Models,
    clients and algorithms may be defined in a notebook. If one of them cannot be pickled, give
    ``jobs=1``.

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
    from fewsync.experiments.comparison.execute import carry_out
    from fewsync.experiments.comparison.in_memory import ObjectSource, plans_of
    from fewsync.experiments.comparison.plan import stored_tuning_rounds
    from fewsync.reports import write_report
    from fewsync.reports.results import score_frame
    from fewsync.runs.comparison import ComparisonFolder

    own = declarations(ComparisonSettings)
    given = {name: value for name, value in given.items() if value is not None or name not in own}
    arguments = _Arguments(**given)
    path = new_folder("comparison") if arguments.out is None else Path(arguments.out).expanduser()
    asked = {"tuning_rounds": stored_tuning_rounds(ComparisonFolder(path))}
    asked |= {name: given[name] for name in given.keys() & own.keys() - {"jobs"}}
    options = {name: value for name, value in given.items() if name in declarations(Surroundings)}
    options["rounds"] = arguments.rounds
    plans = plans_of(arguments.methods, options, asked, arguments.vary)

    source = ObjectSource(arguments.model, arguments.clients, plans[0])
    say = partial(print, file=sys.stderr) if arguments.progress else None
    carry_out(plans, source, path, arguments.jobs, say)

    report, rows = write_report([path]), []
    for plan in plans:
        folder = ComparisonFolder(path / plan.combination.stored.folder)
        for method in plan.methods:
            finals = [folder.final(method.slug, seed) for seed in plan.seeds]
            rows.append((method.label, plan.combination.stored.values, finals))
    return Comparison(score_frame(rows), report.page, report.summary)
