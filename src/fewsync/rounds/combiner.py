"""Combines a round's updates by the mean, a clipped and noised mean, or a robust aggregator."""

import math
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from fewsync.algorithms.interface import Algorithm, Upload, takes_uploads
from fewsync.core.buffers import buffer_of
from fewsync.core.errors import InputError
from fewsync.core.layout import Layout
from fewsync.core.seeding import Purpose, derive
from fewsync.core.state import prefixed, under
from fewsync.robust.aggregators import GeometricMedian, Krum, Median, RobustRule
from fewsync.rounds.aggregate import Total, Update, check_same_shape, is_finite
from fewsync.rounds.personal import as_given
from fewsync.rounds.privacy import Mechanism, Noise, seeded_noise, system_noise


class Combiner:
    """Collects the updates of round `number` one at a time, and combines them for the server.

    With a privacy `mechanism`, each upload is clipped to the norm `clip`, and noise is added to the
    mean. With a robust `aggregator`, all the updates are held until `result` is called. Otherwise
    the result is the weighted mean. With `keeps_uploads`, that mean covers only the buffers, and
    each client's upload is put in `uploads`.
    """

    def __init__(
        self,
        number: int,
        seed: int,
        aggregator: RobustRule | None,
        mechanism: Mechanism | None,
        clip: float | None,
        noise: Noise = system_noise,
        keeps_uploads: bool = False,
    ) -> None:
        self._keeps_uploads, self.uploads = keeps_uploads, list[Upload]()
        self._number, self._seed = number, seed
        self._aggregator, self._mechanism = aggregator, mechanism
        self.clip = clip
        """The bound on an upload's norm. `result` replaces it with the next round's bound."""
        if mechanism is not None and mechanism.privacy.repeatable:
            noise = seeded_noise(derive(seed, Purpose.NOISE, number))
        self._noise, self._total, self._held = noise, Total(), list[Update]()

    def add(self, update: Update, weight: float, client: int, importance: float = 1.0) -> None:
        """Adds one client's update. `Upload` describes the other arguments."""
        if self._keeps_uploads:
            self.uploads.append(Upload(client, weight, under("upload", update), importance))
            update = prefixed("buffer", under("buffer", update))
        if self._aggregator is not None:
            self._held.append(update)
        elif self.clip is None:
            self._total.add(update, weight)
        elif update and is_finite(update.values()):  # A forged update may have overflowed.
            self._total.add_clipped(update, self.clip, next(iter(update.values())).new_ones(()))

    def add_total(self, total: Total) -> None:
        """Adds updates that an engine has already summed and, under privacy, clipped."""
        self._total.merge(total)

    def result(self, buffers: Mapping[str, Tensor], blank: Callable[[], Update]) -> Update | None:
        """Returns the update to step on, or None if there are too few updates for a step.

        `buffers` are the server's buffers, and `blank` returns zeros in the shape of an update.
        """
        if self._aggregator is not None:
            if len(self._held) < least_cohort(self._aggregator):
                return None
            seed = derive(self._seed, Purpose.BUCKETS, self._number)
            return _combine(self._aggregator, self._held, buffers, seed)
        if self._mechanism is None:
            return self._total.mean() if self._total.weight else None
        assert self.clip is not None
        sums = self._total.sums or blank()
        mean, self.clip = self._mechanism.release(sums, self._total.within, self.clip, self._noise)
        return mean


def check_can_see_uploads(algorithm: Algorithm, privacy: object, aggregator: object) -> None:
    """Refuses an algorithm that takes single uploads, if the run lets it see only one result."""
    if takes_uploads(algorithm) and (privacy is not None or aggregator is not None):
        why = (
            "an aggregator, which merges the uploads into one"
            if privacy is None
            else "privacy, whose noise protects only the sum of the uploads"
        )
        raise InputError(
            f"{type(as_given(algorithm)).__name__} needs each client's upload, since it overrides "
            f"apply_uploads. It cannot run with {why}."
        )


def least_cohort(aggregator: RobustRule) -> int:
    """Returns the fewest updates that `aggregator` can combine, allowing for its buckets."""
    return (aggregator.least_updates - 1) * aggregator.bucket + 1


