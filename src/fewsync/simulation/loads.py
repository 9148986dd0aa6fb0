"""Fingerprints of the data that a run loads as it goes: `Dataset`s and lazy clients.

Such data may be far larger than the part that a run reads. So the run records each load that
contains an example which it has not seen before, with a checksum of the result. Before it resumes,
the run repeats those loads and compares the checksums. Examples that it never read cannot have
affected its result.
"""

from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fewsync.adapters.batch import Batch
from fewsync.adapters.examples import DatasetExamples, Examples, TensorExamples
from fewsync.core.errors import InputError
from fewsync.core.state import State
from fewsync.core.storage import checksum
from fewsync.simulation.fingerprint import fingerprint

_ROWS_LOADED_TWICE = 8
"""This many rows of each set are loaded twice, to see whether one seed gives the same examples."""


class Role(IntEnum):
    """The part that a set of examples plays in a run. Checkpoints store these numbers."""

    CLIENT = 0
    VALIDATION = 1
    TEST = 2
    CLIENT_TEST = 3


class _Kind(IntEnum):
    SET = 0
    """The checksum covers a set's tensors, or a `Dataset`'s length."""
    BATCH = 1
    OBJECT = 2
    """The checksum covers the `Dataset` object, because its examples differ from load to load."""


class Load(NamedTuple):
    """One recorded load: the set that was read, its rows and seed, and the result's checksum."""

    role: int
    number: int
    kind: int
    seed: int
    checksum: int
    rows: tuple[int, ...] = ()


Opener = Callable[[Role, int], Examples]


class Loads:
    """Records the loads of one run, on one rank."""

    def __init__(self) -> None:
        self.noted: list[Load] = []
        self._rows: dict[tuple[int, int], set[int]] = {}
        self._irregular: set[tuple[int, int]] = set()

    def watched(self, examples: Examples, role: Role, number: int = 0) -> Examples:
        """Returns `examples` in a form that records its loads."""
        if (role, number) not in self._rows:
            self._rows[role, number] = set()
            self.noted.append(Load(role, number, _Kind.SET, 0, _of_set(examples)))
        if isinstance(examples, DatasetExamples):
            return _Watched(examples, self, (role, number))
        return examples

    def note(
        self, key: tuple[int, int], examples: DatasetExamples, rows: Tensor, seed: int, batch: Batch
    ) -> None:
        """Records the load of `batch`, if it contains a row that the run has not seen before."""
        seen, listed = self._rows[key], tuple(rows.tolist())
        if key in self._irregular or seen.issuperset(listed):
            return
        found = _of_batch(batch)
        if len(seen) < _ROWS_LOADED_TWICE and found != _of_batch(examples.take(rows, seed)):
            self._irregular.add(key)
            self.noted.append(Load(*key, _Kind.OBJECT, 0, _of_object(examples)))
        else:
            self.noted.append(Load(*key, _Kind.BATCH, seed, found, listed))
        seen.update(listed)

    def restore(self, loads: Iterable[Load]) -> None:
        """Adds the loads that an earlier part of the run recorded."""
        for load in loads:
            self.noted.append(load)
            self._rows.setdefault((load.role, load.number), set()).update(load.rows)
            if load.kind == _Kind.OBJECT:
                self._irregular.add((load.role, load.number))


def watched(loads: Loads | None, examples: Examples, role: Role, number: int = 0) -> Examples:
    """Returns a set that is opened only once, in a form that records its loads if that is needed.

    A set of tensors needs no record, because the run's identity covers all of it.
    """
    if loads is None or isinstance(examples, TensorExamples):
        return examples
    return loads.watched(examples, role, number)


class _Watched(Examples):
    def __init__(self, examples: DatasetExamples, loads: Loads, key: tuple[int, int]) -> None:
        super().__init__(examples.name, examples.size, examples.batching)
        self._examples, self._loads, self._key = examples, loads, key
        self.check_labels = examples.check_labels  # type: ignore[method-assign]

    def take(self, indices: Tensor, seed: int) -> Batch:
        batch = self._examples.take(indices, seed)
        self._loads.note(self._key, self._examples, indices, seed, batch)
        return batch


def pack_loads(loads: Iterable[Load]) -> State:
    """Converts `loads` into tensors for a checkpoint."""
    if not (ordered := sorted(set(loads))):
        return {}
    table = np.array([(*load[:-1], len(load.rows)) for load in ordered], np.uint64)
    rows = torch.tensor([row for load in ordered for row in load.rows], dtype=torch.int64)
    return {"loads/table": torch.from_numpy(table.view(np.int64)), "loads/rows": rows}


def unpack_loads(tensors: State) -> Iterator[Load]:
    """Yields the loads that `pack_loads` stored among a checkpoint's tensors."""
    if "loads/table" in tensors:
        table = tensors["loads/table"].cpu().numpy().view(np.uint64).tolist()
        parts = tensors["loads/rows"].split([entry[-1] for entry in table])
        for (role, number, kind, seed, found, _), rows in zip(table, parts, strict=True):
            yield Load(role, number, kind, seed, found, tuple(rows.tolist()))


def check_loads(loads: Iterable[Load], open_set: Opener, place: object) -> None:
    """Repeats `loads`, and refuses to resume the run in `place` if any result has changed."""
    ordered, key = sorted(set(loads)), None
    irregular = {(load.role, load.number) for load in ordered if load.kind == _Kind.OBJECT}
    for load in ordered:
        if key != (load.role, load.number):
            key, examples = (load.role, load.number), open_set(Role(load.role), load.number)
            examples = examples._examples if isinstance(examples, _Watched) else examples
        if load.kind == _Kind.SET:
            found = _of_set(examples)
        elif load.kind == _Kind.OBJECT:
            found = _of_object(examples)
        elif key in irregular:
            continue
        else:
            found = _of_batch(examples.take(torch.tensor(load.rows), load.seed))
        if found != load.checksum:
            raise InputError(
                f"Cannot resume {place}: the data changed since the run began, in {examples.name}. "
                "Restore it, or use another folder. If the data is random, draw it from the global "
                "generators of torch, NumPy or Python, which fewsync seeds."
            )


def sampled_checksum(sets: Iterable[Examples], most: int) -> int:
    """Returns a checksum of every tensor set, and of about `most` examples from the `Dataset`s."""
    sets, total = [each._examples if isinstance(each, _Watched) else each for each in sets], 0
    for examples in sets:
        found = [_of_set(examples)]
        if isinstance(examples, DatasetExamples) and examples.size:
            count = min(examples.size, max(2, most // len(sets)))
            rows = torch.linspace(0, examples.size - 1, count, dtype=torch.float64).long()
            batches = rows.split(min(examples.batch_size, 64))
            once, again = ([_of_batch(examples.take(b, 0)) for b in batches] for _ in range(2))
            found += once if once == again else [_of_object(examples)]
        total = checksum([torch.tensor(found)], total)
    return total


def _of_set(examples: Examples) -> int:
    if isinstance(examples, TensorExamples):
        return _of_batch(examples.whole)
    return len(examples._dataset) if isinstance(examples, DatasetExamples) else examples.size


def _of_batch(batch: Batch) -> int:
    others = [leaf for leaf in batch.leaves if not isinstance(leaf, Tensor)]
    return checksum(batch.tensors) ^ (fingerprint(others) if others else 0)


def _of_object(examples: Examples) -> int:
    return fingerprint(getattr(examples, "_dataset", None), draws=False)
