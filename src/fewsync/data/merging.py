"""Merges the summaries of a study's sites into one encoder. This is the server's side."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import ValidationError

from fewsync.core.errors import InputError
from fewsync.data.encoder import (
    MAX_CLASSES,
    Arrays,
    Categories,
    Characters,
    Columns,
    Encoder,
    Quantity,
    check_features,
)
from fewsync.data.images import HALF_BRIGHT
from fewsync.data.notes import counted, listing
from fewsync.data.options import ReadOptions
from fewsync.data.preprocessing.column_summaries import (
    MixedColumnError,
    column_from,
    column_of,
    describe,
    one_unit,
)
from fewsync.data.preprocessing.targets import (
    FEW_CLASSES,
    check_classes_are_shared,
    class_names,
)
from fewsync.data.raw import (
    Labels,
    labels_in,
)
from fewsync.data.spellings import fold
from fewsync.data.statistics import (
    ArraySummary,
    ClassSummary,
    Moments,
    QuantitySummary,
    Summary,
    TableSummary,
    padded,
    pooled,
)
from fewsync.data.tables.read import aligned, read_classes
from fewsync.data.tables.table import check_limit

# If the sites withhold the classes of a larger share of their rows, the targets may be no classes.
_MAX_WITHHELD_SHARE = 0.2
_DIFFERS = "A simulation equals the study only if it is given the study's schema."


class AskAgainError(InputError):
    """Raised if the sites guessed differently, and another round of summaries will settle it.

    Have every site summarise its data again with `options`, which differ from the earlier ones only
    in `task` and `categorical`, and pass them to `encoder_from` too.
    """

    def __init__(self, message: str, options: ReadOptions) -> None:
        super().__init__(message)
        self.options = options


def encoder_from(
    summaries: Mapping[str, dict[str, Any]], options: ReadOptions
) -> tuple[Encoder, list[str]]:
    """Returns the encoder for the sites' summaries, and notes for the server's operator.

    The encoder is the one that a simulation fits to the same files, unless the notes say otherwise.

    Raises:
        AskAgainError: If the sites must summarise their data again, with the error's `options`.
        InputError: If a summary is not valid, or if the sites' data do not fit together.
    """
    if not summaries:
        raise InputError("There is no site's summary to build a schema from.")
    # A simulation takes the order and the spelling of the columns from the folder's first file.
    sites = {site: _validated(site, summaries[site]) for site in sorted(summaries)}
    _agreed({site: summary.inputs.kind for site, summary in sites.items()}, "The data is")
    notes, differences = list[str](), list[str]()
    target = _target(sites, options, notes, differences)
    parts: dict[str, Any] = {site: summary.inputs for site, summary in sites.items()}
    inputs: Columns | Arrays | Characters
    match next(iter(parts.values())):
        case TableSummary():
            rows = sum(summary.rows for summary in sites.values())
            inputs = _columns(parts, rows, options, notes, differences)
        case ArraySummary():
            inputs = _scales(parts, notes, differences)
        case _:
            inputs = Characters((_agreed({s: p.window for s, p in parts.items()}, "A window has"),))
    check_features(math.prod(inputs.shape))
    if differences:
        least = " or ".join(map(str, sorted({summary.min_rows for summary in sites.values()})))
        differences.append(
            f"A site withholds what covers fewer than {least} of its rows. {_DIFFERS}"
        )
    return Encoder(inputs, target), notes + differences


def _validated(site: str, summary: Any) -> Summary:
    try:
        return Summary.model_validate(summary)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))[:200] or "the whole"
        raise InputError(
            f"The summary of {site} is not valid: {place}: {problem['msg']}."
        ) from None


def _agreed(values: Mapping[str, Any], subject: str) -> Any:
    """Returns the value that every site has, or raises an error that names two that differ."""
    (first, value), *_ = values.items()
    for site, own in values.items():
        if own != value:
            raise InputError(f"{subject} {value} at {first}, but {own} at {site}.")
    return value


def _target(
    sites: Mapping[str, Summary], options: ReadOptions, notes: list[str], differences: list[str]
) -> Quantity | Categories:
    name = next(iter(sites.values())).target_name
    classes = {site: s.target for site, s in sites.items() if isinstance(s.target, ClassSummary)}
    numbers = {site: s.target for site, s in sites.items() if isinstance(s.target, QuantitySummary)}
    subject = f"The target {name!r}" if name else "The target"
    if classes and numbers:
        message = (
            f"{subject} looks like classes at {next(iter(classes))}, but like quantities at "
            f"{next(iter(numbers))}. Write it alike at every site, or set task."
        )
        if options.task or any(isinstance(x, str) for c in classes.values() for x, _ in c.classes):
            raise InputError(message)
        raise AskAgainError(message, replace(options, task="regression"))
    if classes:
        return _categories(name, classes, sites, options, notes, differences)
    _, mean, deviation = (float(x[0]) for x in pooled([part.moments for part in numbers.values()]))
    if not deviation:
        raise InputError(
            f"{subject} has one value in all the rows that the sites describe, so there is nothing "
            "to learn. If the sites have too few rows to describe, give the study a schema."
        )
    if withheld := [site for site, part in numbers.items() if part.moments.withheld]:
        differences.append(f"{subject} is scaled without some values of {listing(withheld)}.")
    notes.append(f"{subject}: regression, with mean {mean:.7g} and deviation {deviation:.7g}")
    unit = one_unit(name, {site: part.unit for site, part in numbers.items()})
    return Quantity(name, mean, deviation, unit=unit)


def _categories(
    name: str,
    parts: Mapping[str, ClassSummary],
    sites: Mapping[str, Summary],
    options: ReadOptions,
    notes: list[str],
    differences: list[str],
) -> Categories:
    kind = next(iter(sites.values())).inputs.kind
    subject = f"The target {name!r}" if name else "The target"
    labels = [label for part in parts.values() for label, _ in part.classes]
    withheld = {site: part.withheld_rows for site, part in parts.items() if part.withheld}
    share = sum(withheld.values()) / max(1, sum(summary.rows for summary in sites.values()))
    may_be_quantities = options.task is None and not any(isinstance(x, str | bool) for x in labels)
    if any(part.declared for part in parts.values()):
        listed = {site: [label for label, _ in part.classes] for site, part in parts.items()}
        target = Categories(name, tuple(_agreed(listed, "The classes are")))
    elif not labels or (may_be_quantities and share > _MAX_WITHHELD_SHARE):
        raise InputError(
            f"{subject} has values that are too rare for the sites to name. If they are "
            "quantities, set task to 'regression'. If they are classes, list them in a schema."
        )
    elif kind == "text":
        if not all(isinstance(label, str) and len(label) == 1 for label in labels):
            raise InputError("The classes of text must be single characters.")
        target = Categories(name, tuple(sorted(set(map(str, labels)))))
    else:
        are_files = options.client_column is None or kind == "image files"
        target = _merged_classes(name, parts, kind == "a table", are_files)
        if may_be_quantities and kind == "a table" and target.width > FEW_CLASSES:
            message = f"{subject} has too many values to be classes. Set task."
            raise AskAgainError(message, replace(options, task="regression"))
    if not 2 <= target.width <= MAX_CLASSES:
        raise InputError(
            f"{subject} needs from 2 to {MAX_CLASSES:,} classes, but the sites name "
            f"{listing(class_names(target))}. List any rare classes in a schema."
        )
    notes.append(f"{subject}: {target.width:,} classes: {listing(class_names(target))}")
    if withheld:
        noun = "characters" if kind == "text" else "classes"
        differences.append(
            f"{listing(list(withheld))} withheld some rare {noun}. Their examples are used if "
            "another site has named them, and are otherwise left out of training and testing, with "
            f"a warning at the site. To use them all, list the {noun} in a schema."
        )
    return replace(target, partial=bool(withheld))


def _merged_classes(
    name: str, parts: Mapping[str, ClassSummary], is_table: bool, are_files: bool
) -> Categories:
    """Merges the sites' classes with the code that reads the targets of real files."""
    labels = [label for part in parts.values() for label, _ in part.classes]
    counts = [count for part in parts.values() for _, count in part.classes]
    check_limit(sum(counts), "cells")
    are_numbers = not any(isinstance(label, str | bool) for label in labels)
    if is_table:
        if nameless := [site for site, part in parts.items() if "" in dict(part.classes)]:
            raise InputError(f"The summary of {nameless[0]} is not valid: a class has no name.")
        by_site = {
            site: {class_names(Categories("", (label,)))[0]: n for label, n in part.classes}
            for site, part in parts.items()
        }
        column = replace(column_of(name, by_site), boolean=all(type(x) is bool for x in labels))
        numbers = np.repeat(np.array(labels, np.float64), counts) if are_numbers else None
        classes = read_classes(column, numbers, are_known=False)
    else:
        _agreed(
            {
                site: "text" if isinstance(part.classes[0][0], str) else "numbers"
                for site, part in parts.items()
                if part.classes
            },
            "The classes are",
        )
        classes = labels_in(np.repeat(np.array(labels), counts), "targets")
    if is_table or not classes.values:
        sizes = {
            site: sum(n for _, n in part.classes) for site, part in parts.items() if part.classes
        }
        clients = Labels(tuple(sizes), np.repeat(np.arange(len(sizes)), list(sizes.values())))
        check_classes_are_shared(name, classes, clients, are_files)
    return Categories(name, classes.values or classes.names, classes.aliases)


