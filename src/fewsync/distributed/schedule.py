"""Keeps a rank's torch learning-rate schedulers at the run's step.

A scheduler counts its own calls. The run's step jumps past that count when a site joins late or
misses a sync, and when a slower rank ends its round early under ``sync_every="auto"``.
"""

import gc
import inspect
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch.optim.lr_scheduler import LRScheduler

from fewsync.core.errors import InputError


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
    """Tracks the schedulers that act on the parameter groups which `groups` returns."""

    def __init__(self, groups: Callable[[], Sequence[dict[str, Any]]]) -> None:
        self._groups = groups
        self._found: list[weakref.ref[LRScheduler]] | None = None
        self._recent = deque[list[int]](maxlen=3)
        self.place: Place | None = None
        """The schedulers' position at the start of the latest step."""
        self._adopted: Place | None = None

    def adopt(self, place: Place) -> None:
        """Makes the next call of `catch_up` continue from another site's position."""
        self._adopted, self._found = place, None

    def begin_step(self, steps: int) -> None:
        """Records the schedulers' position before a step. The run has taken `steps` so far."""
        self.catch_up(steps, has_called=True)
        outermost = self._schedulers()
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
        """Returns the outermost schedulers, in an order that is the same at every site."""
        if self._found is None or not all(reference() for reference in self._found):
            # An optimizer has no reference to its schedulers, so only the garbage collector can
            # list them.
            groups = self._groups()
            found = [
                each
                for each in gc.get_objects()
                if issubclass(type(each), LRScheduler)
                and getattr(getattr(each, "optimizer", None), "param_groups", None) is groups
            ]
            parts = [part for each in found for part in getattr(each, "_schedulers", ())]
            found.sort(key=lambda each: type(each).__name__)
            self._found = [weakref.ref(each) for each in found if each not in parts]
        return [scheduler for reference in self._found if (scheduler := reference())]


def _nested(schedulers: Sequence[LRScheduler]) -> Iterator[LRScheduler]:
    for scheduler in schedulers:
        yield scheduler
        yield from _nested(getattr(scheduler, "_schedulers", ()))
