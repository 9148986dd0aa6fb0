"""Decides whether the targets are classes or quantities, and how they become tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewsync.core.errors import InputError
from fewsync.data.encoder import MAX_CLASSES, Categories, Quantity
from fewsync.data.notes import listing
from fewsync.data.options import TaskKind
from fewsync.data.preprocessing.arrays import scale_of
from fewsync.data.raw import Labels, RawData, Targets
from fewsync.data.spellings import label_name, match
from fewsync.data.splits import Indices

FEW_CLASSES = _MANY_ROWS = 20


def interpret(raw: RawData, task: TaskKind | None) -> Labels | NDArray[Any]:
    """Returns the targets as `Labels` for classification, or as an array for regression."""
    targets, guessed = raw.targets, _is_guessed(raw, task)
    numbers = None if isinstance(targets, Labels) else targets.numbers
    if numbers is not None:
        task = guess_task(numbers, raw.is_table) if guessed else task
        if task == "regression":
            return numbers
    classes = targets if isinstance(targets, Labels) else _found_classes(raw, targets, guessed)
    if isinstance(targets, Labels) and raw.clients is not None and raw.clients_are_files:
        check_classes_are_shared(raw.target_name, classes, raw.clients, are_files=True)
    if task == "regression":
        raise InputError(
            f"task does not apply, because the targets are classes such as {classes.names[0]!r}."
        )
    return classes


def as_known(raw: RawData, known: Quantity | Categories) -> Labels | NDArray[Any]:
    """Returns the targets as an array for regression, or as `Labels` with the `known` classes.

    If the list of classes is partial, the other classes get codes past its end.
    """
    if isinstance(known, Quantity):
        return interpret(raw, "regression")
    own = raw.targets if isinstance(raw.targets, Labels) else raw.targets.as_classes()
    codes = class_indices(own.names, known)[own.codes.astype(np.int64)]
    return Labels(class_names(known), codes)


def class_indices(names: Sequence[str], known: Categories) -> Indices:
    if tuple(names) == class_names(known):  # Two classes of a published set may share a name.
        return np.arange(len(names))
    indices = np.array(match(names, known), np.int64)
    if known.partial:
        return np.where(indices < 0, known.width + np.arange(len(names)), indices)
    if (indices < 0).any():
        raise InputError(
            f"The data has the class {names[int(indices.argmin())]!r}, which is none of the known "
            f"classes {listing(class_names(known))}. Correct it, or use a schema that lists it "
            "among the classes or their aliases."
        )
    return indices


def class_names(known: Categories) -> tuple[str, ...]:
    names = map(label_name, known.labels)
    return tuple(
        name.lower() if isinstance(label, bool) else name
        for name, label in zip(names, known.labels, strict=True)
    )


def check_classes_are_shared(
    target: str, classes: Labels, clients: Labels, are_files: bool
) -> None:
    """Raises an error if clients seem to spell their classes in different ways.

    Clients that share a class are linked into one group, and several separate groups are
    suspicious. Clients within one file may well have a single class or only a few rows, so for them
    only large groups with several classes count.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    owners, count = clients.codes, len(clients.names)
    size = count + len(classes.names)
    links = coo_array((np.ones(len(owners)), (owners, count + classes.codes)), (size, size))
    groups, group_of = connected_components(links, directed=False)
    suspects = np.bincount(group_of[count:], minlength=groups) > 1
    if not are_files:
        suspects &= np.bincount(group_of[owners], minlength=groups) >= _MANY_ROWS
    elif groups == count:
        suspects[:] = True
    if suspects.sum() > 1:
        first, second = (
            f"{clients.names[(group_of == group).argmax()]!r} has "
            + listing([classes.names[at] for at in np.flatnonzero(group_of[count:] == group)])
            for group in np.flatnonzero(suspects)[:2]
        )
        raise InputError(
            f"Some clients share no class of {target or 'the target'!r}: {first}, and "
            f"{second}. Write each class in one way. If they do differ, list them all in a "
            "schema, which `fewsync schema` drafts from one client's rows."
        )


def fit_target(
    raw: RawData, targets: Labels | NDArray[Any], train: Indices, task: TaskKind | None
) -> tuple[Quantity | Categories, str]:
    """Returns the target's encoding, and a note that describes it."""
    name = raw.target_name
    target: Quantity | Categories
    if isinstance(targets, Labels):
        target = Categories(name, targets.values or targets.names, targets.aliases)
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


def guess_task(numbers: NDArray[Any], is_table: bool) -> TaskKind:
    """Guesses the task from numeric targets.

    Many distinct whole numbers are usually ages or counts in a table, but class indices in an
    array.
    """
    if numbers.dtype.kind == "f" and (numbers % 1).any():
        return "regression"
    distinct = len(np.unique(numbers))
    few, recur = distinct <= FEW_CLASSES, 2 * distinct <= len(numbers)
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
    # Numbered classes in arrays are often dealt out to clients on purpose, a few to each.
    if raw.clients is not None and (raw.is_table or not classes.values):
        check_classes_are_shared(raw.target_name, classes, raw.clients, raw.clients_are_files)
    return classes


def _quantity(raw: RawData, numbers: NDArray[Any], train: Indices) -> Quantity:
    # These two ways to compute the deviation can differ in the last bit. Both are kept, because a
    # stored run resumes only with the value that it was trained with.
    if raw.is_table:
        mean, deviation = float(numbers[train].mean()), float(numbers[train].std())
        constant = not (deviation and np.ptp(numbers[train]))
    else:
        scale = scale_of(numbers[train, None], numbers[:, None])
        (mean,), (deviation,), constant = scale.mean, scale.deviation, (numbers == numbers[0]).all()
    if constant:
        raise _nothing_to_learn(raw, "one value in all training rows")
    unit = raw.targets.unit if isinstance(raw.targets, Targets) else ""
    return Quantity(raw.target_name, mean, deviation, unit=unit)


def _nothing_to_learn(raw: RawData, has: str) -> InputError:
    named = f" {raw.target_name!r}" if raw.target_name else ""
    return InputError(f"The target{named} has {has}, so there is nothing to learn.")


def _advice(classes: bool) -> str:
    other, meaning = ("regression", "quantities") if classes else ("classification", "classes")
    return f"; that is a guess, so set task to {other!r} if the values are {meaning}"
