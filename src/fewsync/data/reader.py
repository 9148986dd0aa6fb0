"""The user's own data: the source decides which reader takes it."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fewsync.core.errors import InputError
from fewsync.data.files import (
    ARCHIVE_SUFFIXES,
    PARQUET_SUFFIXES,
    WORKBOOK_SUFFIXES,
    existing,
    in_folder,
    open_plain,
    plain_suffix,
    reading,
    subfolders,
)
from fewsync.data.formats.folders import has_classes, read_folders
from fewsync.data.formats.leaf import json_files, read_leaf
from fewsync.data.formats.libsvm import is_libsvm, read_libsvm
from fewsync.data.formats.npz import read_npz
from fewsync.data.formats.sites import Sites, as_sites, files_by_client
from fewsync.data.formats.text import read_text
from fewsync.data.notes import doubting
from fewsync.data.options import ReadOptions, TaskKind, encodings_as_text
from fewsync.data.pictures import is_picture
from fewsync.data.preprocessing.pipeline import preprocess
from fewsync.data.raw import RawData, RunningText
from fewsync.data.spellings import fold
from fewsync.data.splits import Splits

_TABLES = (".csv", ".tsv", *PARQUET_SUFFIXES, *WORKBOOK_SUFFIXES)
# The UCI repository's suffix for CSV, which LIBSVM files have too.
_UCI = ".data"
_LIBSVM = (".libsvm", ".svm", ".svmlight")
_TEXTS = (".txt", ".text", ".md", "")
_SAVED_BY_DATASETS = (["dataset_dict.json"], ["dataset_info.json", "state.json"])
_SNIFFED_BYTES = 2**16
# The end of a path that gives a named data set away.
_PUBLISHED = {
    r"-images[-.]idx3-ubyte(\.gz)?$": "mnist or --dataset fashion-mnist",
    r"(data_batch_\d|test_batch)(\.bin)?$|cifar-10-(python|binary)\.tar\.gz$": "cifar-10",
    r"cifar-?100[^/]*/train(\.bin)?$|cifar-100-(python|binary)\.tar\.gz$": "cifar-100",
    r"wnids\.txt$|tiny-imagenet-200\.zip$": "tiny-imagenet",
}

logger = logging.getLogger("fewsync")


def read(
    source: Any,
    *,
    target: str | None = None,
    client_column: str | None = None,
    ignore: Iterable[str] = (),
    task: TaskKind | None = None,
    test_share: float = 0.2,
    max_clients: int | None = None,
    sheet: str | None = None,
    encoding: str | Mapping[str, str] | None = None,
    header: bool = True,
    schema: str | os.PathLike[str] | None = None,
) -> Splits:
    """Read your own data, scaled by its training examples or by a schema. The `notes` say how.

    **Delimited files** end in `.csv`, `.tsv` or `.data`, perhaps with `.gz`, `.bz2` or `.xz`. These
    give the same result as a clean file:

    - commas, semicolons, tabs or bars, or Excel's `sep=` line; a byte-order mark; any line ending;
    - stray spaces, empty rows and empty columns;
    - titles above the header, a repeated header, and labelled totals or remarks below the data;
    - decimal commas, thousands separators, currency and per cent signs (`12%` is 12), `(5)` for −5;
    - the quoted row names that R's `write.table` adds.

    These are refused, with the line and column: a word or an infinity among numbers; two decimal
    marks or two units in a column; `1,234` when nothing shows the decimal mark; a row of the wrong
    length, or a stray quote; subtotals, or a last row that sums the rest under no known label; two
    columns with one name; a row with no client.

    `?`, `N/A`, `#N/A`, `NaN`, `NULL` and the like are empty in any column. `NA`, `None`, `null`,
    `missing` and `-` are empty among numbers, and names among text. Words that differ only in case
    are one category, but codes of one or two letters stay apart. `True`, `yes` and `1` are one
    value in a column that holds nothing but true and false.

    **Workbooks** (`.xlsx`, `.xlsm`, `.xlsb`, `.xls`, `.ods`) are read as the same rows in a CSV
    file would be, hidden ones too. A formula gives its saved value, and merged cells all have the
    value that they show. An error such as `#DIV/0!`, or a formula that was never calculated, is
    refused with its place, or, in `.xls` and `.xlsb`, with the advice to save as `.xlsx`. Formats
    do not count: 12% is 0.12.

    **A folder with a file a client** holds tables, NPZ files or LIBSVM files, or folders with one
    each. Scales, categories and classes come from all together. Tables may differ in format and in
    the order and case of their columns. A column that some lack is refused unless it is ignored,
    and so are files named like `train.csv` and `test.csv`, and clients that share no class. Each
    file holds out the same test rows as it does when it is read alone.

    **A folder of pictures** has a class for each folder, or each in `train/`, and a test set in
    `test/` or else `val/`. Pictures are turned by their EXIF tag, laid on white, and resized to
    their commonest size, at most 64 pixels a side. They have one channel if all are grey.

    **NPZ files** have inputs under `x`, `inputs`, `features`, `images` or `data`; targets, perhaps
    one-hot, under `y`, `targets` or `labels`; any clients under `clients`, `client_ids` or `users`;
    and any test set under `x_test`, `test_x`, `X_val` and so on. Images may have channels first or
    last, and (N, H, W) is images if square or uint8. Nothing is unpickled.

    **LIBSVM files** are known by their content and made dense. `NAME.t` is the test set of `NAME`.

    **Running text** is cut into windows of 80 characters, each of which predicts the next. The test
    set is up to 10,000 windows from the end, which no training window touches. The command
    takes any validation windows from the end of the rest, in the same way.

    **Hugging Face data** needs the `datasets` extra. Inputs are an image column, windows of text, a
    column of vectors, a lone column of running text, or else a table. The target defaults to
    `label`, `target`, `y` or the only `ClassLabel`. The test set is a labelled `test` split, or
    else `validation`; a table uses only `train`.

    Args:
        source: A path to any of those, to a Parquet file or to a folder in LEAF's layout; a pandas
            DataFrame; a Hugging Face `Dataset` or `DatasetDict`; or `"hf:OWNER/NAME[:CONFIG]"`.
        target: The column, in any case, or the key of an NPZ file, to predict. Rows where it is
            empty are left out and counted.
        client_column: The column or key that says whose each example is.
        ignore: Columns that are not to be inputs, such as a second outcome.
        task: "classification" or "regression". By default, text and a table's codes such as `007`
            are classes, and fractions are quantities. Up to 20 different whole numbers are classes,
            in a table only given two rows a value. More are quantities in a table; elsewhere they
            are classes if they count up from about 0 and recur, and are otherwise refused.
        test_share: The share to hold out of each client, or else of each class or of a table's
            rows, if the source has no test set. A run's seed does not change which.
        max_clients: Keep a sample of the natural clients, the same for every run.
        sheet: A workbook's sheet. By default the only one that names the target in its first 50
            rows, or else the only one with anything there.
        encoding: That of a CSV or text file, if not UTF-8: "cp1252" for Excel's plain CSV in
            Western Europe. It is never detected. In a folder, `{"cork.csv": "cp1252"}` gives that
            of one file and leaves the others as UTF-8.
        header: False if a table's first row is data. Its columns are then c1, c2 and so on.
        schema: A TOML file that states the target, the columns, and their scales or categories.
            Nothing is then guessed or fitted. `fewsync schema` drafts one.

    Raises:
        InputError: If a file is missing, damaged, ambiguous or past a limit, or an option is given
            that the source has no use for.

    Examples:
        >>> import fewsync, pandas as pd
        >>> table = pd.DataFrame({"dose": [1.5, 2.5, 7.5, 8.5] * 5, "ill": [*"yynn"] * 5})
        >>> data = fewsync.data.read(table, target="ill")
        >>> data.train[0].shape, data.class_names
        (torch.Size([16, 1]), ('n', 'y'))
    """
    options = ReadOptions(
        target=target,
        client_column=client_column,
        ignore=(ignore,) if isinstance(ignore, str) else tuple(ignore),
        task=task,
        test_share=test_share,
        max_clients=max_clients,
        sheet=sheet,
        encoding=encodings_as_text(encoding),
        header=header,
    )
    splits = read_source(source, options if schema is None else with_schema(options, schema))
    for warning in splits.warnings:
        logger.warning(warning)
    return splits


def with_schema(options: ReadOptions, path: str | os.PathLike[str]) -> ReadOptions:
    from fewsync.data.schema import read_schema  # Imports pydantic.

    encoder = read_schema(path)
    if options.target and encoder.target.name and fold(options.target) != fold(encoder.target.name):
        raise InputError(
            f"The target in {path} is {encoder.target.name!r}, not {options.target!r}."
        )
    return options.applying(encoder)


def read_source(source: Any, options: ReadOptions) -> Splits:
    raw = _read_raw(source, options)
    with doubting(raw.doubt if isinstance(raw, RawData) else ""):
        return preprocess(raw, options)


def _read_raw(source: Any, options: ReadOptions) -> RawData | RunningText:
    if isinstance(source, str) and source.startswith("hf:"):
        # A bare name may be one of the library's own loaders, and `pandas` unpickles local files.
        if "/" not in source.split(":")[1]:
            raise InputError(f"Write hf:OWNER/NAME or hf:OWNER/NAME:CONFIG, not {source}.")
        return _read_huggingface(source, options)
    if isinstance(source, str | os.PathLike):
        path = existing(source).absolute()
        return _read_folder(path.resolve(), options) if path.is_dir() else _read_file(path, options)
    # By name, so that neither library is imported to find that the source is not theirs.
    kinds = {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(source).__mro__}
    if ("pandas", "DataFrame") in kinds:
        return _read_table(source, options)
    if any(package == "datasets" for package, _ in kinds):
        return _read_huggingface(source, options)
    raise InputError(
        f"Expected a path, a DataFrame or a Hugging Face data set, not {type(source).__name__}. "
        "Tensors and torch Datasets go straight to fewsync.simulate."
    )


def _read_folder(folder: Path, options: ReadOptions) -> RawData | RunningText:
    if any(all((folder / name).is_file() for name in names) for names in _SAVED_BY_DATASETS):
        return _read_huggingface(folder, options)
    for base in (folder, folder / "data"):
        # Folders of pictures may have a JSON file beside their classes.
        if json_files(base / "train") and not subfolders(base / "train"):
            return read_leaf(base, options)
    for file in in_folder(folder, lambda name: not is_picture(name)):
        _refuse_published(file.path, folder)
    sites = files_by_client(folder, (*_TABLES, _UCI, ".npz", *_LIBSVM))
    # Folders of pictures may have tables beside their classes.
    if sites and not has_classes(folder):
        return _read_sites(folder, sites, options)
    return read_folders(folder, options)


def _read_sites(folder: Path, files: list[tuple[str, Path]], options: ReadOptions) -> RawData:
    first_for = {_reader_of(path): path for _, path in reversed(files)}
    if len(first_for) > 1:
        names = " and ".join(sorted(path.name for path in first_for.values()))
        raise InputError(f"{folder} has {names}, which cannot be clients of one data set.")
    (reader,) = first_for
    assert reader is not None
    return reader(as_sites(folder, files), options)


def _read_file(path: Path, options: ReadOptions) -> RawData | RunningText:
    _refuse_published(path, path)
    if path.name.lower().endswith(ARCHIVE_SUFFIXES):
        raise InputError(f"{path} is an archive. Extract it, and give the file or folder inside.")
    if reader := _reader_of(path):
        return reader(path, options)
    if plain_suffix(path) in _TEXTS:
        return read_text(path, options)
    raise InputError(
        f"Cannot tell how to read {path}. Give a table (.csv, .tsv, .xlsx, .parquet), arrays "
        "(.npz), a LIBSVM file, running text (.txt), or a folder: with a file a client, of "
        "pictures by class, or in LEAF's layout."
    )


def _reader_of(path: Path) -> Callable[[Path | Sites, ReadOptions], RawData] | None:
    """For the kinds of file that can also be one client among others."""
    suffix = plain_suffix(path)
    if suffix in _TABLES:
        return _read_table
    if suffix == ".npz":
        return read_npz
    with reading(path):
        if not path.is_file():
            raise InputError("it is not a regular file")
        with open_plain(path) as stream:
            start = stream.read(_SNIFFED_BYTES)
    # LIBSVM's own files have any suffix or none.
    if suffix in _LIBSVM or is_libsvm(start):
        return read_libsvm
    return _read_table if suffix == _UCI else None


def _read_table(source: Any, options: ReadOptions) -> RawData:
    from fewsync.data.tables.read import read_table  # Imports pandas.

    return read_table(source, options)


def _read_huggingface(source: Any, options: ReadOptions) -> RawData | RunningText:
    if find_spec("datasets") is None:
        raise InputError(f"Reading {source} needs an extra: pip install 'fewsync[datasets]'")
    from fewsync.data.formats.huggingface import read_huggingface

    return read_huggingface(source, options)


def _refuse_published(file: Path, given: Path) -> None:
    for pattern, name in _PUBLISHED.items():
        if re.search(pattern, file.as_posix().lower()):
            raise InputError(
                f"{given} looks like a published data set, since it has {file.name}. "
                f"Add --dataset {name} (in Python, use data.load)."
            )
