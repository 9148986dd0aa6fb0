"""Data sets of Hugging Face's `datasets`: finding one, and choosing its splits and its target."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from fewsync.core.errors import InputError, unknown_name
from fewsync.data.assembly.request import Request
from fewsync.data.splits import Splits

PREFIX = "hf:"
_TESTS = ("test", "validation", "valid", "val", "dev")
_TARGETS = ("label", "labels", "target", "y")


def is_saved(folder: Path) -> bool:
    markers = [["dataset_dict.json"], ["dataset_info.json", "state.json"]]
    return any(all((folder / name).is_file() for name in names) for names in markers)


def read_saved(folder: Path, request: Request) -> Splits:
    with _using_datasets(folder) as datasets:
        loaded = datasets.load_from_disk(str(folder))
    return read_dataset(loaded, request)


def read_named(source: str, request: Request) -> Splits:
    name, _, config = source.removeprefix(PREFIX).partition(":")
    # A bare name may be one of the library's own loaders, and `pandas` unpickles local files.
    if "/" not in name:
        raise InputError(f"Write {PREFIX}OWNER/NAME or {PREFIX}OWNER/NAME:CONFIG, not {source}.")
    with _using_datasets(source) as datasets:
        loaded = datasets.load_dataset(name, config or None, trust_remote_code=False)
    return read_dataset(loaded, request)


def read_dataset(source: Any, request: Request) -> Splits:
    import datasets

    from fewsync.data.formats.huggingface_columns import read_columns

    request.refuse_layout(because="a Hugging Face data set is not a CSV file or a workbook")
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
    for name in (request.target, request.client_column, *request.ignore):
        if name is not None and name not in train.features:
            raise unknown_name("column", name, train.features)
    request = replace(request, target=request.target or _usual_target(train.features, request))
    for name in _TESTS:
        if name in splits and _is_labelled(splits[name], request.target):
            return read_columns(train, (name, splits[name]), request)
    return read_columns(train, None, request)


@contextmanager
def _using_datasets(source: object) -> Iterator[Any]:
    try:
        import datasets
    except ImportError:
        raise InputError(
            f"Reading {source} needs an extra: pip install 'fewsync[datasets]'"
        ) from None
    try:
        yield datasets
    except Exception as error:  # The library passes on those of HTTP, Arrow and every format.
        raise InputError(f"Cannot read {source}: {error}") from error


def _usual_target(features: Mapping[str, Any], request: Request) -> str | None:
    import datasets

    free = [name for name in features if name not in (request.client_column, *request.ignore)]
    named = [name for name in free if name in _TARGETS]
    candidates = named or [name for name in free if isinstance(features[name], datasets.ClassLabel)]
    return candidates[0] if len(candidates) == 1 else None


def _is_labelled(split: Any, target: str | None) -> bool:
    """A test split whose labels are secret has none, or holds -1 or null in their place."""
    import datasets

    if target is None or not len(split):
        return len(split) > 0
    if target not in split.features:
        return False
    values = split.select_columns([target]).with_format("arrow")[:][target]
    if isinstance(split.features[target], datasets.ClassLabel):
        return any(label not in (None, -1) for label in values.unique().to_pylist())
    return bool(values.null_count < len(values))
