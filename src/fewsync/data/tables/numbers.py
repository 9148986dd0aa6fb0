"""Parses numbers as people write them, with either decimal mark, thousands separators and units."""

from dataclasses import replace
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fewsync.data.encoder import FAR, Arrays, Characters, Columns, Quantity
from fewsync.data.spellings import MAYBE_EMPTY, TRUTHS, fold
from fewsync.data.splits import Mask
from fewsync.data.tables.table import Column, Floats, Integers, Table, matches

Mark = Literal[".", ",", ""]

_GAPS = " '’\u00a0\u2009\u202f"
_SIGNS = "%$€£¥₹"
_WORD = r"[\pL°‰×/][^.,]{0,15}"
_MEASURE = (
    rf"^(?:(?P<before>\pL{{1,3}})\s*)?(?P<number>[-+−]?[\d.,{_GAPS}]*\d(?:[eE][-+]?\d+)?)"
    rf"[\s{_GAPS}]*(?P<after>{_WORD})?$"
)
_MAX_MAGNITUDE = 1e30
# A column such as 0, 1, 2, "3+" is categories: it has few numbers, and its words recur.
_FEW_NUMBERS, _RECURRING = 10, 5
# A few distinct values with a unit, such as doses of "5 mg" and "10 mg", are categories. More
# distinct values than `_FEW_MEASURES` are measurements.
_FEW_MEASURES, _FEW_UNITS = 20, 3


