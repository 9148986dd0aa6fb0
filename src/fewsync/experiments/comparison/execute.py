"""Runs a comparison: each method's trials, and then its best settings on every seed.

The best settings are chosen using only validation data.
"""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import cast

from fewsync.core.errors import InputError
from fewsync.core.files import locked
from fewsync.core.launch import is_launched
from fewsync.core.progress import Progress, progress_bar
from fewsync.experiments.comparison.experiment import Experiment, RunSpec, Source, recorded_plans
from fewsync.experiments.comparison.plan import Plan, PlannedMethod
from fewsync.experiments.comparison.pool import PlannedRun, run_all
from fewsync.experiments.comparison.search import Point, Span, Walk, edges, grid, random_points
from fewsync.experiments.comparison.variation import Variation
from fewsync.experiments.prepared import quiet
from fewsync.migration import check_no_seeded_noise
from fewsync.runs.comparison import ComparisonFolder, Search, TrialScore, TuningResult
from fewsync.runs.descriptions import finished_outcome
from fewsync.runs.folder import Record
from fewsync.runs.history import count_rounds, read_history
from fewsync.runs.private import whole
from fewsync.simulation.result import DivergedError

# One evaluation would reward a lucky last cohort.
_EVALUATIONS_AVERAGED = 3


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
            "srun or mpirun."
        )
    check_no_seeded_noise(path)
    variation, combinations = None, [plan.combination for plan in plans]
    if combinations[0].values:
        toml = source.to_toml(plans[0], combinations)
        variation = Variation(ComparisonFolder(path), combinations, toml)
    plans = list(map(source.completed, plans))
    # Take the fingerprints first, since a run may change state in the user's code.
    found = [source.code_fingerprints(plan) | source.data_fingerprints(plan) for plan in plans]
    runs = sum(len(plan.methods) * len(plan.seeds) for plan in plans)
    experiments = [Experiment(plan, source, path, runs) for plan in plans]
    for experiment in experiments:
        for method in experiment.plan.methods:
            if not experiment.folder.has_begun(method.slug):
                experiment.check_starts(method)

    with locked(path), recorded_plans(experiments, found, variation):
        trials = {
            place: c.plan.tuning.tuning_rounds for c in experiments for place in _trial_folders(c)
        }
        finals = {place: c.plan.rounds for c in experiments for place in _final_folders(c)}
        stages = _rounds_left(trials), _rounds_left(finals)
        left = stages[0] | stages[1]
        size = min(jobs or min(c.processes for c in experiments), max(map(len, stages)))
        if say is not None:
            for line in (*source.notes(), *_outline(plans, path)):
                say(line)
            if size:
                first = experiments[0].first_run(plans[0].methods[0])
                for line in first.time_estimate(sum(left.values()) / size):
                    say(line)
                del first  # The runs build their own clients.
        train = partial(_train, experiments, sum((trials | finals).values()))
        with progress_bar("round", sum(left.values()), shown=say is not None) as progress:
            count = _Count(left, progress, size)
            chains = []
            for number, experiment in enumerate(experiments):
                searches: dict[str, Search] = {}
                chains += [
                    _runs_of(experiment, number, m, searches, count)
                    for m in experiment.plan.methods
                ]
            run_all(chains, train, size, count.on_round)
            count.forget(list(left))


def _outline(plans: Sequence[Plan], path: Path) -> list[str]:
    one = plans[0]
    trials, rounds, seeds = one.tuning.trials, one.tuning.tuning_rounds, len(one.seeds)
    first = f"{trials} trials of {rounds} rounds, then " if trials else ""
    where = f", in each of {len(plans)} settings" if plans[1:] else ""
    return [
        f"Comparing {', '.join(method.label for method in one.methods)} in {path}",
        f"Each gets {first}{seeds} seed{'s' * (seeds > 1)} of {one.rounds} rounds{where}.",
    ]


def _trial_folders(experiment: Experiment) -> list[Path]:
    numbers = range(1, experiment.plan.tuning.trials + 1)
    return [
        experiment.folder.trial(m.slug, number)
        for m in experiment.plan.methods
        for number in numbers
    ]


def _final_folders(experiment: Experiment) -> list[Path]:
    return [
        experiment.folder.final(m.slug, seed)
        for m in experiment.plan.methods
        for seed in experiment.plan.seeds
    ]


def _rounds_left(planned: dict[Path, int]) -> dict[Path, int]:
    """Returns the number of rounds that each unfinished run has left."""
    return {
        folder: max(0, rounds - count_rounds(folder))
        for folder, rounds in planned.items()
        if finished_outcome(folder, rounds) is None
    }


class _Count:
    """Tracks the rounds that each unfinished run has left, and advances the progress bar."""

    def __init__(self, left: dict[Path, int], progress: Progress, processes: int) -> None:
        self.left, self._progress, self._processes = left, progress, processes

    def on_round(self, run: PlannedRun, number: int, seconds: float) -> None:
        if run.rounds - number < self.left[run.folder]:  # else repeated since a checkpoint
            self.left[run.folder] -= 1
            self._progress.advance(seconds=seconds / self._processes)

    def forget(self, folders: Iterable[Path]) -> None:
        """Stops tracking runs that have ended, and counts any rounds that they skipped as done.

        A run skips rounds if it diverges or stops early.
        """
        if never_run := sum(self.left.pop(folder) for folder in folders):
            self._progress.advance(never_run)


