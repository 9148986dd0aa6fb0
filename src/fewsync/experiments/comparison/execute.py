"""Runs a comparison: each method's tuning, and then its best settings on every seed."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from fewsync.core.errors import InputError
from fewsync.core.files import BusyError, locked
from fewsync.core.launch import is_launched
from fewsync.core.progress import Progress, progress_bar
from fewsync.experiments.comparison.experiment import Experiment, RunSpec, Source
from fewsync.experiments.comparison.plan import Plan, PlannedMethod
from fewsync.experiments.comparison.pool import Chain, PlannedRun, run_all
from fewsync.experiments.comparison.recording import code_fingerprints, recorded_plans
from fewsync.experiments.comparison.tuning import CONFIRMED, Wave, tune
from fewsync.experiments.comparison.variation import Variation
from fewsync.experiments.prepared import quiet
from fewsync.migration import check_no_seeded_noise
from fewsync.runs.comparison import ComparisonFolder, Search, TuningResult
from fewsync.runs.descriptions import finished_outcome
from fewsync.runs.folder import Record
from fewsync.runs.history import count_rounds
from fewsync.simulation.result import DivergedError

_WAIT_SECONDS = 1
"""How long to wait for a run that someone else is training, before trying the next such run."""


def carry_out(
    plans: Sequence[Plan],
    source: Source,
    path: Path,
    jobs: int | None,
    say: Callable[[str], None] | None,
) -> None:
    """Runs the plan for each combination of `vary`, in `path`.

    `fewsync.compare` and the command both call this. Finished runs are skipped, and unfinished ones
    resume. `say` is called with each line for the user, and without it no progress is shown.
    """
    if is_launched():
        raise InputError(
            "A comparison shares the cores by itself. Run it as one process, without torchrun, "
            "srun or mpirun. For several machines, run the same command on each of them."
        )
    check_no_seeded_noise(path)
    variation, combinations = None, [plan.combination for plan in plans]
    if combinations[0].values:
        # A combination without privacy lacks the settings of privacy that the others share.
        toml = source.to_toml(max(plans, key=lambda plan: len(plan.shared)), combinations)
        variation = Variation(ComparisonFolder(path), combinations, toml)
    plans = list(map(source.completed, plans))
    # Take the fingerprints first, since a run may change state in the user's code.
    found = [code_fingerprints(plan, source) | source.data_fingerprints(plan) for plan in plans]
    runs = sum(len(plan.methods) * len(plan.seeds) for plan in plans)
    experiments = [Experiment(plan, source, path, runs) for plan in plans]
    for experiment in experiments:
        for method in experiment.plan.methods:
            if not experiment.folder.has_begun(method.slug):
                experiment.check_starts(method)

    tell = say or logging.getLogger("fewsync").warning  # Nobody should miss that runs have moved.
    with recorded_plans(experiments, found, variation, path, tell):
        left = {
            (number, method.slug): _rounds_left(experiment, method)
            for number, experiment in enumerate(experiments)
            for method in experiment.plan.methods
        }
        widest = max(sum(len(stages[n]) for stages in left.values()) for n in (0, 1))
        size = min(jobs or min(each.processes for each in experiments), widest)
        totals = {key: sum(map(sum, stages)) for key, stages in left.items()}
        if say is not None:
            for line in (*source.notes(), *_outline(plans, path)):
                say(line)
            if size:
                first = experiments[0].first_run(plans[0].methods[0])
                for line in first.time_estimate(sum(totals.values()) / size):
                    say(line)
                del first  # The runs build their own clients.
        train = partial(_train, experiments, sum(map(_planned_rounds, plans)))
        with progress_bar("round", sum(totals.values()), shown=say is not None) as progress:
            count, chains = _Count(totals, progress, size), list[Chain]()
            for number, experiment in enumerate(experiments):
                runs_of = partial(_runs_of, experiment, number, {}, count, tell)
                chains += map(runs_of, experiment.plan.methods)
            run_all(chains, train, size, count.on_round)


def _outline(plans: Sequence[Plan], path: Path) -> list[str]:
    one, tuning = plans[0], plans[0].tuning
    first = f"{tuning.trials} trials of {tuning.tuning_rounds} rounds, then " * bool(tuning.trials)
    if confirmed := _confirmations(one):
        first += f"the best {confirmed} again for {tuning.confirm_rounds} rounds, then "
    seeds = f"{len(one.seeds)} seed{'s' * (len(one.seeds) > 1)}"
    where = f", in each of {len(plans)} settings" if plans[1:] else ""
    return [
        f"Comparing {', '.join(method.label for method in one.methods)} in {path}",
        f"Each gets {first}{seeds} of {one.rounds} round{'s' * (one.rounds > 1)}{where}.",
    ]


def _confirmations(plan: Plan) -> int:
    trials = plan.tuning.trials
    return min(CONFIRMED, trials) if plan.tuning.confirm_rounds and trials > 1 else 0


def _planned_rounds(plan: Plan) -> int:
    tuning = plan.tuning
    tuned = tuning.trials * tuning.tuning_rounds + _confirmations(plan) * tuning.confirm_rounds
    return len(plan.methods) * (tuned + len(plan.seeds) * plan.rounds)


def _rounds_left(experiment: Experiment, method: PlannedMethod) -> tuple[list[int], list[int]]:
    """Returns the rounds that each unfinished run of tuning has left, and then each final run.

    A search may end early, or change its winner, so this is only an estimate.
    """
    plan, folder, tuning = experiment.plan, experiment.folder, experiment.plan.tuning

    def left(places: Sequence[Path], rounds: int) -> list[int]:
        unfinished = (place for place in places if finished_outcome(place, rounds) is None)
        return [max(0, rounds - count_rounds(place)) for place in unfinished]

    finals = left([folder.final(method.slug, seed) for seed in plan.seeds], plan.rounds)
    if not method.space:
        return [], finals
    numbers = range(1, tuning.trials + 1)
    trials = left([folder.trial(method.slug, n) for n in numbers], tuning.tuning_rounds)
    again = [at for n in numbers if (at := folder.confirmation(method.slug, n)).exists()]
    to_begin = max(0, _confirmations(plan) - len(again)) if trials or finals else 0
    return trials + left(again, tuning.confirm_rounds) + [tuning.confirm_rounds] * to_begin, finals


class _Count:
    """Advances the progress bar, by no more than the rounds that each method was expected to take.

    A method is identified by its experiment's index and its slug.
    """

    def __init__(self, left: dict[tuple[int, str], int], progress: Progress, size: int) -> None:
        self._left, self._progress, self._processes = left, progress, max(1, size)
        self._done: dict[Path, int] = {}

    def begin(self, run: PlannedRun) -> None:
        self._done.setdefault(run.folder, count_rounds(run.folder))

    def on_round(self, run: PlannedRun, number: int, seconds: float | None = None) -> None:
        """Notes that `run` has reached the round `number`, which it may be repeating."""
        if (amount := number - self._done[run.folder]) > 0:
            self._done[run.folder] = number
            self._advance((run.experiment, run.spec.method.slug), amount, seconds)

    def end(self, key: tuple[int, str]) -> None:
        self._advance(key, self._left[key], None)

    def _advance(self, key: tuple[int, str], amount: int, seconds: float | None) -> None:
        if amount := min(amount, self._left[key]):
            self._left[key] -= amount
            self._progress.advance(amount, seconds=seconds and seconds / self._processes)


def _runs_of(
    experiment: Experiment,
    number: int,
    searches: dict[str, Search],
    count: _Count,
    tell: Callable[[str], None],
    method: PlannedMethod,
) -> Chain:
    """Yields one method's runs in waves, each of which can run in parallel.

    The last method to finish tuning writes the `searches` of all methods.
    """
    plan, folder, winner = experiment.plan, experiment.folder, {}

    def until_finished(wave: Wave) -> Chain:
        runs = [
            PlannedRun(number, spec, place, (spec.trial or plan.shared)["rounds"])
            for spec, place in wave
        ]
        begun = runs = _unfinished(runs)
        for run in runs:
            count.begin(run)
        while runs:
            yield runs
            runs = [run._replace(attempts=run.attempts + 1) for run in _unfinished(runs)]
        for run in begun:  # A run skips rounds if it diverges or stops early.
            count.on_round(run, run.rounds)

    tuned = [each for each in plan.methods if each.space]
    if method.space:
        waves = tune(experiment, method)
        try:
            while True:
                yield from until_finished(next(waves))
        except StopIteration as end:
            searches[method.label], best = end.value
        winner = searches[method.label].winner or {}
        if place := folder.agree_on_winner(method.slug, best):
            tell(f"{method.label} has a new winning trial. Its earlier final runs are in {place}.")
        if len(searches) == len(tuned):
            measure, rounds = plan.tuning.tuning_measure, plan.tuning.tuning_rounds
            in_order = {each.label: searches[each.label] for each in tuned}
            folder.write_tuning(TuningResult(measure=measure, rounds=rounds, methods=in_order))
    yield from until_finished(
        [(RunSpec(method, winner, seed), folder.final(method.slug, seed)) for seed in plan.seeds]
    )
    count.end((number, method.slug))


def _unfinished(runs: Sequence[PlannedRun]) -> list[PlannedRun]:
    return [run for run in runs if finished_outcome(run.folder, run.rounds) is None]


def _train(
    experiments: Sequence[Experiment],
    sweep_rounds: int,
    run: PlannedRun,
    on_round: Callable[[int, float], None],
) -> None:
    """Trains `run`, unless someone else has claimed it or has finished it."""

    def report(record: Record, _: object) -> None:
        on_round(record["round"], record["seconds"])

    with ExitStack() as stack:
        try:
            stack.enter_context(
                locked(run.folder, ".claim.lock", _WAIT_SECONDS * bool(run.attempts))
            )
        except BusyError:
            return
        if _unfinished([run]):
            with quiet(), suppress(DivergedError):  # A run that diverges says so in its outcome.
                experiments[run.experiment].train(run.spec, run.folder, report, sweep_rounds)
            if _unfinished([run]):  # It would otherwise be tried again for ever.
                raise InputError(f"{run.folder} has ended, but its outcome cannot be read back.")
