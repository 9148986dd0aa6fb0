"""Reads the user's own data, by choosing the reader that fits the source."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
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
from fewsync.data.images import is_image
from fewsync.data.notes import with_warning
from fewsync.data.options import ReadOptions, TaskKind, encodings_as_text
from fewsync.data.preprocessing.pipeline import preprocess
from fewsync.data.raw import RawData, RunningText
from fewsync.data.spellings import fold
from fewsync.data.splits import Splits
from fewsync.data.text import read_text

_TABLES = (".csv", ".tsv", *PARQUET_SUFFIXES, *WORKBOOK_SUFFIXES)
# The UCI repository uses this suffix for CSV files, and some LIBSVM files have it too.
_UCI = ".data"
_LIBSVM = (".libsvm", ".svm", ".svmlight")
_TEXTS = (".txt", ".text", ".md", "")
_SAVED_BY_DATASETS = (["dataset_dict.json"], ["dataset_info.json", "state.json"])
_SNIFFED_BYTES = 2**16
# Path endings that identify a published data set, and the name to suggest for each.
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
    """Reads your own data, and returns standardised training and test sets as a `Splits`.

    The scales come from the training examples, or from a `schema` if you give one. The result's
    `notes` say how the source was read. These kinds of source are supported.

    **Delimited files** end in `.csv`, `.tsv` or `.data`, and may be compressed as `.gz`, `.bz2` or
    `.xz`. A file gives the same result as a clean one even if it has:

    - commas, semicolons, tabs or bars as separators, Excel's `sep=` line, a byte-order mark, or any
      kind of line ending;
    - stray spaces, empty rows or empty columns;
    - titles above the header, a repeated header, or labelled totals or remarks below the data;
    - decimal commas, thousands separators, currency or per cent signs (`12%` is read as 12), or
      `(5)` for −5;
    - the quoted row names that R's `write.table` adds.

    A file is refused, with an error that gives the line and column, if it has:

    - a word or an infinity in a column of numbers;
    - two different decimal marks or units in one column;
    - a value such as `1,234`, when nothing else shows whether the comma is a decimal mark;
    - a row of the wrong length, or a stray quote;
    - subtotals, or a last row that sums the other rows but has no known label such as "Total";
    - two columns with the same name, or a row that names no client.

    `?`, `N/A`, `#N/A`, `NaN`, `NULL` and the like count as empty cells in any column. `NA`, `None`,
    `null`, `missing` and `-` count as empty in a column of numbers, but as categories in a column
    of text. Words that differ only in case are one category, except for codes of one or two
    letters. In a column that holds only true and false values, `True`, `yes` and `1` are the same
    value.

    **Workbooks** (`.xlsx`, `.xlsm`, `.xlsb`, `.xls`, `.ods`) are read like a CSV file with the same
    rows, including any hidden rows. A formula gives its saved value, and every cell of a merged
    range gets the value that the range shows. Display formats are ignored, so a cell shown as 12%
    is read as 0.12. An error value such as `#DIV/0!`, or a formula that was never calculated, is
    refused. The message gives the cell's position or, for `.xls` and `.xlsb`, advises you to save
    the file as `.xlsx`.

    **A folder with one file for each client** may hold tables, NPZ files, LIBSVM files or `.txt`
    files of running text. Each file may also be in a subfolder of its own. Scales, categories and
    classes are computed from all the files together. Tables may differ in format, and in the order
    and case of their column names. The folder is refused if some files lack a column that you do
    not `ignore`, if the files are named like `train.csv` and `test.csv`, or if the clients share no
    class. Each file holds out the same test rows as it would if it were read alone.

    **A folder of images** has a subfolder for each class, either directly or inside `train/`. With
    `train/`, the test set comes from `test/`, or else from `val/`. Images are rotated according to
    their EXIF tag, and transparent areas become white. All images are resized to the commonest
    size, scaled down to at most 64 pixels a side. They get one channel if all of them are grey.
    With `client_column="folder"`, each subfolder is a client, and is laid out in this way.

    **NPZ files** hold the inputs under the key `x`, `inputs`, `features`, `images` or `data`, and
    the targets, which may be one-hot, under `y`, `targets` or `labels`. They may also hold client
    ids under `clients`, `client_ids` or `users`, and a test set under keys such as `x_test`,
    `test_x` or `X_val`. Images may have their channels first or last. An array of shape (N, H, W)
    is read as images if H equals W or its type is uint8. Nothing is unpickled.

    **LIBSVM files** are recognised by their content, and are converted to dense tensors. If a file
    `NAME.t` lies beside the file `NAME`, it is used as the test set.

    **Running text** is cut into windows of 80 characters, and each window's target is the next
    character. The test set is up to 10,000 windows from the end of the text, which no training
    window overlaps. The `fewsync` command takes any validation windows from the end of the
    remaining text in the same way.

    **Hugging Face data** needs the `datasets` extra. The inputs may be an image column, windows of
    text, a column of vectors, or a single column of running text. Anything else is read as a table.
    The target defaults to the column `label`, `target` or `y`, or else to the only `ClassLabel`
    column. The test set is the `test` split if it has labels, or else `validation`. A table uses
    only the `train` split.

    Args:
        source: This may be the path of any file or folder described above, of a Parquet file, or of
            a folder in the layout of the LEAF benchmark. It may also be a pandas DataFrame, a
            Hugging Face `Dataset` or `DatasetDict`, or a name on the Hub,
            `"hf:OWNER/NAME[:CONFIG]"`.
        target: This names the column or NPZ key to predict. A table's column may be named in upper
            or lower case. Rows with an empty target are left out, and the notes count them.
        client_column: This names the column or NPZ key that says which client owns each example.
            For a folder that has a subfolder of images for each client, it is "folder".
        ignore: These columns are not used as inputs. A second outcome is a typical example.
        task: This is "classification" or "regression", and by default is inferred from the targets.
            Text, and codes such as `007` in a table, mean classification. Fractions mean
            regression. Up to 20 distinct whole numbers mean classification, although a table also
            needs an average of two rows for each value. More than 20 mean regression in a table. In
            other sources they mean classification if they count up from about 0 and recur, and are
            otherwise refused.
        test_share: If the source has no test set, this share of each client's examples is held out
            for testing. Without clients, the share is taken from each class, or from all the rows
            of a table. A run's seed does not affect which examples are held out.
        max_clients: If the source defines its own clients, a sample of at most this many training
            clients is kept. Every run gets the same sample.
        sheet: This names the sheet to read from a workbook. The default is the only sheet that
            names the target in its first 50 rows, or else the only sheet with anything in those
            rows.
        encoding: This gives the encoding of a CSV or text file that is not UTF-8, since encodings
            are never detected. Excel's plain CSV in Western Europe is "cp1252". For a folder,
            `{"cork.csv": "cp1252"}` sets the encoding of one file and leaves the others as UTF-8.
        header: Pass False if a table's first row is data. The columns are then named c1, c2 and so
            on.
        schema: This is the path of a TOML file that states the target, the columns, and their
            scales or categories. Nothing is then guessed or fitted. `fewsync schema` drafts such a
            file.

    Raises:
        InputError: If a file is missing, damaged, ambiguous or too large, or if you give an option
            that does not apply to the source.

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
    """Returns `options` with the encoding that the schema file at `path` states."""
    from fewsync.data.schema import read_schema  # Imports pydantic.

    encoder = read_schema(path)
    if options.target and encoder.target.name and fold(options.target) != fold(encoder.target.name):
        raise InputError(
            f"The target in {path} is {encoder.target.name!r}, not {options.target!r}."
        )
    return options.applying(encoder)


