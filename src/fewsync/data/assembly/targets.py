"""Whether targets are classes or quantities, and which class each is."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewsync.core.errors import InputError
from fewsync.data.assembly.request import Task
from fewsync.data.encoder import Label

MAX_CLASSES = 100_000
_FEW_CLASSES = 20


class Targets(NamedTuple):
    values: NDArray[Any]
    """One an example: indices into `class_names` or, if there are none, quantities."""
    class_names: tuple[str, ...]
    guessed: bool = False
    """Whether they could as well be read for the other task."""
    labels: tuple[Label, ...] = ()
    """The classes as the source has them, if not as text."""


def targets_from(values: NDArray[Any], task: Task | None) -> Targets:
    is_one_hot = values.ndim == 2 and values.shape[1] > 1
    values = one_a_row(values)
    if task == "regression" and values.dtype.kind not in "biuf":
        raise InputError(f"Regression needs numbers as targets, not {str(values[0])!r}.")
    names, indices = numbered(values, "targets")
    if len(names) < 2:
        raise InputError(f"Every target is {names[0]}, so there is nothing to learn.")
    guessed = task is None and values.dtype.kind in "iuf" and not is_one_hot
    if (task or _evident_task(values, len(names))) == "regression":
        return Targets(values, (), guessed)
    if len(names) > MAX_CLASSES:
        raise InputError(f"{len(names):,} classes are past the limit of {MAX_CLASSES:,}.")
    labels = np.unique(values).tolist() if values.dtype.kind in "biuf" else ()
    return Targets(indices, names, guessed, tuple(labels))


def about_guess(classes: bool) -> str:
    """The end of a note on a task that nobody named."""
    other, meaning = ("regression", "quantities") if classes else ("classification", "classes")
    return f"; that is a guess, so set task to {other!r} if the values are {meaning}"


def numbered(values: NDArray[Any], what: str) -> tuple[tuple[str, ...], NDArray[np.int64]]:
    """The distinct values as text, in their sorted order, and each value's index among them."""
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1 or values.dtype.kind not in "biufSUO":
        raise InputError(
            f"The {what} must be one number or name an example, "
            f"not {values.dtype} of shape {values.shape}."
        )
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        row = np.isfinite(values).argmin()
        raise InputError(f"The {what} include {values[row]}, first at index {row:,}.")
    distinct, indices = np.unique(values, return_inverse=True)
    return tuple(map(label_name, distinct.tolist())), indices.astype(np.int64, copy=False)


def label_name(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def one_a_row(values: NDArray[Any]) -> NDArray[Any]:
    """A column as a vector, and one-hot rows as their classes. Anything else is left as it is."""
    if values.ndim > 1 and values.size == len(values):
        return values.reshape(-1)
    if values.ndim != 2 or values.dtype.kind not in "biuf":
        return values
    is_one_hot = ((values == 0) | (values == 1)).all() and (values.sum(1) == 1).all()
    return values.argmax(1) if is_one_hot else values


def _evident_task(values: NDArray[Any], distinct: int) -> Task:
    if values.dtype.kind not in "iuf":
        return "classification"
    if values.dtype.kind == "f" and (values % 1).any():
        return "regression"
    counts_from_zero = values.min() >= 0 and values.max() < 2 * distinct
    if distinct <= _FEW_CLASSES or (counts_from_zero and 2 * distinct <= len(values)):
        return "classification"
    raise InputError(
        f"The targets are {distinct:,} different whole numbers from {values.min():g} to "
        f"{values.max():g}, which could be classes or quantities. "
        "Set task to 'classification' or 'regression'."
    )