def _columns(
    tables: Mapping[str, TableSummary],
    rows: int,
    options: ReadOptions,
    notes: list[str],
    differences: list[str],
) -> Columns:
    (first, table), *_ = tables.items()
    ignored = {fold(name) for each in tables.values() for name in each.ignored}
    if unknown := [name for name in options.ignore if fold(name) not in ignored]:
        raise InputError(f"No site has a column {unknown[0]!r} to ignore. Correct its name.")
    sites = {}
    for site, own in tables.items():
        try:
            sites[site] = aligned(dict(own.columns), dict(table.columns), first)
        except InputError as error:
            raise InputError(f"The table of {site} does not fit: {error}.") from None
    outcomes, mixed = {}, dict[str, InputError]()
    for name in sites[first]:
        try:
            outcomes[name] = column_from(name, {s: own[name] for s, own in sites.items()}, rows)
        except MixedColumnError as error:
            if name in options.categorical:
                raise InputError(str(error)) from None
            mixed[name] = error
    if mixed:
        again = replace(options, categorical=(*options.categorical, *mixed))
        raise AskAgainError(str(next(iter(mixed.values()))), again)
    for name, outcome in outcomes.items():
        notes.append(describe(name, outcome))
        if outcome.withheld_by:
            effect = {
                "number": "some values, which are used but do not count towards its scale",
                "categories": "some categories, which are zeros unless another site named them",
                "": "its values, so it is left out",
            }[outcome.encoding.kind if outcome.encoding else ""]
            differences.append(f"{name}: {listing(outcome.withheld_by)} withheld {effect}.")
    used = tuple(outcome.encoding for outcome in outcomes.values() if outcome.encoding)
    if not used:
        raise InputError("\n".join(["No column is left to learn from.", *notes, *differences]))
    unnamed = _agreed({site: own.unnamed for site, own in tables.items()}, "The columns number")
    # One table has one decimal mark, whereas each file in a folder has its own.
    marks = {own.decimal_mark for own in tables.values()} - {""}
    mark = marks.pop() if len(marks) == 1 and options.client_column is not None else ""
    return Columns(used, unnamed, mark)


