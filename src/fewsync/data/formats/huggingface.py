"""Reads Hugging Face data sets whose inputs are images, text, arrays or a table."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from fewsync.core.errors import InputError, unknown_name
from fewsync.data.files import File, check_memory, on_disk
from fewsync.data.options import ReadOptions
from fewsync.data.raw import (
    Images,
    Labels,
    Numbers,
    RawData,
    RunningText,
    Targets,
    Windows,
    labels_in,
    targets_in,
)
from fewsync.data.tables.read import read_table
from fewsync.data.text import next_character, window_codes

_TESTS = ("test", "validation", "valid", "val", "dev")
_TARGETS = ("label", "labels", "target", "y")


def read_huggingface(source: Any, options: ReadOptions) -> RawData | RunningText:
    """Reads a data set that is given as an object, a saved folder or a name on the Hub."""
    options.allow_only("target", "client_column", "ignore", because="the data is Hugging Face's")
    try:
        if isinstance(source, Path):
            source = datasets.load_from_disk(str(source))
        elif isinstance(source, str):
            _, repository, *config = source.split(":", 2)
            source = datasets.load_dataset(
                repository, "".join(config) or None, trust_remote_code=False
            )
    # The library lets errors from HTTP, Arrow and every file format through.
    except Exception as error:
        raise InputError(f"Cannot read {source}: {error}") from error
    splits = dict(source) if isinstance(source, Mapping) else {"train": source}
    if not splits or not all(isinstance(split, datasets.Dataset) for split in splits.values()):
        raise InputError(
            f"Expected a Dataset or a DatasetDict with rows, not this {type(source).__name__}. "
            "A streaming data set must be loaded whole."
        )
    if len(splits) > 1 and "train" not in splits:
        raise InputError(f"None of the splits is called 'train': {', '.join(splits)}.")
    train = splits.pop("train" if "train" in splits else next(iter(splits)))
    if not len(train):
        raise InputError("The data has no training examples.")
    if options.site is not None and options.client_column not in train.features:
        options = replace(options, client_column=None)
    for name in (options.target, options.client_column, *options.ignore):
        if name is not None and name not in train.features:
            raise unknown_name("column", name, train.features)
    options = replace(options, target=options.target or _usual_target(train.features, options))
    tests = (n for n in _TESTS if n in splits and _is_labelled(splits[n], options.target))
    test = next(tests, None)

    taken = (options.target, options.client_column, *options.ignore)
    free = [name for name in train.features if name not in taken]
    column = _input_column(train, free, options)
    if column is None:
        raw: RawData | RunningText = read_table(_frame(train), options)
        note = f"; the split {test!r} is not used" if test else ""
    else:
        raw = _read_one_input([train, splits[test]] if test else [train], column, options)
        note = f"; inputs from {column!r}"
        note += f"; targets from {options.target!r}" if options.target else ""
        note += f"; the split {test!r} is the test set" if test else ""
        note += f"; not used: {', '.join(n for n in free if n != column)}" * (len(free) > 1)
    return replace(raw, notes=(f"Hugging Face data set{note}.", *raw.notes))


def _usual_target(features: Mapping[str, Any], options: ReadOptions) -> str | None:
    free = [name for name in features if name not in (options.client_column, *options.ignore)]
    named = [name for name in free if name in _TARGETS]
    candidates = named or [name for name in free if isinstance(features[name], datasets.ClassLabel)]
    return candidates[0] if len(candidates) == 1 else None


def _is_labelled(split: Any, target: str | None) -> bool:
    """Returns whether a split has targets. Secret labels are absent, or are all -1 or null."""
    if target is None or not len(split):
        return len(split) > 0
    if target not in split.features:
        return False
    values = split.select_columns([target]).with_format("arrow")[:][target]
    if isinstance(split.features[target], datasets.ClassLabel):
        return any(label not in (None, -1) for label in values.unique().to_pylist())
    return bool(values.null_count < len(values))


def _input_column(train: Any, free: list[str], options: ReadOptions) -> str | None:
    """Returns the one column that holds the inputs, or None if the data is a table."""
    images = [name for name in free if isinstance(train.features[name], datasets.Image)]
    if len(images) > 1:
        raise InputError(f"Several columns hold pictures: {', '.join(images)}. Ignore all but one.")
    if images:
        return images[0]
    if len(free) != 1 and not ("x" in free and options.target == "y"):
        return None
    name = free[0] if len(free) == 1 else "x"
    first = train.with_format("arrow")[:1]
    values = first[name].to_pylist()
    if isinstance(values[0], str):
        target = None if options.target is None else first[options.target][0].as_py()
        return name if target is None or (isinstance(target, str) and len(target) == 1) else None
    return name if isinstance(values[0], list) and len(free) == 1 else None


def _read_one_input(parts: list[Any], name: str, options: ReadOptions) -> RawData | RunningText:
    features = parts[0].features
    column = _column(parts, name)
    is_text = isinstance(column[0].as_py(), str)
    if options.target is None:
        if not is_text:
            raise InputError(f"Name the target, the column to predict: one of {list(features)}.")
        options.refuse("client_column", because="running text has no natural clients")
        train, *test = ("\n".join(_column([part], name).to_pylist()) for part in parts)
        return RunningText(train, test[0] if test else None)
    inputs: Windows | Images | Numbers
    targets: Labels | Targets
    if is_text:
        inputs, targets = next_character(_windows(column), _values(parts, options.target))
    else:
        targets = _targets(parts, options.target)
        if isinstance(features[name], datasets.Image):
            key = f"{parts[0].cache_files[:1]} {name} {options.max_clients}"
            inputs = Images(_image_files(column, name), key)
        else:
            inputs = Numbers(_numbers(column, name))
    is_test = np.repeat([False, True], list(map(len, parts))) if len(parts) == 2 else None
    owner = options.client_column
    clients = None if owner is None else labels_in(_values(parts, owner), "client ids")
    return RawData(inputs, targets, is_test, clients, target_name=options.target)


def _column(parts: list[Any], name: str) -> Any:
    """Returns one column of all the splits as undecoded Arrow data, whatever the user's format."""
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
        raise InputError(f"The column {name!r} must hold one number or name in each row.")
    return np.asarray(column.to_numpy())


def _targets(parts: list[Any], name: str) -> Labels | Targets:
    feature, values = parts[0].features[name], _values(parts, name)
    if not isinstance(feature, datasets.ClassLabel):
        return targets_in(values)
    if unlabelled := np.count_nonzero((values < 0) | (values >= feature.num_classes)):
        raise InputError(f"The column {name!r} has no class in {unlabelled:,} rows.")
    return Labels(tuple(feature.names), values)


def _windows(column: Any) -> NDArray[Any]:
    # Convert a chunk at a time, because Python strings take several times as much memory.
    step = 100_000
    starts = range(0, len(column), step)
    # Each chunk overlaps the previous one by a row, so that window lengths are compared across
    # chunks.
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


def _image_files(column: Any, name: str) -> list[File]:
    """Returns an image column as files, for fewsync to decode.

    The library's own decoder would open any format, and would fetch any URL in the data.
    """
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
    frame = dataset.with_format("arrow")[:].to_pandas(integer_object_nulls=True)
    for name, feature in dataset.features.items():
        if isinstance(feature, datasets.ClassLabel):
            frame[name] = pd.Categorical.from_codes(
                frame[name].fillna(-1).astype(int), feature.names
            )
    return frame