class NumberReader:
    """Reads one table's columns as numbers.

    It holds the whole table, because other columns may show whether "1,234" has a decimal comma.
    When new rows are read for a known encoding, `settled` is the training table's decimal mark.
    """

    def __init__(self, table: Table, settled: Mark = "") -> None:
        self._table, self._settled = table, settled
        self._marks_read: set[Mark] = set()
        self.units: dict[str, str] = {}
        """The unit of each column that has been read as numbers."""

    def decimal_mark(self) -> Mark:
        """Returns the decimal mark of the columns read so far, or "" unless they show just one."""
        return next(iter(self._marks_read)) if len(self._marks_read) == 1 else ""

    def read(
        self, column: Column, *, required: bool = False, labels: bool = False
    ) -> Floats | None:
        """Returns the column's numbers, with NaN for empty cells, or None if it is not numeric.

        With `required`, a column that is not numeric raises an error. With `labels`, words that
        recur are taken for labels and not for typos, so that the result is None.
        """
        return self._read(column, required, labels, None)

    def read_as(self, column: Column, known: Quantity) -> Floats:
        """Returns the numbers of a column whose scale and unit are already `known`."""
        values = self._read(column, True, False, known)
        assert values is not None
        unit, filled = self.units.get(column.name, ""), ~np.isnan(values)
        if filled.any() and len(unit_keys(pa.array([unit, known.unit])).unique()) > 1:
            if unit and (known.unit or unit not in _SIGNS or unit == "%"):
                was = f"were in {known.unit}" if known.unit else "had no unit"
                problem = f"is in {unit}, but the training rows {was}; write it as they did"
                raise column.error(filled, problem)
            # A spreadsheet holds 12% as 0.12, so a bare number may be either.
            if known.unit == "%":
                raise column.error(
                    filled, "has no % sign, unlike the training rows; write it as 12%"
                )
        return values

    def with_points(self, column: Column, known: Quantity | None) -> Column:
        """Rewrites the column's numbers with a decimal point and no thousands separator.

        Cells that are not numbers are left as they are.
        """
        if not column.is_text or column.categorical:
            return column
        if not any(pc.match_substring(column.cells, mark).true_count for mark in ".,"):
            return column
        encoded = column.cells.dictionary_encode(null_encoding="encode")
        text, codes = encoded.dictionary, np.asarray(encoded.indices)
        point, comma = _readings(_measures(text, known is not None)[0])
        numbers = ~(np.isnan(point) & np.isnan(comma))
        words = np.asarray(text.is_valid()) & ~numbers & ~_maybe_empty(text)
        if numbers.sum() <= words.sum() and numbers[codes].sum() <= words[codes].sum():
            return column
        by_comma = self._choose(column, codes, point, comma, known) is comma
        mark, thousands = (",", ".") if by_comma else (".", ",")
        plain = pc.replace_substring(pc.replace_substring(text, thousands, ""), mark, ".")
        cells = pc.if_else(numbers, plain, text).take(codes)
        return (
            column
            if cells.equals(column.cells)
            else replace(column, cells=cells, written=column.cells)
        )

    def _read(
        self, column: Column, required: bool, labels: bool, known: Quantity | None
    ) -> Floats | None:
        if column.categorical and not (required or (labels and column.is_numeric)):
            return None
        if column.is_numeric:
            values = np.asarray(column.cells.cast(pa.float64(), safe=False))
        elif (parsed := self._parse(column, required, labels, known)) is not None:
            values = parsed
        else:
            return None
        if (huge := np.abs(values) > _MAX_MAGNITUDE).any():
            raise column.error(
                huge, f"is infinite or beyond {_MAX_MAGNITUDE:g}; correct or empty it"
            )
        return values

    def _parse(
        self, column: Column, required: bool, labels: bool, known: Quantity | None
    ) -> Floats | None:
        # Each distinct text is parsed once. `mask[codes]` then gives the rows that it stands for.
        encoded = column.cells.dictionary_encode(null_encoding="encode")
        text, codes = encoded.dictionary, np.asarray(encoded.indices)
        text = pc.if_else(_maybe_empty(text), None, text)
        if _are_truth_words(text):
            if known is None and not required:
                return None
            if known is not None and 0 <= known.mean <= 1 and known.deviation < 1:
                meanings = [TRUTHS.get(fold(cell), np.nan) for cell in text.to_pylist()]
                return np.take(np.array(meanings, np.float64), codes)
        text, units = (text, None) if labels else _measures(text, required)
        point, comma = _readings(text)
        numbers = ~(np.isnan(point) & np.isnan(comma))
        words = np.asarray(text.is_valid()) & ~numbers
        if not required and not _are_quantities(text, numbers, words, np.bincount(codes), labels):
            return None
        if words.any():
            column.check_no_errors()
            raise column.error(
                words[codes],
                "is not a number; correct or empty it, or, if it is a feature, ignore the column"
                + ("" if required else ". If it holds codes, use `fewsync schema --categorical`"),
            )
        if not required and units is None and are_padded(text):
            return None

        if units is None:
            units = pc.replace_substring_regex(text, f"[^{_SIGNS}]+", "")
        units = units.filter(numbers)
        if len((folded := unit_keys(units)).unique()) > 1:
            odd = np.zeros_like(numbers)
            odd[numbers] = np.asarray(pc.not_equal(folded, folded[0]))
            raise column.error(odd[codes], "has another unit than the numbers above; use one unit")
        self.units[column.name] = units[0].as_py() if len(units) else ""

        chosen = self._choose(column, codes, point, comma, known)
        # The tables of a folder have been rewritten with points, whatever they had.
        if column.files is None and (np.floor(chosen) < chosen).any():
            self._marks_read.add("," if chosen is comma else ".")
        values: Floats = chosen[codes]
        return values

    def _choose(
        self, column: Column, codes: Integers, point: Floats, comma: Floats, known: Quantity | None
    ) -> Floats:
        """Returns `point` or `comma`, whichever reading of the column the table supports."""
        only_point = np.isnan(comma) & ~np.isnan(point)
        only_comma = np.isnan(point) & ~np.isnan(comma)
        if only_point.any() and only_comma.any():
            rarer = min(only_comma[codes], only_point[codes], key=np.count_nonzero)
            raise column.error(rarer, "has another decimal mark than the rest; use one mark")
        either = (point < comma) | (point > comma)
        semicolons = self._table.semicolons
        if not either.any() or (only_comma if semicolons else only_point).any():
            return comma if only_comma.any() else point
        readings, marks = {".": point, ",": comma}, self._decimal_marks
        if len(marks) == 1:
            return readings[next(iter(marks))]
        is_plain = not (marks or semicolons or matches(column.cells, ".*,.*").any())
        if is_plain and (self._settled != "," or column.files is not None):
            return point
        if known is not None:
            # The readings differ by a factor of 1,000, so usually only one fits the known scale.
            fitting = [
                mark
                for mark, values in readings.items()
                if np.median(np.abs(values[either] - known.mean)) <= FAR * known.deviation
            ]
            if self._settled and not is_plain:
                if self._settled in fitting or not fitting:
                    return readings[self._settled]
            elif len(fitting) == 1:
                return readings[fitting[0]]
        raise column.error(
            either[codes],
            "could have a decimal mark or a thousands separator; save the table without "
            "thousands separators, and with more or fewer than three decimals",
        )

    @cached_property
    def _decimal_marks(self) -> set[str]:
        """The decimal marks for which some numeric column has a cell that allows no other."""
        marks = set()
        for column in self._table.columns:
            if column.is_text:
                point, comma = np.isfinite(_readings(column.cells.unique().drop_null()))
                if 2 * (point | comma).sum() > len(point):
                    proofs = {".": point & ~comma, ",": comma & ~point}
                    marks |= {mark for mark, proof in proofs.items() if proof.any()}
        return marks


