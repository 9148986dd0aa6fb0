"""Reads a column as labels, which name classes, clients or categories."""

import re
import reprlib
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fewsync.data.encoder import Aliases, Categories
from fewsync.data.raw import Labels, maybe_rounded
from fewsync.data.spellings import (
    CODE,
    MAYBE_EMPTY,
    clean_name,
    fold,
    is_code,
    label_key,
    loose_key,
    match,
    names_of,
    truths,
)
from fewsync.data.splits import Mask
from fewsync.data.tables.table import Column, Floats, Integers, matches


def read_labels(column: Column, numbers: Floats | None = None, *, ids: bool = False) -> Labels:
    """Returns the column's distinct values as names, with each row's index among them.

    If the column is numeric, pass its `numbers`, and the names will be in numeric order. With
    `ids`, spellings that differ in more than case and spacing are never merged.
    """
    if numbers is not None and are_faithful(column, numbers):
        values = np.unique(numbers[~np.isnan(numbers)]) + 0.0
        names = tuple(np.format_float_positional(value, trim="-") for value in values)
        remark = ""
        if column.is_text and (coded := matches(column.cells, r"\d+[eE]\d+")).any():
            remark = _remark(column, coded, f"is read as the number {numbers[coded.argmax()]:g}")
        return Labels(names, values.searchsorted(numbers), remark)

    column.check_no_errors()
    encoded = column.cells.cast(pa.large_string()).dictionary_encode()
    spellings = [clean_name(text) for text in encoded.dictionary.to_pylist()]
    indices = np.asarray(encoded.indices.fill_null(len(spellings)))
    keys = [label_key(spelling) for spelling in spellings]
    if not ids:
        keys = _joined(keys, indices, column)
    # A label is named by its commonest spelling, except that a code such as 007 beats 7.
    named: dict[str, str] = {}
    remark = ""
    order = np.argsort(-np.bincount(indices)[: len(spellings)], kind="stable")
    for index in sorted(order, key=lambda index: not is_code(spellings[index])):
        name = named.setdefault(keys[index], spellings[index])
        if name != spellings[index] and not remark:
            remark = _remark(column, indices == index, f"is read as {reprlib.repr(name)}")
    # Sort "NA" last, where empty cells go, so that both ways to write a missing value give the same
    # features.
    ranked = sorted(named, key=lambda key: (key.lower() in MAYBE_EMPTY, key))
    code_of = {key: code for code, key in enumerate(ranked)}
    codes = np.array([*map(code_of.get, keys), len(ranked)])[indices]
    if ranked and ranked[-1].lower() in MAYBE_EMPTY:
        remark += _remark(column, codes == len(ranked) - 1, "is read as a name, not as empty")
    # Among names that recur, one that does not may be a typo.
    counts = np.bincount(codes)
    if (lone := (counts[codes] == 1) & column.filled).any() and 2 * lone.sum() < len(ranked):
        remark += _remark(column, lone, "occurs only once")
    return Labels(tuple(named[key] for key in ranked), codes, remark)


def aliases_for(column: Column, known: Categories, slots: NDArray[np.signedinteger]) -> Aliases:
    """Returns the aliases that `match` needs to give each row its index in `slots`, or -1.

    Only the whole column shows which spellings mean the same value. The aliases record that
    knowledge, since a later table may have just one row.
    """
    written = column if column.written is None else replace(column, cells=column.written)
    spellings, codes, *_ = read_labels(written, ids=True)
    present, firsts = np.unique(codes, return_index=True)
    own, names = np.array([*spellings, ""], object)[present].tolist(), names_of(known)
    return tuple(
        (spelling, spelling if slot < 0 else names[slot])
        for spelling, slot, found in zip(own, slots[firsts], match(own, known), strict=True)
        if slot != found
    )


def are_faithful(column: Column, numbers: Floats) -> bool:
    """Returns whether distinct cells stay distinct as numbers.

    They do not if the column has both 1.1 and 1.10, or identifiers too long for a float.
    """
    if maybe_rounded(numbers).any():
        return False
    if not column.is_text:
        return True
    rows = np.isin(numbers, numbers[matches(column.cells, CODE)])
    return not rows.any() or len(read_labels(column.take(rows)).names) == len(set(numbers[rows]))


def _joined(keys: list[str], indices: Integers, column: Column) -> list[str]:
    """Returns `keys`, with all the spellings of one value replaced by a single key."""
    if meanings := truths(keys):
        words = {key: meanings[fold(key)] for key in keys if fold(key) in meanings}
        first = {truth: min(k for k in words if words[k] == truth) for truth in words.values()}
        keys = [first[words[key]] if key in words else key for key in keys]
    present = set(keys)
    keys = [key[:-1] if re.search(r"\D\D\.$", key) and key[:-1] in present else key for key in keys]
    if column.files is None:
        return keys
    files = defaultdict(set)
    for file, span in enumerate(column.spans()):
        for index in np.unique(indices[span]):
            if index < len(keys):
                files[keys[index]].add(file)
    # A file that has kept one code such as 007 has not shortened any.
    faithful = {file for key in files if is_code(key) for file in files[key]}
    groups = defaultdict(list)
    for key in sorted(files):
        groups[loose_key(key)].append(key)
    groups.pop("", None)  # "NA" and "None" may be names.
    joined: dict[str, str] = {}
    for group in groups.values():
        held = [file for key in group for file in files[key]]
        literal = [key for key in group if files[key] & faithful]
        if len(held) == len(set(held)) and (len(literal) < 2 or not any(map(is_code, group))):
            joined |= dict.fromkeys(group, group[0])
    return [joined.get(key, key) for key in keys]


def _remark(column: Column, rows: Mask, said: str) -> str:
    return f"; {column.quote(rows)} ({column.first(rows)}) {said}"
