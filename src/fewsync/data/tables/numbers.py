"""Numbers as people write them: either decimal mark, thousands separators, currency, per cent."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fewsync.data.raw import Mask
from fewsync.data.tables.table import MAYBE_EMPTY, Column, Floats, Integers, Table, matches

_GAPS = " '’\u00a0\u2009\u202f"
_UNITS = "%$€£¥₹"
_LARGEST = 1e30
# A column such as 0, 1, 2, "3+" is categories: it has few numbers, and its words recur.
_FEW_NUMBERS, _RECURRING = 10, 5


class NumberReader:
    """Reads columns of one table, whose other columns may be needed to settle "1,234"."""

    def __init__(self, table: Table) -> None:
        self._table = table

    def read(
        self, column: Column, *, required: bool = False, labels: bool = False
    ) -> Floats | None:
        """The column's numbers, with NaN where it is empty, or None if it is not of numbers.

        With `required`, that is an error. With `labels`, any word that recurs is taken for one.
        """
        if column.categorical and not (required or (labels and column.is_numeric)):
            return None
        if column.is_numeric:
            values = np.asarray(column.cells.cast(pa.float64(), safe=False))
        elif (parsed := self._parse(column, required, labels)) is not None:
            values = parsed
        else:
            return None
        if (huge := np.abs(values) > _LARGEST).any():
            raise column.error(huge, f"is infinite or beyond {_LARGEST:g}; correct or empty it")
        return values

    def with_points(self, column: Column) -> Column:
        """Its numbers with a decimal point and no thousands separator. Other cells are kept."""
        if not column.is_text or column.categorical:
            return column
        if not any(pc.match_substring(column.cells, mark).true_count for mark in ".,"):
            return column
        encoded = column.cells.dictionary_encode(null_encoding="encode")
        text, codes = encoded.dictionary, np.asarray(encoded.indices)
        point, comma = _readings(text)
        numbers = ~(np.isnan(point) & np.isnan(comma))
        words = np.asarray(text.is_valid()) & ~numbers & ~_maybe_empty(text)
        if numbers.sum() <= words.sum() and numbers[codes].sum() <= words[codes].sum():
            return column
        by_comma = self._choose(column, codes, point, comma) is comma
        mark, thousands = (",", ".") if by_comma else (".", ",")
        plain = pc.replace_substring(pc.replace_substring(text, thousands, ""), mark, ".")
        return replace(column, cells=pc.if_else(numbers, plain, text).take(codes))

    def _parse(self, column: Column, required: bool, labels: bool) -> Floats | None:
        # Each distinct text is parsed once. `mask[codes]` then gives the rows that it stands for.
        encoded = column.cells.dictionary_encode(null_encoding="encode")
        text, codes = encoded.dictionary, np.asarray(encoded.indices)
        text = pc.if_else(_maybe_empty(text), None, text)
        point, comma = _readings(text)
        numbers = ~(np.isnan(point) & np.isnan(comma))
        words = np.asarray(text.is_valid()) & ~numbers
        if not required:
            counts = np.bincount(codes)
            mostly = numbers.sum() > words.sum() or counts[numbers].sum() > counts[words].sum()
            recur = words.any() and counts[words].min() >= _RECURRING
            if not mostly or (recur and (labels or numbers.sum() <= _FEW_NUMBERS)):
                return None
        if words.any():
            raise column.error(
                words[codes],
                "is not a number; correct or empty it, or, if it is a feature, ignore the column",
            )
        if not required and are_padded(text):
            return None

        units = pc.replace_substring_regex(text.filter(numbers), f"[^{_UNITS}]+", "")
        if len(units.unique()) > 1:
            odd = np.zeros_like(numbers)
            odd[numbers] = np.asarray(pc.not_equal(units, units[0]))
            raise column.error(odd[codes], "has another unit than the numbers above; use one unit")

        values: Floats = self._choose(column, codes, point, comma)[codes]
        return values

    def _choose(self, column: Column, codes: Integers, point: Floats, comma: Floats) -> Floats:
        """The reading, by decimal point or by decimal comma, that the table bears out."""
        only_point = np.isnan(comma) & ~np.isnan(point)
        only_comma = np.isnan(point) & ~np.isnan(comma)
        if only_point.any() and only_comma.any():
            rarer = min(only_comma[codes], only_point[codes], key=np.count_nonzero)
            raise column.error(rarer, "has another decimal mark than the rest; use one mark")
        either = (point < comma) | (point > comma)
        semicolons = self._table.semicolons
        if not either.any() or (only_comma if semicolons else only_point).any():
            return comma if only_comma.any() else point
        marks = self._decimal_marks
        if not (marks or semicolons or matches(column.cells, ".*,.*").any()):
            return point
        if len(marks) != 1:
            raise column.error(
                either[codes],
                "could have a decimal mark or a thousands separator; save the table without "
                "thousands separators, and with more or fewer than three decimals",
            )
        return comma if "," in marks else point

    @cached_property
    def _decimal_marks(self) -> set[str]:
        """The marks that some column of numbers can only be read with."""
        marks = set()
        for column in self._table.columns:
            if column.is_text:
                point, comma = np.isfinite(_readings(column.cells.unique().drop_null()))
                if 2 * (point | comma).sum() > len(point):
                    proofs = {".": point & ~comma, ",": comma & ~point}
                    marks |= {mark for mark, proof in proofs.items() if proof.any()}
        return marks


def are_numbers(text: pa.Array) -> Mask:
    point, comma = _readings(text)
    return np.asarray(~(np.isnan(point) & np.isnan(comma)))


def unit_of(column: Column) -> str:
    """The currency or per cent sign in a column of numbers, if it has one."""
    if not column.is_text:
        return ""
    signs = pc.replace_substring_regex(column.cells.unique(), f"[^{_UNITS}]+", "")
    return str(pc.max(signs).as_py() or "")


def are_padded(text: pa.Array) -> bool:
    """Whether these are digits, some with leading zeros: codes such as 007, by the look of them."""
    filled = text.drop_null()
    digits = matches(filled, r"\d+") | _maybe_empty(filled)
    return bool(digits.all() and matches(filled, r"0\d+").any())


def _maybe_empty(text: pa.Array) -> Mask:
    return np.asarray(pc.is_in(pc.utf8_lower(text), pa.array(MAYBE_EMPTY)))


def _readings(text: pa.Array) -> tuple[Floats, Floats]:
    """The values with a decimal point and with a decimal comma. NaN where that gives no number."""
    if not matches(text, r"[-+.,\deE]+")[np.asarray(text.is_valid())].all():
        for pattern, replacement in [
            ("[−–]", "-"),
            (f"[{_GAPS}]*[{_UNITS}][{_GAPS}]*", ""),
            (r"^\((.*)\)$", r"-\1"),  # An accountant's negative.
            ("^(?i)([-+]?)inf(inity)?$", r"\11e999"),
        ]:
            text = pc.replace_substring_regex(text, pattern, replacement)
    return _reading(text, ".", ","), _reading(text, ",", ".")


def _reading(text: pa.Array, mark: str, thousands: str) -> Floats:
    gap = f"[{thousands}{_GAPS}]"
    lakhs = r"|[1-9]\d?(,\d\d)+,\d{3}" if thousands == "," else ""
    whole = rf"\d+|[1-9]\d{{0,2}}({gap}\d{{3}})+{lakhs}"
    valid = matches(text, rf"[-+]?(({whole})([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?")
    plain = pc.replace_substring_regex(text.filter(valid), gap, "")
    values = np.full(len(text), np.nan)
    values[valid] = pc.replace_substring(plain, mark, ".").cast(pa.float64())
    return values
