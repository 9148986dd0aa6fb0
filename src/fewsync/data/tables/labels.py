"""A column as names: classes, clients or categories."""

import reprlib

import numpy as np
import pyarrow as pa

from fewsync.data.raw import Labels, Mask
from fewsync.data.tables.table import MAYBE_EMPTY, Column, Floats, clean_name, fold, matches


def read_labels(column: Column, numbers: Floats | None = None) -> Labels:
    """Name the column's distinct values: in the order of `numbers`, if that is what it holds."""
    # Long identifiers would collide as floats.
    if numbers is not None and not (np.abs(numbers) >= 2**53).any():
        values = np.unique(numbers[~np.isnan(numbers)]) + 0.0
        names = tuple(np.format_float_positional(value, trim="-") for value in values)
        remark = ""
        if (coded := like_codes(column)).any():
            remark = _remark(column, coded, f"is read as the number {numbers[coded.argmax()]:g}")
        return Labels(names, values.searchsorted(numbers), remark)

    encoded = column.cells.cast(pa.large_string()).dictionary_encode()
    spellings = [clean_name(text) for text in encoded.dictionary.to_pylist()]
    indices = np.asarray(encoded.indices.fill_null(len(spellings)))
    keys = [label_key(spelling) for spelling in spellings]
    # The commonest spelling names its label.
    named: dict[str, str] = {}
    remark = ""
    for index in np.argsort(-np.bincount(indices)[: len(spellings)], kind="stable"):
        name = named.setdefault(keys[index], spellings[index])
        if name != spellings[index] and not remark:
            remark = _remark(column, indices == index, f"is read as {reprlib.repr(name)}")
    # With "NA" last, where empty cells go, both ways to write a gap give the same features.
    order = sorted(named, key=lambda key: (key.lower() in MAYBE_EMPTY, key))
    code_of = {key: code for code, key in enumerate(order)}
    codes = np.array([*map(code_of.get, keys), len(order)])[indices]
    if order and order[-1].lower() in MAYBE_EMPTY:
        remark += _remark(column, codes == len(order) - 1, "is read as a name, not as empty")
    # Among names that recur, one that does not may be a typo.
    counts = np.bincount(codes)
    if (lone := (counts[codes] == 1) & column.filled).any() and 2 * lone.sum() < len(order):
        remark += _remark(column, lone, "occurs only once")
    return Labels(tuple(named[key] for key in order), codes, remark)


def like_codes(column: Column) -> Mask:
    """The cells that read as numbers, but that no program writes for one: 1E3 may be a room."""
    if not column.is_text:
        return np.zeros(len(column.places), np.bool_)
    return matches(column.cells, r"\d+[eE]\d+")


def _remark(column: Column, rows: Mask, said: str) -> str:
    return f"; {column.quote(rows)} ({column.first(rows)}) {said}"


def label_key(text: str) -> str:
    """Case is a slip in a word, but it has meaning in a short code such as "Aa"."""
    folded = fold(text)
    return folded if len(text) > 2 or folded == "no" else text
