"""The plan of a comparison. A plan cannot give one method different data, cohorts or budget."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import tomli_w
from pydantic import BaseModel, ConfigDict, Field

from fewsync.core.errors import InputError
from fewsync.experiments.comparison.search import Space, Span
from fewsync.experiments.config import RunConfig, with_noise_fixed
from fewsync.experiments.resolving import resolve
from fewsync.runs.comparison import slug_of
from fewsync.simulation.options import MAX_ROUNDS

OF_A_METHOD = {
    *("algorithm", "lr_decay", "compression", "local_epochs", "local_steps", "batch_size"),
    *("privacy_clip", "privacy_adaptive", "personal", "finetune_epochs", "finetune_lr"),
    *(name for name in RunConfig.model_fields if name.startswith("aggregator")),
}
"""The settings that may differ between methods, besides their hyperparameters."""

_TUNING_EVALUATIONS = 12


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