def read_source(source: Any, options: ReadOptions) -> Splits:
    """Does the work of `read`, with the options given as a `ReadOptions`."""
    raw = read_raw(source, options)
    if isinstance(raw, RawData) and raw.clients is not None and not raw.clients_are_numbered:
        raw = replace(raw, clients=options.holdout.renumbered(raw.clients))
    with with_warning(raw.warning if isinstance(raw, RawData) else ""):
        return preprocess(raw, options)


def read_raw(source: Any, options: ReadOptions) -> RawData | RunningText:
    """Returns the source's examples as it holds them, by choosing the reader that fits it."""
    if isinstance(source, str) and source.startswith("hf:"):
        # A bare name may be one of the library's own loaders, and `pandas` unpickles local files.
        if "/" not in source.split(":")[1]:
            raise InputError(f"Write hf:OWNER/NAME or hf:OWNER/NAME:CONFIG, not {source}.")
        return _read_huggingface(source, options)
    if isinstance(source, str | os.PathLike):
        path = existing(source).absolute()
        return _read_folder(path.resolve(), options) if path.is_dir() else _read_file(path, options)
    # Match the type by name, to avoid importing pandas and datasets.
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
        # Folders of images may have a JSON file beside their classes.
        if json_files(base / "train") and not subfolders(base / "train"):
            return read_leaf(base, options)
    for file in in_folder(folder, lambda name: not is_image(name)):
        _refuse_published(file.path, folder)
    sites = files_by_client(folder, (*_TABLES, _UCI, ".npz", *_LIBSVM))
    # Folders of images may have tables beside their classes.
    if sites and not has_classes(folder):
        return _read_sites(folder, sites, options)
    texts = files_by_client(folder, (".txt", ".text"))
    if texts and options.target is None and not has_classes(folder):
        return _read_sites(folder, texts, options)
    return read_folders(folder, options)


def _read_sites(
    folder: Path, files: list[tuple[str, Path]], options: ReadOptions
) -> RawData | RunningText:
    first_for = {_reader_of(path): path for _, path in reversed(files)}
    if len(first_for) > 1:
        names = " and ".join(sorted(path.name for path in first_for.values()))
        raise InputError(f"{folder} has {names}, which cannot be clients of one data set.")
    (reader,) = first_for
    return (reader or read_text)(as_sites(folder, files), options)


def _read_file(path: Path, options: ReadOptions) -> RawData | RunningText:
    _refuse_published(path, path)
    if path.name.lower().endswith(ARCHIVE_SUFFIXES):
        raise InputError(f"{path} is an archive. Extract it, and give the file or folder inside.")
    if reader := _reader_of(path):
        if options.site is not None and reader is read_libsvm:
            return reader({options.site: path}, options)  # As in a folder, with no NAME.t.
        return reader(path, options)
    if plain_suffix(path) in _TEXTS:
        return read_text(path if options.site is None else {options.site: path}, options)
    raise InputError(
        f"Cannot tell how to read {path}. Give a table (.csv, .tsv, .xlsx, .parquet), arrays "
        "(.npz), a LIBSVM file, running text (.txt), or a folder: with one file per client, of "
        "images by class, or in LEAF's layout."
    )


def _reader_of(path: Path) -> Callable[[Path | Sites, ReadOptions], RawData] | None:
    """Returns the reader for a table, an NPZ file or a LIBSVM file, or None for any other file.

    These formats and running text are what a folder with one file for each client may hold.
    """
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
