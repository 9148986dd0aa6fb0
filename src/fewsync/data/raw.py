"""The types that readers return: examples as the source holds them, not yet split or scaled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewsync.core.errors import InputError
from fewsync.data.encoder import Aliases, Label
from fewsync.data.files import File
from fewsync.data.spellings import label_name
from fewsync.data.splits import Mask

if TYPE_CHECKING:
    from fewsync.data.tables.numbers import NumberReader
    from fewsync.data.tables.table import Column


class Numbers(NamedTuple):
    """Numeric features or images, with one row for each example."""

    values: NDArray[Any]
    first_index: int | None = None
    """The index of the first feature, if the source is a LIBSVM file."""


class Images(NamedTuple):
    """Image files that have not been decoded yet. Only the ones that are used will be decoded."""

    files: Sequence[File]
    cache_key: str
    size: tuple[int, int] | None = None
    """The width and height to resize to. The default is the images' commonest size."""
    stay_bytes: bool = False
    """Whether the pixels keep their levels of 0 to 255, instead of being standardised."""


class Windows(NamedTuple):
    """Text, with one row for each example. Each character is stored as its class index."""

    tokens: NDArray[np.signedinteger]


class Cells(NamedTuple):
    """The columns of a table that may be features."""

    columns: Sequence["Column"]
    rows: Mask
    """A mask of the rows that have a target, and so are examples."""
    reader: "NumberReader"
    unnamed: int
    """How many columns the table had, if it had no header."""
    ignored: Sequence[str] = ()


class Labels(NamedTuple):
    """A name for each row: its class, its client or its category."""

    names: tuple[str, ...]
    codes: NDArray[Any]
    """Indices into `names`, or `len(names)` for an empty cell."""
    remark: str = ""
    """Text for the notes, about a choice that the user may want to check."""
    values: tuple[Label, ...] = ()
    """The names in their original type, if the source holds numbers or booleans."""
    aliases: Aliases = ()


class Targets(NamedTuple):
    """The values to predict, before it is decided whether they are classes or quantities.

    A reader returns `Labels` instead if the source lists its classes.
    """

    numbers: NDArray[Any] | None
    """The targets as numbers, or None if they are not numbers."""
    as_classes: Callable[[], Labels]
    """A function that returns the same targets as classes."""
    ambiguous: bool
    """Whether the targets could be either classes or quantities."""
    unit: str = ""
    """The unit that a table wrote beside the numbers, such as "%"."""


@dataclass(frozen=True)
class RawData:
    """The examples that a reader found, which `preprocess` turns into a `Splits`."""

    inputs: Numbers | Images | Windows | Cells
    targets: Labels | Targets
    is_test: Mask | None = None
    """A mask of the test rows, or None if the source has no test set of its own."""
    clients: Labels | None = None
    notes: Sequence[str] = ()
    target_name: str = ""
    clients_name: str = "Owners"
    warning: str = ""
    """A warning that a table's header may be data, or "" if the header looks right."""
    clients_are_files: bool = False
    clients_are_numbered: bool = False
    """Whether the clients keep the order that they have here, as those of LEAF's benchmark do."""

    @property
    def is_table(self) -> bool:
        return isinstance(self.inputs, Cells)


@dataclass(frozen=True)
class RunningText:
    """Continuous text that has not been cut into examples yet."""

    train: str
    test: str | None = None
    notes: Sequence[str] = ()
    clients: Sequence[tuple[str, int]] = ()
    """If `train` is several clients' texts, one after another, each one's name and length."""


def targets_in(array: NDArray[Any]) -> Targets:
    """Wraps an array of numbers, names or one-hot rows as `Targets`."""
    is_one_hot = array.ndim == 2 and array.shape[1] > 1
    values = _checked(one_a_row(array), "targets")
    return Targets(
        values if values.dtype.kind in "biuf" else None,
        lambda: labels_in(values, "targets"),
        ambiguous=values.dtype.kind in "iuf" and not is_one_hot,
    )


def labels_in(array: NDArray[Any], what: str) -> Labels:
    """Returns `array` as `Labels`, whose names are its distinct values in sorted order."""
    distinct, codes = np.unique(_checked(array, what), return_inverse=True)
    if (rounded := maybe_rounded(distinct)).any():
        raise InputError(
            f"The {what} include {distinct[rounded][0]:.0f}, which is too long for {array.dtype} "
            "to tell from its neighbours. Save them all as text, or as one type of integer."
        )
    values = tuple(distinct.tolist())
    typed = values if array.dtype.kind in "biuf" else ()
    return Labels(tuple(map(label_name, values)), codes, values=typed)


def maybe_rounded(values: NDArray[Any]) -> Mask:
    """Returns a mask of the floats so large that two different integers may have rounded to one."""
    if values.dtype.kind != "f":
        return np.zeros(len(values), np.bool_)
    return np.asarray(np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1))


def one_a_row(values: NDArray[Any]) -> NDArray[Any]:
    """Flattens a column, or converts one-hot rows to class indices. Other arrays are unchanged."""
    if values.ndim > 1 and values.size == len(values):
        return values.reshape(-1)
    if values.ndim != 2 or values.dtype.kind not in "biuf":
        return values
    is_one_hot = ((values == 0) | (values == 1)).all() and (values.sum(1) == 1).all()
    return values.argmax(1) if is_one_hot else values


def _checked(values: NDArray[Any], what: str) -> NDArray[Any]:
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
    return values
