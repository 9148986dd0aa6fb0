"""What the columns of a Hugging Face data set are: pictures, text, arrays or a table."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fewsync.core.errors import InputError
from fewsync.data.assembly.characters import next_character, window_codes
from fewsync.data.assembly.clients import clients_from
from fewsync.data.assembly.inputs import from_numbers
from fewsync.data.assembly.pictures import from_pictures
from fewsync.data.assembly.request import Request
from fewsync.data.assembly.rows import Rows, assemble
from fewsync.data.assembly.targets import Targets, targets_from
from fewsync.data.files import File, check_memory, on_disk
from fewsync.data.formats.table import read_tabular
from fewsync.data.formats.text import windows_of
from fewsync.data.splits import Splits


def read_columns(train: Any, named_test: tuple[str, Any] | None, request: Request) -> Splits:
    test_name, test = named_test or (None, None)
    roles = [name for name in (request.target, request.client_column) if name is not None]
    free = [name for name in train.features if name not in (*roles, *request.ignore)]
    column = _input_column(train, free, request)
    if column is None:
        splits = read_tabular(_frame(train), request)
        note = f"; the split {test_name!r} is not used" if test_name else ""
    else:
        parts = [train] if test is None else [train, test]
        splits = _read_one_input(parts, column, request)
        note = f"; inputs from {column!r}"
        note += f"; targets from {request.target!r}" if request.target else ""
        note += f"; the split {test_name!r} is the test set" if test_name else ""
        note += f"; not used: {', '.join(n for n in free if n != column)}" * (len(free) > 1)
    return replace(splits, notes=(f"Hugging Face data set{note}.", *splits.notes))


def _input_column(train: Any, free: list[str], request: Request) -> str | None:
    """The one column that holds the inputs, or None for a table."""
    pictures = [name for name in free if isinstance(train.features[name], datasets.Image)]
    if len(pictures) > 1:
        raise InputError(
            f"Several columns hold pictures: {', '.join(pictures)}. Ignore all but one."
        )
    if pictures:
        return pictures[0]
    if len(free) != 1 and not ("x" in free and request.target == "y"):
        return None
    name = free[0] if len(free) == 1 else "x"
    first = train.with_format("arrow")[:1]
    values = first[name].to_pylist()
    if isinstance(values[0], str):
        target = None if request.target is None else first[request.target][0].as_py()
        return name if target is None or (isinstance(target, str) and len(target) == 1) else None
    return name if isinstance(values[0], list) and len(free) == 1 else None


def _read_one_input(parts: list[Any], name: str, request: Request) -> Splits:
    features = parts[0].features
    column = _column(parts, name)
    is_text = isinstance(column[0].as_py(), str)
    if request.target is None:
        if not is_text:
            raise InputError(f"Name the target, the column to predict: one of {list(features)}.")
        request.refuse("client_column", because="running text has no natural clients")
        train, *test = ("\n".join(_column([part], name).to_pylist()) for part in parts)
        return windows_of(train, test[0] if test else None, request)
    if is_text:
        request.refuse_regression(because="the targets are characters")
        inputs, targets = next_character(_windows(column), _values(parts, request.target))
    else:
        targets = _targets(parts, request.target, request)
        if isinstance(features[name], datasets.Image):
            key = f"{parts[0].cache_files[:1]} {name} {request.max_clients}"
            inputs = from_pictures(_picture_files(column, name), key)
        else:
            inputs = from_numbers(_numbers(column, name))
    is_test = np.repeat([False, True], list(map(len, parts))) if len(parts) == 2 else None
    owner = request.client_column
    clients = None if owner is None else clients_from(_values(parts, owner))
    return assemble(Rows(inputs, targets, is_test, clients), request)


def _column(parts: list[Any], name: str) -> Any:
    """One column of every split, as Arrow holds it: undecoded, whatever the user's format."""
    if any(part.features.get(name) != parts[0].features[name] for part in parts):
        raise InputError(f"The column {name!r} is not of one type in every split.")
    tables = [part.select_columns([name]).with_format("arrow")[:] for part in parts]
    column = pa.concat_tables(tables)[name]
    if column.null_count:
        raise InputError(f"The column {name!r} is empty in {column.null_count:,} rows.")
    return column


def _values(parts: list[Any], name: str) -> NDArray[Any]:
    column = _column(parts, name)
    if isinstance(column[0].as_py(), list | dict):
        raise InputError(f"The column {name!r} must hold one number or name a row.")
    return np.asarray(column.to_numpy())


def _targets(parts: list[Any], name: str, request: Request) -> Targets:
    feature, values = parts[0].features[name], _values(parts, name)
    if not isinstance(feature, datasets.ClassLabel):
        return targets_from(values, request.task)
    request.refuse_regression(because=f"the column {name!r} holds classes")
    if unlabelled := np.count_nonzero((values < 0) | (values >= feature.num_classes)):
        raise InputError(f"The column {name!r} has no class in {unlabelled:,} rows.")
    return Targets(values, tuple(feature.names))


def _windows(column: Any) -> NDArray[Any]:
    # A chunk at a time: as Python's strings, windows take several times the room.
    step = 100_000
    starts = range(0, len(column), step)
    # Each overlaps the last by a row, so that all must have one length.
    chunks = [window_codes(column[max(0, i - 1) : i + step].to_pylist())[i > 0 :] for i in starts]
    return np.concatenate(chunks)


def _numbers(column: Any, name: str) -> NDArray[Any]:
    try:
        first = np.array(column[0].as_py(), np.float32)
        check_memory((len(column), *first.shape))
        numbers = np.empty((len(column), *first.shape), np.float32)
        for index, row in enumerate(column):
            np.stack([np.array(row.as_py(), np.float32)], out=numbers[index : index + 1])
    except InputError:
        raise
    except (TypeError, ValueError):
        raise InputError(f"The column {name!r} must hold numbers in rows of one shape.") from None
    return numbers


def _picture_files(column: Any, name: str) -> list[File]:
    """Decoded here, since the library would open any format, and fetch any address in the data."""
    files = []
    for row, entry in enumerate(column):
        if entry["bytes"].is_valid:
            files.append(File(Path(f"row {row} of {name}"), entry["bytes"].as_py, None))
        elif (path := Path(entry["path"].as_py() or "")).is_file():
            files.append(on_disk(path))
        else:
            raise InputError(f"Row {row} of {name!r} names {path}, which is not a local file.")
    return files


def _frame(dataset: Any) -> Any:
    import pandas as pd

    frame = dataset.with_format("arrow")[:].to_pandas()
    for name, feature in dataset.features.items():
        if isinstance(feature, datasets.ClassLabel):
            frame[name] = pd.Categorical.from_codes(
                frame[name].fillna(-1).astype(int), feature.names
            )
    return frame
