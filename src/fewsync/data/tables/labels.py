"""A column as names: classes, clients or categories."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fewsync.data.tables.table import MAYBE_EMPTY, Column, Floats, Integers, clean_name


class Labels(NamedTuple):
    names: tuple[str, ...]
    codes: Integers
    """For each row an index into `names`, or `len(names)` where the cell is empty."""
    remark: str = ""
    """For the column's note: a choice that the user may want to check."""


def read_labels(column: Column, numbers: Floats | None = None) -> Labels:
    """Name the column's distinct values: in the order of `numbers`, if that is what it holds."""
    # Long identifiers would collide as floats.
    if numbers is not None and not (np.abs(numbers) >= 2**53).any():
        values = np.unique(numbers[~np.isnan(numbers)]) + 0.0
        names = tuple(np.format_float_positional(value, trim="-") for value in values)
        return Labels(names, values.searchsorted(numbers))

    encoded = column.cells.cast(pa.large_string()).dictionary_encode()
    spellings = [clean_name(text) for text in encoded.dictionary.to_pylist()]
    indices = np.asarray(encoded.indices.fill_null(len(spellings)))
    # The commonest spelling names its label.
    named: dict[str, str] = {}
    merged = ""
    for index in np.argsort(-np.bincount(indices)[: len(spellings)], kind="stable"):
        spelling = spellings[index]
        name = named.setdefault(_key(spelling), spelling)
        if name != spelling and not merged:
            merged = f"; {spelling!r} ({column.first(indices == index)}) is read as {name!r}"
    # With "NA" last, where empty cells go, both ways to write a gap give the same features.
    keys = sorted(named, key=lambda key: (key.lower() in MAYBE_EMPTY, key))
    code_of = {key: code for code, key in enumerate(keys)}
    codes = np.array([*(code_of[_key(spelling)] for spelling in spellings), len(keys)])[indices]
    if keys and keys[-1].lower() in MAYBE_EMPTY:
        place = column.first(codes == len(keys) - 1)
        merged += f"; {named[keys[-1]]!r} ({place}) is read as a name, not as an empty cell"
    return Labels(tuple(named[key] for key in keys), codes, merged)


def _key(text: str) -> str:
    """Case is a slip in a word, but it has meaning in a short code such as "Aa"."""
    folded = text.casefold()
    return folded if len(text) > 2 or folded == "no" else text
