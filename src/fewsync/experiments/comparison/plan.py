"""The plan of a comparison: its methods, its seeds, and the number and length of its trials.

A plan cannot give one method different data, cohorts or budget. Once runs exist, a new plan
must keep what all the methods share.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fewsync.algorithms.interface import Algorithm
from fewsync.core.declarations import built
from fewsync.core.errors import InputError, unknown_name
from fewsync.core.settings import Seed, check_same, checked
from fewsync.experiments.baselines import BASELINES
from fewsync.experiments.comparison.search import Space, Span, dimension, has_spans, listed_points
from fewsync.experiments.comparison.variation import Combination, crossed
from fewsync.experiments.config import ComparisonSettings, Tuning, names_in
from fewsync.experiments.variants import with_settings
from fewsync.runs.comparison import FROM_PYTHON, ComparisonFolder, slug_of
from fewsync.runs.files import blamed_on
from fewsync.runs.history import count_rounds

_MAX_SEEDS = 1000
_FIXED_BY_A_PLAN = ("tuning_rounds", "confirm_rounds", "stop_trials")
_LONGER = 3
"""By default, the best trials are run again for this many times as long."""


@dataclass(frozen=True)
class PlannedMethod:
    """One method of a comparison: its label, its fixed settings and the space that it searches."""

    label: str
    fixed: dict[str, Any]
    space: Space

    def __post_init__(self) -> None:
        if len({isinstance(d, Span) and d.open for d in self.space.values()}) > 1:
            raise InputError(f"Of what {self.label} searches, all must be open ranges, or none.")

    @property
    def slug(self) -> str:
        return slug_of(self.label)

    @property
    def baseline(self) -> str | None:
        """The name "pooled" or "alone" if the method is that baseline, and otherwise None."""
        given = self.fixed["algorithm"]
        return next((n for n, cls in BASELINES.items() if type(given) is cls or given == n), None)

    @property
    def is_open(self) -> bool:
        """Whether the search starts at the algorithm's defaults, and may leave its ranges."""
        return any(isinstance(values, Span) and values.open for values in self.space.values())

    def as_written(self) -> dict[str, Any]:
        """Returns the method's settings in the form of its table in a TOML file."""
        searched = {n: d.as_written() if isinstance(d, Span) else d for n, d in self.space.items()}
        return self.fixed | searched


@dataclass(frozen=True)
class Plan:
    """What to compare, for one combination of the values of `vary`."""

    shared: dict[str, Any]
    """The settings of every run, by name. They always include `rounds`."""
    methods: list[PlannedMethod]
    seeds: list[int]
    tuning: Tuning
    combination: Combination = field(default_factory=lambda: crossed({})[0])
    common: dict[str, Any] = field(default_factory=dict)
    """The method settings that were given for all methods. A method added later gets them too."""

    @property
    def rounds(self) -> int:
        return int(self.shared["rounds"])

    def sharing(self, **settings: Any) -> "Plan":
        """Returns the same plan, with these `settings` for every run."""
        return replace(self, shared=self.shared | settings)


def plan_of(shared: dict[str, Any], methods: list[PlannedMethod], asked: Mapping[str, Any]) -> Plan:
    """Returns the checked plan. `asked` holds the user's seeds, and settings of `Tuning`."""
    if len({method.slug for method in methods}) < len(methods):
        labels = [method.label for method in methods]
        raise InputError(f"The methods' names must differ in letters or digits: {labels}.")
    tuning = built(Tuning, {name: value for name, value in asked.items() if name != "seeds"})
    tuning = replace(tuning, trials=_budget(methods, tuning, asked.get("trials")))
    if asked.get("tuning_rounds") is None:
        tuning = replace(tuning, tuning_rounds=min(tuning.tuning_rounds, shared["rounds"]))
    if asked.get("confirm_rounds") is None:
        longer = max(tuning.tuning_rounds, min(_LONGER * tuning.tuning_rounds, shared["rounds"]))
        tuning = replace(tuning, confirm_rounds=longer)
    return Plan(shared, methods, _seeds(asked.get("seeds")), tuning)


def check_baseline(plan: Plan, label: str | None) -> None:
    """Refuses, before any training, a baseline for the report that is not one of the methods."""
    if label not in (None, *(labels := [method.label for method in plan.methods])):
        raise unknown_name("baseline", str(label), labels)