def _combine(
    aggregator: RobustRule, updates: list[Update], buffers: Mapping[str, Tensor], seed: int
) -> Update:
    """Combines `updates` with `aggregator`, except that the entries of `_counts` take their median.

    The list `updates` is emptied, to free memory.
    """
    first = dict(sorted(updates[0].items()))
    for update in updates:
        if odd := update.keys() ^ first.keys():
            raise InputError(
                f"Only some clients send {min(odd)}, so the aggregator cannot compare them."
            )
        for name, value in update.items():
            check_same_shape(name, first[name].shape, value.shape)
    result = {
        name: Median()(torch.stack([update[name].flatten() for update in updates])).view_as(value)
        for name, value in _counts(aggregator, first, buffers).items()
    }
    if not (first := {name: value for name, value in first.items() if name not in result}):
        return result
    like = next(iter((under("upload", first) or first).values()))
    shapes = {name: value.shape for name, value in first.items()}
    layout = Layout(shapes, torch.promote_types(like.dtype, torch.float32))
    rows = like.new_empty(len(updates), layout.size, dtype=layout.dtype)
    for name, columns in layout.views(rows).items():
        torch.stack([update[name].to(layout.dtype) for update in updates], out=columns)
    updates.clear()
    views = layout.views(rows)
    scales = _shrink_buffers(views) if isinstance(aggregator, Krum | GeometricMedian) else {}
    parts = zip(layout.names, layout.split(aggregator(rows, seed)), strict=True)
    # The division makes a copy. A view in the server's state could keep all of `rows` alive.
    return result | {n: (part / scales.get(n, 1)).to(first[n].dtype) for n, part in parts}


def _shrink_buffers(columns: Mapping[str, Tensor]) -> dict[str, float]:
    """Scales buffers down in place, until clients differ no more in them than in the uploads.

    A running variance has the scale of the data, and would otherwise dominate every distance.
    Returns the factor for each scaled buffer, which is a power of two so that undoing it is exact.
    """
    buffers = [name for name in columns if name.startswith("buffer/")]
    if not buffers or len(buffers) == len(columns):
        return {}
    theirs = _spread(columns[name] for name in buffers)
    rest = _spread(value for name, value in columns.items() if name not in buffers)
    if not 0 < rest < theirs < math.inf:
        return {}
    scale = 2.0 ** math.floor(math.log2(rest / theirs))
    for name in buffers:
        columns[name].mul_(scale)
    return dict.fromkeys(buffers, scale)


def _spread(columns: Iterable[Tensor]) -> float:
    """Returns the clients' median distance from their median, which a minority cannot control."""
    squares = []
    for value in columns:
        rows = value.reshape(len(value), value[0].numel())
        centre = Median()(rows)
        squares.append(torch.stack([row.dist(centre) for row in rows]).cpu().double().square())
    return float(torch.stack(squares).sum(0).median().sqrt())


def _counts(aggregator: RobustRule, update: Update, buffers: Mapping[str, Tensor]) -> Update:
    """Returns the entries of `update` that are counts, which would dominate any distance.

    These are the integer and boolean buffers, such as BatchNorm's count of batches. For `Krum` and
    `GeometricMedian`, they also include single numbers that are uploaded beside vectors, such as
    FedNova's count of steps.
    """
    counts = {}
    dtypes = {name: buffer.dtype for name, buffer in buffers.items()}
    for key in under("buffer", update):
        if key != buffer_of(key):  # The buffer is new or resized, and this entry names its dtype.
            dtypes[buffer_of(key)] = getattr(torch, key.rpartition(".")[2])
    for key, change in under("buffer", update).items():
        dtype = dtypes.get(key)
        if dtype is None or not (dtype.is_floating_point or dtype.is_complex):
            counts[f"buffer/{key}"] = change
    upload = under("upload", update)
    if isinstance(aggregator, Krum | GeometricMedian) and any(
        v.numel() > 1 for v in upload.values()
    ):
        counts |= {f"upload/{name}": v for name, v in upload.items() if v.numel() == 1}
    return counts