def _runs_of(
    experiment: Experiment,
    number: int,
    method: PlannedMethod,
    searches: dict[str, Search],
    count: _Count,
) -> Iterator[list[PlannedRun]]:
    """Yields one method's runs in waves, each of which can run in parallel.

    The last method to finish tuning writes the `searches` of all methods.
    """

    def wave(specs: Iterable[tuple[RunSpec, Path]], rounds: int) -> Iterator[list[PlannedRun]]:
        runs = [PlannedRun(number, spec, at, rounds) for spec, at in specs if at in count.left]
        yield runs
        count.forget(run.folder for run in runs)

    winner = {}
    if experiment.plan.tuning.trials:
        trials = tune(experiment, method)
        try:
            while True:
                yield from wave(next(trials), experiment.plan.tuning.tuning_rounds)
        except StopIteration as end:
            searches[method.label], winner = end.value, end.value.winner
        if len(searches) == len(experiment.plan.methods):
            _write_tuning(experiment, searches)
    finals = [
        (RunSpec(method, winner, seed), experiment.folder.final(method.slug, seed))
        for seed in experiment.plan.seeds
    ]
    yield from wave(finals, experiment.plan.rounds)


def _write_tuning(experiment: Experiment, searches: dict[str, Search]) -> None:
    in_order = {method.label: searches[method.label] for method in experiment.plan.methods}
    tuning = experiment.plan.tuning
    experiment.folder.write_tuning(
        TuningResult(measure=tuning.tuning_measure, rounds=tuning.tuning_rounds, methods=in_order)
    )


def _train(
    experiments: Sequence[Experiment],
    sweep_rounds: int,
    run: PlannedRun,
    on_round: Callable[[int, float], None],
) -> None:
    def report(record: Record, _: object) -> None:
        on_round(record["round"], record["seconds"])

    with quiet(), suppress(DivergedError):  # A run that diverges says so in its outcome.
        experiments[run.experiment].train(run.spec, run.folder, report, sweep_rounds)


def tune(
    experiment: Experiment, method: PlannedMethod
) -> Generator[list[tuple[RunSpec, Path]], None, Search]:
    """Yields waves of trials as (spec, folder) pairs, and returns the finished `Search`.

    The caller must run each wave before it asks for the next. If every trial diverged, the first
    trial wins, and its final runs record what happens.
    """
    folder, budget = experiment.folder, experiment.plan.tuning.trials
    walk, sign = None, -1 if experiment.plan.tuning.goal == "max" else 1
    if method.is_open:
        walk = Walk(
            cast(dict[str, Span], method.space),
            experiment.source.algorithm(experiment.plan, method),
        )
    points: list[Point] = []
    scores: list[float | None] = []
    losses: list[float] = []
    # Stored trials keep their settings, even if the search would now choose others.
    wave = stored = folder.read_trials(method.slug) if walk else []
    wave = wave or _opening(experiment, method, walk)
    while wave := wave[: budget - len(points)]:
        places = [folder.trial(method.slug, len(points) + 1 + n) for n in range(len(wave))]
        points += wave
        if walk and len(points) > len(stored):
            folder.write_trials(method.slug, points)
        yield [(experiment.trial_spec(method, p), at) for p, at in zip(wave, places, strict=True)]
        scores += [_score(experiment, place) for place in places]
        losses = [math.inf if score is None else sign * score for score in scores]
        wave = walk.next(points, losses) if walk else []
    winner = points[losses.index(min(losses))]
    return Search(
        trials=[TrialScore(settings=p, score=s) for p, s in zip(points, scores, strict=True)],
        winner=winner,
        edges=(walk.edges if walk else edges)(winner, points),
    )


def _opening(experiment: Experiment, method: PlannedMethod, walk: Walk | None) -> list[Point]:
    trials, seed = experiment.plan.tuning.trials, experiment.plan.seeds[0]
    if experiment.plan.tuning.search == "grid":
        return walk.opening() if walk else grid(method.space, trials)
    if walk:
        return [walk.defaults, *random_points(method.space, trials // 2, seed)]
    return random_points(method.space, trials, seed)


def _score(experiment: Experiment, trial: Path) -> float | None:
    """Returns the mean of a trial's last evaluations, or None if the trial diverged."""
    rounds, measure = experiment.plan.tuning.tuning_rounds, experiment.score_key
    outcome = finished_outcome(trial, rounds)
    if outcome is None or outcome.diverged:
        return None
    try:
        records = read_history(whole(trial), rounds)
        values = [record[measure] for record in records if measure in record]
        if not values:
            raise InputError(f"A trial's history is damaged: it has no {measure}.")
    except InputError as error:
        raise InputError(f"{error} Delete {trial}, and it will be run again.") from error
    mean = fmean(values[-_EVALUATIONS_AVERAGED:])
    return mean if math.isfinite(mean) else None