def reader_for(table: Table, known: Columns | Arrays | Characters | None) -> NumberReader:
    return NumberReader(table, known.decimal_mark if isinstance(known, Columns) else "")


def are_numbers(text: pa.Array) -> Mask:
    point, comma = _readings(text)
    return np.asarray(~(np.isnan(point) & np.isnan(comma)))


def _are_truth_words(text: pa.Array) -> bool:
    """Returns whether the cells are words for true and false, possibly mixed with 1 and 0."""
    if len(text) > 2 * len(TRUTHS):
        return False
    names = text.drop_null().to_pylist()
    return all(fold(name) in TRUTHS for name in names) and any(map(str.isalpha, names))


def _are_quantities(
    text: pa.Array, numbers: Mask, words: Mask, counts: Integers, labels: bool
) -> bool:
    """Returns whether the column is meant to be numeric, so that any word in it is a mistake."""
    if numbers.sum() <= words.sum() and counts[numbers].sum() <= counts[words].sum():
        return False
    if not words.any():
        return True
    if counts[words].min() >= _RECURRING and (labels or numbers.sum() <= _FEW_NUMBERS):
        return False
    # Codes such as V58 can occur among 428 and 250.01, and they recur. A typo such as 1O2 does not.
    codes = words & matches(text, r"\pL+[-.]?\d[\pL\d.]*|\d+\pL\d*")
    recur = counts[codes].sum() >= _RECURRING and 2 * len(counts) <= counts.sum()
    return not (recur and 2 * codes.sum() > words.sum())


def unit_keys(units: pa.Array) -> pa.Array:
    """Returns keys that are equal for "day" and "Days", and for "mmHg" and "mm Hg"."""
    plain = pc.replace_substring(pc.utf8_lower(units), " ", "")
    return pc.replace_substring_regex(plain, r"^(\pL{2,})s$", r"\1")


def _measures(text: pa.Array, required: bool) -> tuple[pa.Array, pa.Array | None]:
    """Splits measurements such as "70 kg" into numbers and units, or else returns `text, None`."""
    filled = len(text) - text.null_count
    if not (required or filled > _FEW_MEASURES) or not matches(text, r".*\d.*").any():
        return text, None
    if not pc.match_substring_regex(text, r"\pL|°").true_count:
        return text, None
    parts = pc.extract_regex(text, _MEASURE)
    before, number, after = (pc.struct_field(parts, name) for name in ("before", "number", "after"))
    units = pc.binary_join_element_wise(before, after, pa.scalar("", before.type))
    with_unit = matches(units, ".+")
    if 2 * with_unit.sum() <= filled or len(unit_keys(units).drop_null().unique()) > _FEW_UNITS:
        return text, None
    # P001 and 12B are identifiers. "EUR 12.50" and "12kg" are not.
    if not required and not matches(number, ".*[.,].*").any():
        lettered = matches(text, r"\d+\pL")[with_unit].all() and len(after.unique().drop_null()) > 1
        if lettered or matches(before, ".+").any():
            return text, None
    return pc.if_else(with_unit, number, text), units.fill_null("")


def are_padded(text: pa.Array) -> bool:
    """Returns whether the cells are digits, some with leading zeros, as codes such as 007 are."""
    filled = text.drop_null()
    digits = matches(filled, r"\d+") | _maybe_empty(filled)
    return bool(digits.all() and matches(filled, r"0\d+").any())


def as_numbers(text: pa.Array) -> Floats:
    """Parses the cells with the decimal mark that fits most of them. Other cells give NaN."""
    return min(_readings(text), key=lambda values: np.isnan(values).sum())


def _maybe_empty(text: pa.Array) -> Mask:
    return np.asarray(pc.is_in(pc.utf8_lower(text), pa.array(MAYBE_EMPTY)))


def _readings(text: pa.Array) -> tuple[Floats, Floats]:
    """Parses the cells twice, with a decimal point and with a decimal comma. Failures give NaN."""
    if not matches(text, r"[-+.,\deE]+")[np.asarray(text.is_valid())].all():
        for pattern, replacement in [
            ("[−–]", "-"),
            (f"[{_GAPS}]*[{_SIGNS}][{_GAPS}]*", ""),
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