def planned_method(
    label: str, table: Mapping[str, Any], algorithm: Algorithm, own: Collection[str], is_tuned: bool
) -> PlannedMethod:
    """Splits a method's `table` into its fixed settings and its values to search.

    `own` names the settings that belong to the `algorithm`. If the table has nothing to search, a
    tuned method searches the algorithm's default ranges, except for the settings that are fixed.
    """
    searched = {name for name, value in table.items() if isinstance(value, list | dict)}
    searched -= {"personal", "lora_ranks"} - set(own)  # The one value of each is a list.
    space: Space = {name: dimension(name, v) for name, v in table.items() if name in searched}
    fixed = {name: value for name, value in table.items() if name not in searched}
    if is_tuned and not space:
        hyperparameters = {name: value for name, value in fixed.items() if name in own}
        space = default_space(with_settings(algorithm, hyperparameters), fixed)
    return PlannedMethod(label, fixed, space)


def _seeds(asked: Any) -> list[int]:
    """Returns the list of seeds, given a count, a sequence, or either of those as text."""
    if isinstance(asked, str):
        seeds = [int(name) if name.isdecimal() else name for name in names_in(asked)]
        asked = seeds if "," in asked or not seeds else seeds[0]
    if not isinstance(asked, Sequence) or isinstance(asked, str):
        asked = range(checked("seeds", ComparisonSettings.seeds if asked is None else asked, Seed))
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


def _budget(methods: Sequence[PlannedMethod], tuning: Tuning, asked: int | None) -> int:
    """Returns the number of trials, which must be the same for every method."""
    tuned = [method for method in methods if method.space]
    if not tuned:
        return 0
    if not tuning.trials:
        raise InputError(f"{tuned[0].label} has values to search, so trials cannot be 0.")
    # A baseline whose one setting is fixed is no contender, and so may go untuned.
    if idle := next((each for each in methods if not (each.space or each.baseline)), None):
        raise InputError(
            f"{tuned[0].label} would be tuned, but {idle.label} has nothing left to search. "
            "Give it values to search, or set trials to 0."
        )
    trials = tuning.trials
    if tuning.search == "grid":
        sizes = [listed_points(m.space) for m in tuned if not has_spans(m.space)]
        trials = sizes[0] if sizes and asked is None else trials
        for method in tuned:
            points = listed_points(method.space)
            if trials % points if has_spans(method.space) else trials != points:
                raise InputError(
                    f"Every method gets {trials} trials, and {method.label}'s grid of {points} "
                    "does not make that. Change its values or trials, or set search to random."
                )
    return trials


def stored_tuning(folder: ComparisonFolder) -> dict[str, Any]:
    """Returns the settings of tuning that the plan in `folder` has fixed, if there is a plan.

    They are the defaults from then on, so that more rounds extend only the final runs.
    """
    stored = folder.read_plan() if folder.has_plan() else {}
    with blamed_on(folder.plan_path):
        settings = stored["settings"] if stored.get(FROM_PYTHON) else stored
        return {name: settings[name] for name in _FIXED_BY_A_PLAN if name in settings}


class Terms(NamedTuple):
    """The parts of a plan that its runs depend on."""

    settings: dict[str, Any]
    methods: dict[str, Any]
    seeds: list[int]
    rounds: int
    has_budget: bool = False
    """Whether the privacy noise was computed from a target ε and the number of rounds."""


def check_adds_to(stored: Terms, now: Terms, folder: ComparisonFolder, kept: Sequence[str]) -> None:
    """Raises `InputError` unless the plan `now` can go on with the `stored` plan's runs.

    `kept` has the slugs of the methods whose runs are to be used.
    """
    if now.seeds[: len(stored.seeds)] != stored.seeds:
        raise InputError(f"{folder.path} has seeds {stored.seeds}. More can only follow those.")
    check_same(stored.settings | {"trials": now.settings["trials"]}, now.settings, folder.path)
    if stored.has_budget and now.rounds != stored.rounds:
        raise InputError(
            f"The noise in {folder.path} spends its ε in {stored.rounds} rounds, so rounds cannot "
            f"be {now.rounds}."
        )
    if now.rounds < stored.rounds:
        finals = (folder.final(slug, seed) for slug in kept for seed in stored.seeds)
        if (done := max(map(count_rounds, finals), default=0)) > now.rounds:
            raise InputError(f"{folder.path} is at round {done}, so rounds cannot be {now.rounds}.")
