"""The budget that every method gets: the seeds, and the number and length of the trials."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from fewsync.algorithms.interface import Algorithm
from fewsync.core.errors import InputError
from fewsync.core.settings import Seed, checked
from fewsync.experiments.comparison.plan import PlannedMethod, Tuning
from fewsync.experiments.comparison.search import Space, Span, has_spans, listed_points
from fewsync.experiments.config import names_in
from fewsync.experiments.resolving import validated

_DEFAULT_SEEDS, _MAX_SEEDS = 3, 1000


def seeds_from(asked: Any) -> list[int]:
    """Returns the list of seeds, given a count, a list, or either of those as text."""
    if isinstance(asked, str):
        seeds = [int(name) if name.isdecimal() else name for name in names_in(asked)]
        asked = seeds if "," in asked or not seeds else seeds[0]
    if not isinstance(asked, list):
        asked = range(checked("seeds", _DEFAULT_SEEDS if asked is None else asked, Seed))
    if not 0 < len(asked) <= _MAX_SEEDS:
        raise InputError(f"A comparison needs 1 to {_MAX_SEEDS} seeds, not {len(asked)}.")
    return list(dict.fromkeys(checked("seed", seed, Seed) for seed in asked))


def default_space(algorithm: Algorithm, fixed: Collection[str]) -> Space:
    """Returns the algorithm's own search ranges, as open ranges, without the `fixed` settings."""
    return {
        name: Span(*_rounded(low, high), open=True)
        for name, (low, high) in algorithm.search_space().items()
        if name not in fixed and low < high
    }


def _rounded(low: float, high: float) -> tuple[float, float]:
    short = float(f"{low:.2g}"), float(f"{high:.2g}")
    return short if short[0] < short[1] else (low, high)


def settled_tuning(
    given: Mapping[str, Any], methods: Sequence[PlannedMethod], rounds: int
) -> Tuning:
    """Returns the checked tuning settings, with the number and length of the trials filled in."""
    if len({method.slug for method in methods}) < len(methods):
        labels = [method.label for method in methods]
        raise InputError(f"The methods' names must differ in letters or digits: {labels}.")
    tuning = validated(Tuning, given)
    settled = {"trials": _budget(methods, tuning, given.get("trials"))}
    if given.get("tuning_rounds") is None:
        settled["tuning_rounds"] = min(tuning.tuning_rounds, rounds)
    return validated(Tuning, tuning.model_dump() | settled)


def _budget(methods: Sequence[PlannedMethod], tuning: Tuning, asked: int | None) -> int:
    """Returns the number of trials, which must be the same for every method."""
    tuned = [method for method in methods if method.space]
    if not tuned:
        return 0
    if not tuning.trials:
        raise InputError(f"{tuned[0].label} has values to search, so trials cannot be 0.")
    if len(tuned) < len(methods):
        idle = next(method for method in methods if not method.space)
        raise InputError(
            f"{tuned[0].label} would be tuned, but {idle.label} has nothing left to search. "
            "Give it values to search, or set trials to 0."
        )
    trials = tuning.trials
    if tuning.search == "grid":
        sizes = [listed_points(m.space) for m in methods if not has_spans(m.space)]
        trials = sizes[0] if sizes and asked is None else trials
        for method in methods:
            points = listed_points(method.space)
            if trials % points if has_spans(method.space) else trials != points:
                raise InputError(
                    f"Every method gets {trials} trials, and {method.label}'s grid of {points} "
                    "does not make that. Change its values or trials, or set search to random."
                )
    return trials
