"""The plan of a comparison: its methods, its seeds, and the number and length of its trials.

A plan cannot give one method different data, cohorts or budget.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import tomli_w
from pydantic import BaseModel, ConfigDict, Field

from fewsync.algorithms.interface import Algorithm
from fewsync.core.errors import InputError
from fewsync.core.settings import Seed, checked
from fewsync.experiments.comparison.search import Space, Span, has_spans, listed_points
from fewsync.experiments.config import RunConfig, names_in, with_noise_fixed
from fewsync.experiments.resolving import resolve, validated
from fewsync.runs.comparison import slug_of
from fewsync.simulation.options import MAX_ROUNDS

OF_A_METHOD = {
    *("algorithm", "lr_decay", "compression", "local_epochs", "local_steps", "batch_size"),
    *("privacy_clip", "privacy_adaptive", "personal", "finetune_epochs", "finetune_lr"),
    *(name for name in RunConfig.model_fields if name.startswith("aggregator")),
}
"""The settings that may differ between methods, besides their hyperparameters."""

_TUNING_EVALUATIONS = 12

_DEFAULT_SEEDS, _MAX_SEEDS = 3, 1000


class Tuning(BaseModel):
    """The settings of tuning, which are the same for every method of a comparison."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    trials: int = Field(
        15,
        ge=0,
        le=10_000,
        description="The number of tuning runs for each method. With 0, nothing is tuned.",
    )
    search: Literal["grid", "random"] = Field(
        "grid", description="How tuning chooses the values to try: grid or random."
    )
    tuning_rounds: int = Field(
        100,
        ge=1,
        le=MAX_ROUNDS,
        description="The number of rounds in each trial. By default, a trial is never longer than "
        "a final run.",
    )
    tuning_share: float = Field(
        0.1,
        gt=0,
        lt=1,
        description="The share of the training data that is held out to score the trials.",
    )
    tuning_measure: Literal["validation_loss", "validation_accuracy"] = Field(
        "validation_loss",
        description="The score that picks the best trial: validation_loss or validation_accuracy.",
    )

    @property
    def eval_every(self) -> int:
        return max(1, self.tuning_rounds // _TUNING_EVALUATIONS)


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
    def is_open(self) -> bool:
        """Whether the search starts at the algorithm's defaults, and may leave its ranges."""
        return any(isinstance(values, Span) and values.open for values in self.space.values())

    def as_written(self) -> dict[str, Any]:
        """Returns the method's settings in the form of its table in a TOML file."""
        searched = {n: d.as_written() if isinstance(d, Span) else d for n, d in self.space.items()}
        return self.fixed | searched


@dataclass(frozen=True)
class ComparisonPlan:
    """A comparison as the command describes it: shared settings, methods, seeds and tuning."""

    shared: RunConfig
    methods: list[PlannedMethod]
    seeds: list[int]
    tuning: Tuning
    common: dict[str, Any]
    """The method settings that were given for all methods. A method added later gets them too."""

    def shared_settings(self) -> dict[str, Any]:
        others = OF_A_METHOD | {"hyperparameters", "label", "seed", "out"}
        return self.shared.model_dump(exclude=others, exclude_none=True)

    def final_config(self, method: PlannedMethod, chosen: dict[str, Any], seed: int) -> RunConfig:
        """Returns the configuration of a method's final run on `seed`, with the `chosen` values."""
        own = {"label": method.label, "seed": seed}
        return resolve(self.shared_settings(), method.fixed, chosen, own)

    def trial_config(self, method: PlannedMethod, trial: dict[str, Any]) -> RunConfig:
        """Returns the configuration of one trial, which is scored on validation data only."""
        return with_noise_fixed(self.final_config(method, trial, self.seeds[0])).model_copy(
            update={
                "rounds": self.tuning.tuning_rounds,
                "eval_every": self.tuning.eval_every,
                "validation_share": self.tuning.tuning_share,
                "evaluate_test": False,
                "patience": None,
            }
        )

    def to_toml(self, vary: Mapping[str, Sequence[Any]] | None = None) -> str:
        methods = {method.label: method.as_written() for method in self.methods}
        values = self.shared_settings() | self.common | {"seeds": self.seeds}
        values |= self.tuning.model_dump()
        if vary:
            for table in (values, *methods.values()):
                for key in vary.keys() & table.keys():
                    del table[key]
            values["vary"] = {key: ["none" if v is None else v for v in vary[key]] for key in vary}
        header = "# Written by fewsync. Run it again with: fewsync compare FILE\n"
        return header + tomli_w.dumps(values | {"methods": methods})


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
