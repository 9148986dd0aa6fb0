"""`fewsync.compare`, which imports its parts when called, as they load pandas and matplotlib."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import torch.nn.functional as F
from torch import nn

from fewsync.adapters.copying import copy_model
from fewsync.core.declarations import Help, declarations, declared_by
from fewsync.core.errors import InputError, unknown_name
from fewsync.core.output import new_folder
from fewsync.core.settings import Settings
from fewsync.experiments.config import ComparisonSettings, Ranking
from fewsync.simulation.options import Surroundings

if TYPE_CHECKING:
    import pandas as pd


class _Final(NamedTuple):
    """One final run of a comparison."""

    label: str
    values: dict[str, Any]
    seed: int
    folder: Path
    start: Callable[[], nn.Module]
    """Returns the model that the run started from."""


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
    _finals: Sequence["_Final"] = ()

    @cached_property
    def history(self) -> "pd.DataFrame":
        """The histories of all the final runs, with one row for each round of each run.

        The columns are `method`, the keys of `vary`, `seed`, and the keys of `Result.history`.
        """
        import pandas as pd

        from fewsync.runs.history import read_history
        from fewsync.runs.private import whole

        # pandas would take None for a missing value, and leave it out of groups.
        return pd.DataFrame(
            {"method": run.label}
            | {key: "none" if value is None else value for key, value in run.values.items()}
            | {"seed": run.seed}
            | record
            for run in self._finals
            for record in read_history(whole(run.folder))
        )

    def model(self, method: str, seed: int | None = None, **varied: Any) -> nn.Module:
        """Returns a new module, in eval mode, with the trained weights of one final run.

        Args:
            method: The method's label, as in `table`.
            seed: The run's seed. The default is the first seed.
            **varied: The run's value for each key of `vary`, as in `table`.
        """
        from fewsync.experiments.trained import check_trained, check_whole_model
        from fewsync.runs.folder import RunFolder

        if method not in (labels := {run.label for run in self._finals}):
            raise unknown_name("method", method, labels)
        wanted = {key: None if value == "none" else value for key, value in varied.items()}
        runs = [run for run in self._finals if run.label == method]
        found = next((r for r in runs if r.values == wanted and seed in (None, r.seed)), None)
        if found is None:
            seeds = list(dict.fromkeys(run.seed for run in runs))
            raise InputError(
                f"No run of {method} has seed={seed} and {varied}. The seeds are {seeds}, and the "
                f"first run has {runs[0].values}."
            )
        check_trained(found.folder)
        check_whole_model(found.folder)
        model = copy_model(found.start(), F.cross_entropy)[0]
        RunFolder(found.folder).load_model(model)
        return model.eval()

    def __repr__(self) -> str:
        return self.summary

    def _repr_html_(self) -> str:
        return self.table.to_html(index=False)


@dataclass(frozen=True)
class _Arguments(Surroundings, Ranking, ComparisonSettings):
    """Every argument of `compare`."""

    model: Annotated[
        nn.Module | Callable[[], nn.Module],
        Help(
            "The model to train. Give a module to start every seed from the same weights. Give a "
            "function to build a new model under each seed. The function receives those keys of "
            "`vary` that it names as parameters."
        ),
    ]
    clients: Annotated[
        Sequence[Any] | Callable[..., Sequence[Any]],
        Help(
            "The clients' data, as for `simulate`, or a function that returns it. The function "
            "receives `seed`, and the keys of `vary` that it names, as keyword arguments. `test`, "
            "`validation` and `client_test` may be such functions too."
        ),
    ]
    methods: Annotated[
        Sequence[Any] | Mapping[str, Any],
        Help(
            "The methods to compare, as a list, or as a dict by label. A method is an algorithm or "
            "an algorithm's name, and its own values are its first trial. The names "
            '"pooled" and "alone" add references that train on all the data in one place, and on '
            "each client by itself. A method may also be a "
            'dict that holds its "algorithm", any settings to fix, and lists of values to search, '
            'such as ``{"algorithm": mine, "lr": [0.01, 0.1]}``. Besides its hyperparameters, a '
            "method may set its `model`, `loss`, `sampler`, `lora`, local work, batch size, "
            "schedule, compression, aggregator, personalisation and `privacy_clip`. Everything "
            "else, including the ε and the attack, is the same for every method."
        ),
    ]
    _: KW_ONLY
    vary: Annotated[
        Mapping[str, Any] | None,
        Help(
            'The values to repeat the comparison over, such as ``{"local_steps": [1, 8]}``. A key '
            "is an option of `simulate`, a parameter of your `model` or `clients` function, or "
            "else a hyperparameter. Give each key a list of values, or a dict of values by name. A "
            "value may be an object, such as a `Privacy`. Every combination is tuned separately."
        ),
    ] = None
    out: Annotated[
        str | os.PathLike[str] | None,
        Help(
            "The folder for the results. The default is a new folder under runs/. Give the same "
            "folder again to continue a comparison. A method that you have edited then runs again, "
            "and its old runs are set aside. A change to the shared model, options or data is "
            "refused, so seed any module that you build yourself."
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
    trial is one tuning run. Trials use the first seed, and the best three then run again on another
    seed to decide the winner. They are scored on `validation`. If you give none, `tuning_share` of
    each client's examples is held out, from at most 100 clients if they are lazy. Graphs need
    `validation`, and so do clients whose examples differ in shape.

    The options of `simulate` apply to every run. The scores from `metrics` appear in the table and
    the report. `callbacks` are called only in the final runs, inside those runs' processes, and
    their records name the run under the key "run". Models, clients and algorithms may be defined in
    a notebook. If one of them cannot be pickled, give ``jobs=1``.

    Returns:
        A `Comparison`, which holds the table of scores and the report's path.

    Raises:
        InputError: Before any training, if the arguments do not fit together, or if they conflict
            with a comparison that `out` already holds. An unknown `rank_by` is found only when the
            report is written. The runs are kept, so repeat the call with the same `out`.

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
    from fewsync.experiments.comparison.arguments import plans_of
    from fewsync.experiments.comparison.execute import carry_out
    from fewsync.experiments.comparison.in_memory import ObjectSource
    from fewsync.experiments.comparison.plan import check_baseline, stored_tuning
    from fewsync.reports import write_report
    from fewsync.reports.results import score_frame
    from fewsync.runs.comparison import ComparisonFolder

    own = declarations(ComparisonSettings)
    given = {name: value for name, value in given.items() if value is not None or name not in own}
    arguments = _Arguments(**given)
    path = new_folder("comparison") if arguments.out is None else Path(arguments.out).expanduser()
    asked = stored_tuning(ComparisonFolder(path))
    asked |= {name: given[name] for name in given.keys() & own.keys() - {"jobs"}}
    options = {name: value for name, value in given.items() if name in declarations(Surroundings)}
    options["rounds"] = arguments.rounds
    source = ObjectSource(arguments.model, arguments.clients, options)
    plans = plans_of(arguments.methods, options, asked, arguments.vary, source.share_out)
    check_baseline(plans[0], arguments.baseline)

    say = partial(print, file=sys.stderr) if arguments.progress else None
    carry_out(plans, source, path, arguments.jobs, say)

    with ComparisonFolder(path).exclusively():
        report = write_report([path], **{n: getattr(arguments, n) for n in declarations(Ranking)})
    rows, finals = [], []
    for plan in plans:
        stored = plan.combination.stored
        for method in plan.methods:
            places = [
                ComparisonFolder(path / stored.folder).final(method.slug, s) for s in plan.seeds
            ]
            rows.append((method.label, stored.values, places))
            for seed, place in zip(plan.seeds, places, strict=True):
                start = partial(source.model, plan, seed, method.fixed.get("model"))
                finals.append(_Final(method.label, stored.values, seed, place, start))
    return Comparison(score_frame(rows), report.page, report.summary, finals)
