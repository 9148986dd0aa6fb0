"""Whether the targets are classes or quantities, and how they become tensors."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewsync.core.errors import InputError
from fewsync.data.encoder import MAX_CLASSES, Categories, Quantity
from fewsync.data.notes import listing
from fewsync.data.options import TaskKind
from fewsync.data.preprocessing.arrays import scale_of
from fewsync.data.raw import Indices, Labels, RawData, Targets

_FEW_CLASSES = 20


def interpret(raw: RawData, task: TaskKind | None) -> Labels | NDArray[Any]:
    """The examples' classes, or else their quantities."""
    targets, guessed = raw.targets, _is_guessed(raw, task)
    numbers = None if isinstance(targets, Labels) else targets.numbers
    if numbers is not None:
        task = _guess(numbers, raw.is_table) if guessed else task
        if task == "regression":
            return numbers
    classes = targets if isinstance(targets, Labels) else _found_classes(raw, targets, guessed)
    if task == "regression":
        raise InputError(
            f"task does not apply, because the targets are classes such as {classes.names[0]!r}."
        )
    return classes


def fit_target(
    raw: RawData, targets: Labels | NDArray[Any], train: Indices, task: TaskKind | None
) -> tuple[Quantity | Categories, str]:
    """How the targets become tensors, and a note on that."""
    name = raw.target_name
    target: Quantity | Categories
    if isinstance(targets, Labels):
        target = Categories(name, targets.values or targets.names)
        kind, detail = f"{len(targets.names):,} classes", f": {listing(targets.names)}"
        detail += targets.remark
    else:
        target, kind = _quantity(raw, targets, train), "regression"
        detail = f", standardised by mean {target.mean:.7g} and deviation {target.deviation:.7g}"
    if _is_guessed(raw, task):
        kind, detail = f"{kind} (task inferred)", detail + _advice(isinstance(targets, Labels))
    return target, f"{name}: target, {kind}{detail}" if name else f"Targets: {kind}{detail}"


def _is_guessed(raw: RawData, task: TaskKind | None) -> bool:
    return task is None and isinstance(raw.targets, Targets) and raw.targets.ambiguous


def _guess(numbers: NDArray[Any], is_table: bool) -> TaskKind:
    """Many whole numbers are mostly ages or counts in a table, and class indices in an array."""
    if numbers.dtype.kind == "f" and (numbers % 1).any():
        return "regression"
    distinct = len(np.unique(numbers))
    few, recur = distinct <= _FEW_CLASSES, 2 * distinct <= len(numbers)
    if is_table:
        return "classification" if few and (recur or distinct <= 2) else "regression"
    if few or (recur and numbers.min() >= 0 and numbers.max() < 2 * distinct):
        return "classification"
    raise InputError(
        f"The targets are {distinct:,} different whole numbers from {numbers.min():g} to "
        f"{numbers.max():g}, which could be classes or quantities. "
        "Set task to 'classification' or 'regression'."
    )


def _found_classes(raw: RawData, targets: Targets, guessed: bool) -> Labels:
    classes = targets.as_classes()
    count = len(classes.names)
    if count == 1:
        raise _nothing_to_learn(raw, f"only one class, {classes.names[0]!r}")
    if count > MAX_CLASSES:
        raise InputError(f"{count:,} classes are past the limit of {MAX_CLASSES:,}.")
    if raw.is_table and count == len(classes.codes):
        raise InputError(
            f"The target {raw.target_name!r} differs in every row, so it is not classes"
            f"{_advice(classes=True) if guessed else ''}."
        )
    return classes


def _quantity(raw: RawData, numbers: NDArray[Any], train: Indices) -> Quantity:
    # The two deviations can differ in their last bit, and a stored run needs its own to resume.
    if raw.is_table:
        mean, deviation = float(numbers[train].mean()), float(numbers[train].std())
        constant = not (deviation and np.ptp(numbers[train]))
    else:
        scale = scale_of(numbers[train, None], numbers[:, None])
        (mean,), (deviation,), constant = scale.mean, scale.deviation, (numbers == numbers[0]).all()
    if constant:
        raise _nothing_to_learn(raw, "one value in all training rows")
    return Quantity(raw.target_name, mean, deviation)


def _nothing_to_learn(raw: RawData, has: str) -> InputError:
    named = f" {raw.target_name!r}" if raw.target_name else ""
    return InputError(f"The target{named} has {has}, so there is nothing to learn.")


def _advice(classes: bool) -> str:
    other, meaning = ("regression", "quantities") if classes else ("classification", "classes")
    return f"; that is a guess, so set task to {other!r} if the values are {meaning}"