def _scales(parts: Mapping[str, ArraySummary], notes: list[str], differences: list[str]) -> Arrays:
    kind, moments = next(iter(parts.values())).kind, [part.moments for part in parts.values()]
    first = brightest = None
    if kind == "LIBSVM":  # A file shows only the indices that it uses.
        first = min(part.first_index for part in parts.values())
        end = max(part.first_index + part.shape[0] for part in parts.values())
        shape = [end - first]
        moments = [
            padded(p.moments, p.first_index - first, end - p.first_index - p.shape[0])
            for p in parts.values()
        ]
    elif kind == "image files":
        shape, moments = _image_shape(parts, differences)
        brightest = 255
    else:
        shape = _agreed({site: part.shape for site, part in parts.items()}, "The shape is")
        if kind == "arrays of pixels":
            brightest = 255 if any(part.bright for part in parts.values()) else HALF_BRIGHT - 1
    counts, means, deviations = pooled(moments)
    if not counts.any():
        raise InputError("The sites have too few examples to describe. Give the study a schema.")
    notes.append(f"Inputs: {kind}, of shape {'×'.join(map(str, shape))}, standardised.")
    if brightest is not None:
        notes.append(f"No site sends its brightest pixel, so the schema states {brightest}.")
    differences += [
        f"{site!r} withheld some values of {counted(part.moments.withheld, 'feature')}, which are "
        "used but do not count towards the scales."
        for site, part in parts.items()
        if part.moments.withheld
    ]
    scales = np.where(deviations > 0, deviations, 1.0)
    return Arrays(tuple(shape), tuple(means.tolist()), tuple(scales.tolist()), brightest, first)


def _image_shape(
    parts: Mapping[str, ArraySummary], differences: list[str]
) -> tuple[list[int], list[Moments]]:
    """Returns the shape for all the sites' images, and each site's statistics in that shape."""
    if odd := [site for site, p in parts.items() if len(p.shape) != 3 or p.shape[0] not in (1, 3)]:
        raise InputError(f"The summary of {odd[0]} is not valid: its shape is not an image's.")
    images = dict[tuple[int, ...], int]()
    for part in parts.values():
        size = tuple(part.shape[1:])
        images[size] = images.get(size, 0) + max(part.moments.counts) // math.prod(size)
    size, channels = max(images, key=images.__getitem__), max(p.shape[0] for p in parts.values())
    if others := [site for site, part in parts.items() if tuple(part.shape[1:]) != size]:
        differences.append(f"{listing(others)} measured the scales on images of another size.")
    moments = []
    for part in parts.values():
        own, repeats = part.moments, channels // part.shape[0]
        factor = math.prod(size) / math.prod(part.shape[1:])
        counts, squares = [round(n * factor) for n in own.counts], [x * factor for x in own.squares]
        moments.append(
            Moments.model_construct(
                counts=counts * repeats, means=own.means * repeats, squares=squares * repeats
            )
        )
    return [channels, *size], moments
