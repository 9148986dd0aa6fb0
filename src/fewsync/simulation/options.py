"""The checked settings of a simulation. The docstring of `simulate` describes each one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, Self, TypeAlias

import numpy as np

from fewsync.adapters.examples import Examples
from fewsync.adapters.objective import Loss
from fewsync.core.errors import InputError
from fewsync.core.settings import (
    Count,
    Decay,
    NonNegative,
    Range,
    Seed,
    Settings,
    checked,
    settings_of,
)
from fewsync.engines.choice import EngineName
from fewsync.engines.engine import Augment
from fewsync.robust.aggregators import RobustRule, as_aggregator
from fewsync.robust.attacks import Attack
from fewsync.rounds.compress import Compression
from fewsync.rounds.personal import checked_patterns
from fewsync.rounds.privacy import Privacy, checked_privacy

Metric: TypeAlias = Callable[[Any, Any], Any]
Sampler: TypeAlias = Callable[[int, np.random.Generator], Sequence[int] | Mapping[int, float]]

MAX_ROUNDS = 10**9
RoundCount = Annotated[int, Range(1, MAX_ROUNDS, "[]")]
LocalWork = Annotated[int, Range(1, 10**6, "[]")]
_MAX_DRAWS = 10**8
"""The most examples that a client may see in a round.

Their order is drawn all at once, and takes memory.
"""

# These settings may change when a run resumes, since they affect its result by rounding at most.
FREE_ON_RESUME = {"rounds", "engine", "workers", "memory_budget", "checkpoint_every", "metrics"}


@dataclass(frozen=True, kw_only=True)
class Options(Settings):
    """The keyword arguments of `simulate` that control training, after they have been checked."""

    rounds: RoundCount
    clients_per_round: Count | None
    local_epochs: LocalWork | None
    local_steps: LocalWork | None
    batch_size: Count | None
    drop_last: bool
    collate_fn: Callable[[list[Any]], Any] | None
    loss: Loss
    weighting: Literal["examples", "uniform"]
    lr_decay: Annotated[float, Range(0, 1, "(]")]
    lr_schedule: Callable[[int], float] | None
    sampler: Sampler | None
    drop_rate: Decay
    augment: Augment | None
    compression: Compression | None
    privacy: Privacy | None
    aggregator: RobustRule | None
    attack: Attack | None
    personal: tuple[str, ...]
    finetune_epochs: Annotated[int, Range(0, 10**6, "[]")]
    finetune_lr: NonNegative | None
    eval_every: Count
    metrics: Mapping[str, Metric]
    patience: Count | None
    diagnostics: bool
    seed: Seed
    engine: EngineName
    workers: int | Literal["auto"]
    memory_budget: Count | None
    autocast: bool
    checkpoint_every: Count | None

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        """Builds the options from `simulate`'s arguments, converting each to one standard form."""
        given = {field.name: arguments[field.name] for field in fields(cls)}
        if given["local_epochs"] is None and given["local_steps"] is None:
            given["local_epochs"] = 1
        if isinstance(given["batch_size"], str):
            checked("batch_size", given["batch_size"], Literal["full"])
            given["batch_size"] = None
        given["privacy"] = checked_privacy(given["privacy"])
        given["aggregator"] = as_aggregator(given["aggregator"])
        given["personal"] = checked_patterns(given["personal"])
        given["metrics"] = given["metrics"] or {}
        return cls(**given)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.workers != "auto":
            checked("workers", self.workers, Annotated[int, Range(1, 1024, "[]")])
        if self.local_epochs is not None and self.local_steps is not None:
            raise InputError("Give local_epochs or local_steps, not both.")
        if self.sampler is not None and self.clients_per_round is not None:
            raise InputError("A sampler chooses the cohort, so leave clients_per_round out.")
        for name in self.metrics.keys() & {"loss", "accuracy"}:
            raise InputError(f"A metric cannot be called {name!r}: the history has that already.")
        if self.attack is not None and not isinstance(self.attack, Attack):
            raise InputError(
                f"attack must be such as fewsync.robust.SignFlip([0, 3]), not {self.attack!r}."
            )
        if self.privacy is not None and self.sampler is not None:
            raise InputError(
                "privacy is accounted for clients that join each round independently, so it cannot "
                "take a sampler. Give clients_per_round."
            )
        if self.privacy is not None and self.attack is not None and self.attack.sees_others:
            raise InputError(
                f"The attack {type(self.attack).__name__} repeats what honest clients send, so one "
                "of them could move the sum by more than the clip, which voids the privacy."
            )
        if self.personal and self.patience is not None:
            raise InputError(
                "patience returns the model of an earlier round, but the clients' personal tensors "
                "of that round are not kept. Leave out patience or personal."
            )
        if self.finetune_lr is not None and not self.finetune_epochs:
            raise InputError("finetune_lr needs finetune_epochs.")

    @property
    def counts_equally(self) -> bool:
        """Whether every client has the same weight in the mean, whatever its size."""
        return self.weighting == "uniform" or bool(self.privacy) or self.aggregator is not None

    def steps(self, examples: Examples) -> int:
        """Returns the number of local steps that a client with these examples takes in a round."""
        steps = self.local_steps or (self.local_epochs or 1) * examples.batches
        batch = examples.batch_size
        if steps * batch > _MAX_DRAWS:
            raise InputError(
                f"A client would see {steps * batch:,} examples in a round, and the limit is "
                f"{_MAX_DRAWS:,}. Take fewer local steps, over more rounds."
            )
        return steps

    def weight(self, size: int) -> int:
        """Returns the weight in the mean of a client that has `size` examples."""
        return min(size, 1) if self.counts_equally else size

    def rate_factor(self, round_number: int) -> float:
        """Returns the factor that `lr_decay` and `lr_schedule` put on a round's learning rate."""
        factor = self.lr_decay ** (round_number - 1)
        if self.lr_schedule is not None:
            name, value = f"lr_schedule({round_number})", float(self.lr_schedule(round_number))
            factor *= checked(name, value, Annotated[float, Range(0)])
        return factor

    def identity(self) -> dict[str, Any]:
        """Returns the settings that a resumed run must share with the original, as flat JSON."""
        identity: dict[str, Any] = {}
        for name in (field.name for field in fields(self) if field.name not in FREE_ON_RESUME):
            value = getattr(self, name)
            if name in ("privacy", "aggregator", "attack"):
                identity |= settings_of(name, value)
            else:
                identity[name] = "given" if callable(value) else value
        if self.attack is not None:
            identity["attack.clients"] = list(self.attack.clients)
        return identity | {"personal": list(self.personal) or None}

    def code(self) -> dict[str, Any]:
        """Returns the options that may be the user's own code, keyed by their names in messages."""
        names = ("loss", "lr_schedule", "sampler", "augment", "collate_fn", "aggregator", "attack")
        return {f"the {n}": value for n in names if (value := getattr(self, n)) is not None}
