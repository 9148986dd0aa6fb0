"""Numbers as people write them: either decimal mark, thousands separators, and units."""

from dataclasses import replace
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fewsync.data.encoder import FAR, Columns, Quantity
from fewsync.data.options import ReadOptions
from fewsync.data.raw import Mask
from fewsync.data.spellings import MAYBE_EMPTY, TRUTHS, fold
from fewsync.data.tables.table import Column, Floats, Integers, Table, matches

Mark = Literal[".", ",", ""]

_GAPS = " '’\u00a0\u2009\u202f"
_SIGNS = "%$€£¥₹"
_WORD = r"[\pL°‰×/][^.,]{0,15}"
_MEASURE = (
    rf"^(?:(?P<before>\pL{{1,3}})\s*)?(?P<number>[-+−]?[\d.,{_GAPS}]*\d(?:[eE][-+]?\d+)?)"
    rf"[\s{_GAPS}]*(?P<after>{_WORD})?$"
)
_LARGEST = 1e30
# A column such as 0, 1, 2, "3+" is categories: it has few numbers, and its words recur.
_FEW_NUMBERS, _RECURRING = 10, 5
# Doses of "5 mg" or "10 mg" are categories. Weights in more variety than this are measurements.
_FEW_MEASURES, _FEW_UNITS = 20, 3


class NumberReader:
    """Reads columns of one table, whose other columns may be needed to settle "1,234".

    `settled` is the decimal mark of the training table, if this is another one.
    """

    def __init__(self, table: Table, settled: Mark = "") -> None:
        self._table, self._settled = table, settled
        self._marks_read: set[Mark] = set()
        self.units: dict[str, str] = {}
        """The unit of each column that has been read as numbers."""

    def decimal_mark(self) -> Mark:
        """The one mark that the columns read so far were written with, or else none."""
        return next(iter(self._marks_read)) if len(self._marks_read) == 1 else ""

    def read(
        self, column: Column, *, required: bool = False, labels: bool = False
    ) -> Floats | None:
        """The column's numbers, with NaN where it is empty, or None if it is not of numbers.

        With `required`, that is an error. With `labels`, any word that recurs is taken for one.
        """
        return self._read(column, required, labels, None)

    def read_as(self, column: Column, known: Quantity) -> Floats:
        """The numbers of a column whose scale and unit have been settled."""
        values = self._read(column, True, False, known)
        assert values is not None
        unit, filled = self.units.get(column.name, ""), ~np.isnan(values)
        if filled.any() and len(_unit_keys(pa.array([unit, known.unit])).unique()) > 1:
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
        """Its numbers with a decimal point and no thousands separator. Other cells are kept."""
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
        if (huge := np.abs(values) > _LARGEST).any():
            raise column.error(huge, f"is infinite or beyond {_LARGEST:g}; correct or empty it")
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
        if len((folded := _unit_keys(units)).unique()) > 1:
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
        readings, marks = {".": point, ",": comma}, self._decimal_marks
        if len(marks) == 1:
            return readings[next(iter(marks))]
        is_plain = not (marks or semicolons or matches(column.cells, ".*,.*").any())
        if is_plain and (self._settled != "," or column.files is not None):
            return point
        if known is not None:
            # The readings differ by a factor of 1,000, so that mostly only one fits the scale.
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
        """The marks that some column of numbers can only be read with."""
        marks = set()
        for column in self._table.columns:
            if column.is_text:
                point, comma = np.isfinite(_readings(column.cells.unique().drop_null()))
                if 2 * (point | comma).sum() > len(point):
                    proofs = {".": point & ~comma, ",": comma & ~point}
                    marks |= {mark for mark, proof in proofs.items() if proof.any()}
        return marks


def reader_for(table: Table, options: ReadOptions) -> NumberReader:
    known = options.known_inputs
    return NumberReader(table, known.decimal_mark if isinstance(known, Columns) else "")


def are_numbers(text: pa.Array) -> Mask:
    point, comma = _readings(text)
    return np.asarray(~(np.isnan(point) & np.isnan(comma)))


def _are_truth_words(text: pa.Array) -> bool:
    """Whether these are true and false in words, perhaps beside another export's 1 and 0."""
    if len(text) > 2 * len(TRUTHS):
        return False
    names = text.drop_null().to_pylist()
    return all(fold(name) in TRUTHS for name in names) and any(map(str.isalpha, names))


def _are_quantities(
    text: pa.Array, numbers: Mask, words: Mask, counts: Integers, labels: bool
) -> bool:
    """Whether the column is meant to be numbers, so that any word in it is a slip."""
    if numbers.sum() <= words.sum() and counts[numbers].sum() <= counts[words].sum():
        return False
    if not words.any():
        return True
    if counts[words].min() >= _RECURRING and (labels or numbers.sum() <= _FEW_NUMBERS):
        return False
    # Codes such as V58 stand among 428 and 250.01. A slip such as 1O2 is alone.
    codes = words & matches(text, r"\pL+[-.]?\d[\pL\d.]*|\d+\pL\d*")
    recur = counts[codes].sum() >= _RECURRING and 2 * len(counts) <= counts.sum()
    return not (recur and 2 * codes.sum() > words.sum())


def _unit_keys(units: pa.Array) -> pa.Array:
    """The same for "day" and "Days", and for "mmHg" and "mm Hg"."""
    plain = pc.replace_substring(pc.utf8_lower(units), " ", "")
    return pc.replace_substring_regex(plain, r"^(\pL{2,})s$", r"\1")


def _measures(text: pa.Array, required: bool) -> tuple[pa.Array, pa.Array | None]:
    """If these are measurements such as "70 kg", the numbers and the units. Else `text`, None."""
    filled = len(text) - text.null_count
    if not (required or filled > _FEW_MEASURES) or not matches(text, r".*\d.*").any():
        return text, None
    if not pc.match_substring_regex(text, r"\pL|°").true_count:
        return text, None
    parts = pc.extract_regex(text, _MEASURE)
    before, number, after = (pc.struct_field(parts, name) for name in ("before", "number", "after"))
    units = pc.binary_join_element_wise(before, after, pa.scalar("", before.type))
    with_unit = matches(units, ".+")
    if 2 * with_unit.sum() <= filled or len(_unit_keys(units).drop_null().unique()) > _FEW_UNITS:
        return text, None
    # P001 and 12B are identifiers. "EUR 12.50" and "12kg" are not.
    if not required and not matches(number, ".*[.,].*").any():
        lettered = matches(text, r"\d+\pL")[with_unit].all() and len(after.unique().drop_null()) > 1
        if lettered or matches(before, ".+").any():
            return text, None
    return pc.if_else(with_unit, number, text), units.fill_null("")


def are_padded(text: pa.Array) -> bool:
    """Whether these are digits, some with leading zeros: codes such as 007, by the look of them."""
    filled = text.drop_null()
    digits = matches(filled, r"\d+") | _maybe_empty(filled)
    return bool(digits.all() and matches(filled, r"0\d+").any())


def as_numbers(text: pa.Array) -> Floats:
    """A rough reading, by the decimal mark that more cells allow. NaN where there is no number."""
    return min(_readings(text), key=lambda values: np.isnan(values).sum())


def _maybe_empty(text: pa.Array) -> Mask:
    return np.asarray(pc.is_in(pc.utf8_lower(text), pa.array(MAYBE_EMPTY)))


def _readings(text: pa.Array) -> tuple[Floats, Floats]:
    """The values with a decimal point and with a decimal comma. NaN where that gives no number."""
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
