"""The column to predict: classes, or a number."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fewsync.core.errors import InputError
from fewsync.data.assembly.targets import about_guess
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

    def encode(self, train: Mask) -> tuple[Tensor, tuple[str, ...], str]:
        """The targets, the names of the classes if there are any, and a note."""
        name, numbers = self.column.name, self.numbers
        padded = numbers is None and self.column.is_text and are_padded(self.column.cells.unique())
        guessed = self.task is None and (numbers is not None or padded)
        inferred = " (task inferred)" if guessed else ""
        if numbers is not None and (self.task or _infer_task(numbers)) == "regression":
            if not varies(numbers[train]):
                raise InputError(f"The target {name!r} has one value in all training rows.")
            mean, deviation = numbers[train].mean(), numbers[train].std()
            scaled = torch.from_numpy((numbers - mean) / deviation).float()[:, None]
            scale = f"standardised by mean {mean:.7g} and deviation {deviation:.7g}"
            advice = about_guess(classes=False) if guessed else ""
            return scaled, (), f"target, regression{inferred}, {scale}{advice}"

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
        return torch.from_numpy(codes), names, note


def _infer_task(numbers: Floats) -> str:
    few = len(np.unique(numbers)) <= min(_MAX_INFERRED_CLASSES, max(2, len(numbers) / 2))
    return "classification" if few and all_whole(numbers) else "regression"
