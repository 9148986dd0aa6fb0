"""The column to predict: classes, or a number."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import numpy as np

from fewsync.core.errors import InputError
from fewsync.data.assembly.targets import Targets, about_guess
from fewsync.data.encoder import Categories, Label, Number
from fewsync.data.tables.labels import read_labels
from fewsync.data.tables.limits import check_limit
from fewsync.data.tables.numbers import NumberReader, all_whole, are_padded, varies
from fewsync.data.tables.table import Column, Floats, Mask, listing

TASKS = ("classification", "regression")
_MAX_INFERRED_CLASSES = 20


@dataclass(frozen=True)
class Target:
    """The rows of the target column that have a value."""

    column: Column
    numbers: Floats | None
    task: str | None

    @classmethod
    def read(cls, column: Column, reader: NumberReader, task: str | None) -> tuple[Self, Mask]:
        """Also says which rows those are."""
        task = task or ("classification" if column.categorical else None)
        numbers = reader.read(
            column, required=task == "regression", labels=task == "classification"
        )
        rows = column.filled if numbers is None else ~np.isnan(numbers)
        return cls(column.take(rows), None if numbers is None else numbers[rows], task), rows

    def encode(self, train: Mask) -> tuple[Targets, Number | Categories, str]:
        """The targets, how they become tensors, and a note."""
        name, numbers = self.column.name, self.numbers
        padded = numbers is None and self.column.is_text and are_padded(self.column.cells.unique())
        guessed = self.task is None and (numbers is not None or padded)
        inferred = " (task inferred)" if guessed else ""
        if numbers is not None and (self.task or _infer_task(numbers)) == "regression":
            if not varies(numbers[train]):
                raise InputError(f"The target {name!r} has one value in all training rows.")
            mean, deviation = numbers[train].mean(), numbers[train].std()
            scale = f"standardised by mean {mean:.7g} and deviation {deviation:.7g}"
            advice = about_guess(classes=False) if guessed else ""
            note = f"target, regression{inferred}, {scale}{advice}"
            return Targets(numbers, ()), Number(name, float(mean), float(deviation)), note

        names, codes, remark = read_labels(self.column, numbers)
        advice = about_guess(classes=True) if guessed else ""
        check_limit(len(names), "classes")
        if len(names) == 1:
            raise InputError(f"The target {name!r} has only one class, {names[0]!r}.")
        if len(names) == len(codes):
            raise InputError(
                f"The target {name!r} differs in every row, so it is not classes{advice}."
            )
        note = f"target, {len(names):,} classes{inferred}: {listing(names)}{remark}{advice}"
        return Targets(codes, names), Categories(name, self._labels(names)), note

    def _labels(self, names: tuple[str, ...]) -> tuple[Label, ...]:
        """The classes with the type that they have in the source."""
        if self.column.boolean:
            return tuple(name == "true" for name in names)
        if self.numbers is not None:
            for kind in (int, float):
                with suppress(ValueError):
                    return tuple(map(kind, names))
        return names


def _infer_task(numbers: Floats) -> str:
    few = len(np.unique(numbers)) <= min(_MAX_INFERRED_CLASSES, max(2, len(numbers) / 2))
    return "classification" if few and all_whole(numbers) else "regression"
