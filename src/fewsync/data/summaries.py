"""Builds one encoder for several sites, without pooling their data.

Each site calls `summarise`, the server calls `encoder_from`, and each site then calls `read_site`
with that encoder. A summary holds counts, means, sums of squares and the names of categories. It
leaves out whatever covers fewer than `min_rows` of the site's rows.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewsync.core.errors import InputError
from fewsync.data.encoder import (
    MAX_CLASSES,
    Label,
)
from fewsync.data.holdout import in_client_order
from fewsync.data.images import HALF_BRIGHT, decode_images
from fewsync.data.merging import AskAgainError, encoder_from
from fewsync.data.notes import with_warning
from fewsync.data.one_site import at_site, own_examples, read_site
from fewsync.data.options import ReadOptions
from fewsync.data.preprocessing.arrays import check_finite, take_rows
from fewsync.data.preprocessing.column_summaries import (
    summarise_column,
)
from fewsync.data.preprocessing.pipeline import choose_test_rows
from fewsync.data.preprocessing.targets import (
    FEW_CLASSES,
    guess_task,
)
from fewsync.data.raw import (
    Cells,
    Images,
    Labels,
    Numbers,
    RawData,
    RunningText,
    Windows,
)
from fewsync.data.reader import read_raw
from fewsync.data.splits import Mask
from fewsync.data.statistics import (
    MIN_ROWS,
    ArraySummary,
    ClassSummary,
    QuantitySummary,
    Summary,
    TableSummary,
    TextSummary,
    common,
    moments_of,
)
from fewsync.data.text import WINDOW, code_points

__all__ = [
    "MIN_ROWS",
    "AskAgainError",
    "column_names",
    "encoder_from",
    "in_client_order",
    "read_site",
    "summarise",
]


def column_names(source: Any, options: ReadOptions, site: str = "") -> list[str]:
    """Returns a table's target and then its other columns, or an empty list for any other data.

    The client column and the ignored columns are left out, since a site need not have them.
    """
    raw = read_raw(source, at_site(source, options, site))
    if not (isinstance(raw, RawData) and isinstance(raw.inputs, Cells)):
        return []
    return [raw.target_name, *(column.name for column in raw.inputs.columns)]


def summarise(
    source: Any, options: ReadOptions, site: str, *, min_rows: int = MIN_ROWS
) -> dict[str, Any]:
    """Returns what a site sends for `encoder_from`, as plain JSON.

    An error may quote the site's cells, so its message must stay at the site.

    Args:
        source: This is the site's data, as for `read_site`.
        options: These are the simulation's options, without an encoder.
        site: This is the site's name.
        min_rows: Nothing that covers fewer rows than this is sent. It is at least `MIN_ROWS`.
    """
    if not isinstance(min_rows, int) or min_rows < MIN_ROWS:
        raise InputError(f"min_rows must be a whole number of at least {MIN_ROWS}, not {min_rows}.")
    options = at_site(source, options, site)
    raw = own_examples(source, options)
    if isinstance(raw, RunningText):
        codes, counts = np.unique(code_points(raw.train + (raw.test or "")), return_counts=True)
        target = _common(list(map(chr, codes)), counts, min_rows)
        summary = Summary(
            min_rows=min_rows,
            rows=int(counts.sum()),
            target=target,
            inputs=TextSummary(window=WINDOW),
        )
    else:
        with with_warning(raw.warning):
            summary = _summary(raw, options, min_rows)
    return summary.model_dump(mode="json")


def _summary(raw: RawData, options: ReadOptions, min_rows: int) -> Summary:
    assert raw.clients is not None
    rows, targets = len(raw.clients.codes), _own_targets(raw, options)
    classes = targets.codes if isinstance(targets, Labels) else None
    train = ~choose_test_rows(raw, classes, rows, options)[0]
    if not train.any():
        raise InputError("The data has no training examples.")
    target: QuantitySummary | ClassSummary
    if isinstance(targets, Labels):
        target = _own_classes(raw, targets, min_rows)
    else:
        assert not isinstance(raw.targets, Labels)
        moments = moments_of(targets[train, None, None], min_rows)
        target = QuantitySummary(moments=moments, unit=raw.targets.unit)
    inputs: TableSummary | ArraySummary | TextSummary
    if isinstance(raw.inputs, Cells):
        inputs = _table(raw.inputs, train, min_rows)
    elif isinstance(raw.inputs, Windows):
        inputs = TextSummary(window=raw.inputs.tokens.shape[1])
    else:
        inputs = _arrays(raw.inputs, train, min_rows)
    return Summary(
        min_rows=min_rows, rows=rows, target_name=raw.target_name, target=target, inputs=inputs
    )


def _own_targets(raw: RawData, options: ReadOptions) -> Labels | NDArray[Any]:
    """Decides the task as `interpret` does, except that a site may have few rows or one class."""
    if options.task == "regression":
        if isinstance(raw.targets, Labels) or raw.targets.numbers is None:
            raise InputError("task does not apply, because the targets are classes.")
        return raw.targets.numbers
    if isinstance(raw.targets, Labels):
        return raw.targets
    numbers = raw.targets.numbers
    if options.task is None and raw.targets.ambiguous and numbers is not None:
        are_few = len(np.unique(numbers)) <= FEW_CLASSES and not (numbers % 1).any()
        if not are_few and guess_task(numbers, raw.is_table) == "regression":
            return numbers
    return raw.targets.as_classes()


def _own_classes(raw: RawData, classes: Labels, min_rows: int) -> ClassSummary:
    counts = np.bincount(classes.codes, minlength=len(classes.names))
    if isinstance(raw.inputs, Windows):
        # Windows overlap, so a character that occurs once is in many of them, but in each place of
        # a window only once.
        for place in raw.inputs.tokens.T:
            counts = np.maximum(counts, np.bincount(place, minlength=len(counts)))
    elif isinstance(raw.targets, Labels) and raw.target_name:  # Hugging Face's `ClassLabel`.
        return ClassSummary(classes=[(name, 0) for name in classes.names], declared=True)
    return _common(classes.values or classes.names, counts, min_rows)


def _common(labels: Sequence[Label], counts: NDArray[Any], min_rows: int) -> ClassSummary:
    sent = [pair for pair in zip(labels, common(counts, min_rows), strict=True) if pair[1]]
    if len(sent) > MAX_CLASSES:
        raise InputError(f"{len(sent):,} classes are past the limit of {MAX_CLASSES:,}.")
    rare = int(counts[counts < min_rows].sum())
    return ClassSummary(classes=sent, withheld=rare > 0, withheld_rows=rare - rare % min_rows)


def _table(cells: Cells, train: Mask, min_rows: int) -> TableSummary:
    columns = [
        (c.name, summarise_column(c.take(cells.rows), cells.reader, train, len(c.places), min_rows))
        for c in cells.columns
    ]
    return TableSummary(
        columns=columns,
        ignored=list(cells.ignored),
        unnamed=cells.unnamed,
        decimal_mark=cells.reader.decimal_mark(),
    )


def _arrays(inputs: Numbers | Images, train: Mask, min_rows: int) -> ArraySummary:
    rows = np.flatnonzero(train), np.flatnonzero(~train)
    if isinstance(inputs, Images):
        values, kind, first = decode_images(inputs, *rows)[0], "image files", None
    else:
        (values, testing), first = take_rows(inputs.values, *rows), inputs.first_index
        check_finite(values)
        check_finite(testing)
        are_pixels = values.ndim == 4 and values.dtype == np.uint8
        kind = "arrays of pixels" if are_pixels else "arrays" if first is None else "LIBSVM"
    features = values.shape[1] if values.ndim == 4 else values[0].size
    grouped = values.reshape(len(values), features, -1)
    bright = kind == "arrays of pixels" and (grouped.max((1, 2)) >= HALF_BRIGHT).sum() >= min_rows
    return ArraySummary.model_validate(
        {
            "kind": kind,
            "shape": values.shape[1:],
            "moments": moments_of(grouped, min_rows),
            "bright": bool(bright),
            "first_index": first or 0,
        }
    )
