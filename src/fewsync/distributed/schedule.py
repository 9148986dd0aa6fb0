"""Keeps a rank's torch learning-rate schedulers at the run's step.

A scheduler counts its own calls. The run's step jumps past that count when a site joins late or
misses a sync, and when a slower rank ends its round early under ``sync_every="auto"``.
"""

import inspect
import logging
import warnings
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fewsync.core.errors import InputError

logger = logging.getLogger("fewsync")


class Place(NamedTuple):
    """The position of a rank's schedulers, in a form that can be sent to another site."""

    steps: int
    """The run's steps at that moment."""
    rates: list[tuple[float, float]]
    """Each parameter group's rate, and the rate that its schedule began from."""
    counters: list[tuple[str, dict[str, float]]]
    """The class and the numeric attributes of each scheduler, including nested ones."""
    per_step: list[bool]
    """Whether each outermost scheduler is called on every step, and not once an epoch."""


class Schedule:
    """Moves the `schedulers`, which act on the parameter groups that `groups` returns.

    `schedulers` is the collection that `LocalOptimizer.add_scheduler` fills, so it may grow later.
    """

    def __init__(
        self, groups: Callable[[], Sequence[dict[str, Any]]], schedulers: Collection[LRScheduler]
    ) -> None:
        self._groups, self._added = groups, schedulers
        self._recent = deque[list[int]](maxlen=3)
        self.place: Place | None = None
        """The schedulers' position at the start of the latest step."""
        self._adopted: Place | None = None
        self._has_warned = False

    def adopt(self, place: Place) -> None:
        """Makes the next call of `catch_up` continue from another site's position."""
        self._adopted = place

    def begin_step(self, steps: int) -> None:
        """Records the schedulers' position before a step. The run has taken `steps` so far."""
        self.catch_up(steps, has_called=True)
        if not (outermost := self._schedulers()):
            self._warn_of_unknown_scheduler()
        # A ChainedScheduler has no count, so its first part's is used.
        counts = [
            [p.last_epoch for p in _nested([s]) if "last_epoch" in vars(p)] for s in outermost
        ]
        self._recent.append([each[0] if each else 0 for each in counts])
        per_step = [len(set(seen)) == len(seen) > 1 for seen in zip(*self._recent, strict=False)]
        rates = [(float(g["lr"]), float(g.get("initial_lr", 0))) for g in self._groups()]
        counters = [
            (type(each).__name__, {n: v for n, v in vars(each).items() if type(v) in (int, float)})
            for each in _nested(outermost)
        ]
        self.place = Place(steps, rates, counters, per_step)

    def catch_up(self, steps: int, has_called: bool = False) -> None:
        """Moves the schedulers to where they would be if this rank had taken all `steps` itself.

        `has_called` says whether the script has called them since the latest step began.
        """
        if self._adopted is not None:
            self._load(self._adopted)
            self.place, self._adopted, has_called = self._adopted, None, False
        if self.place is None or (missed := steps - self.place.steps - has_called) <= 0:
            return
        pairs = zip(self._schedulers(), self.place.per_step, strict=False)
        stepped = [scheduler for scheduler, per_step in pairs if per_step]
        # A scheduler that follows a metric, such as ReduceLROnPlateau, has no steps to make up.
        stepped = [s for s in stepped if "metrics" not in inspect.signature(s.step).parameters]
        with warnings.catch_warnings():  # torch objects if the optimizer has yet to take a step.
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for scheduler in stepped * missed:
                scheduler.step()
        self.place = self.place._replace(steps=self.place.steps + missed)

    def _load(self, place: Place) -> None:
        if not (schedulers := list(_nested(self._schedulers()))):
            return
        ours, theirs = [type(s).__name__ for s in schedulers], [name for name, _ in place.counters]
        if ours != theirs:
            raise InputError(
                f"This site cannot continue the run's learning-rate schedule: its schedulers are "
                f"{ours}, and the run's are {theirs}. Give every site the same ones."
            )
        for group, (rate, initial) in zip(self._groups(), place.rates, strict=True):
            scale = float(group.get("initial_lr", initial)) / initial if initial else 1
            group["lr"] = group["lr"] * 0 + rate * scale  # A rate that is a tensor stays one.
        for scheduler, (_, counters) in zip(schedulers, place.counters, strict=True):
            vars(scheduler).update(counters, _last_lr=[group["lr"] for group in self._groups()])

    def _schedulers(self) -> list[LRScheduler]:
        """Returns the schedulers that are not part of another, as in a `SequentialLR`."""
        parts = [part for each in self._added for part in _nested([each]) if part is not each]
        return [each for each in self._added if each not in parts]

    def _warn_of_unknown_scheduler(self) -> None:
        # A torch scheduler writes "initial_lr" into the groups of its optimizer.
        if not self._has_warned and any("initial_lr" in group for group in self._groups()):
            self._has_warned = True
            logger.warning(
                "fewsync: this optimizer has a learning-rate scheduler, which will fall behind the "
                "run if this rank joins late or takes fewer steps than another. Call "
                "optimizer.add_scheduler(scheduler) to keep it at the run's step."
            )


def is_scheduler_of(optimizer: Optimizer, scheduler: object) -> bool:
    """Returns whether `scheduler` is a torch scheduler that sets the rates of `optimizer`."""
    return (
        isinstance(scheduler, LRScheduler)
        and scheduler.optimizer.param_groups is optimizer.param_groups
    )


def _nested(schedulers: Sequence[LRScheduler]) -> Iterator[LRScheduler]:
    for scheduler in schedulers:
        yield scheduler
        yield from _nested(getattr(scheduler, "_schedulers", ()))
