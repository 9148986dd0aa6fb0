"""Encodes new examples for prediction, in the same way as a model's training examples."""

import io
import logging
import os
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from PIL.Image import Image
from torch import Tensor

from fewsync.core.errors import InputError
from fewsync.data.encoder import FAR, Arrays, Categories, Characters, Columns, Encoder
from fewsync.data.files import File, check_memory, existing, in_folder, on_disk, plain_suffix
from fewsync.data.formats.libsvm import read_new_libsvm
from fewsync.data.formats.npz import read_new_arrays
from fewsync.data.images import HALF_BRIGHT, is_image, pixels_of, size_and_channels
from fewsync.data.notes import with_warning
from fewsync.data.options import ReadOptions
from fewsync.data.preprocessing.arrays import as_taken_by
from fewsync.data.preprocessing.columns import encode_columns, stack, warnings
from fewsync.data.tables.numbers import NumberReader
from fewsync.data.tables.sources import check_options, has_own_names, open_table
from fewsync.data.tables.table import Table, check_limit
from fewsync.data.text import code_points, text_in, tokens

logger = logging.getLogger("fewsync")


class NewExamples(NamedTuple):
    inputs: Tensor
    places: "pd.Index[Any]"
    """Where each example is in its source: a line number, a row number or a file name."""


def read_new(
    source: Any,
    encoder: Encoder,
    sheet: str | None = None,
    encoding: str | None = None,
    header: bool | None = None,
) -> NewExamples:
    """Reads examples from a path or from memory, and encodes their inputs with `encoder`."""
    options = ReadOptions(sheet=sheet, encoding=encoding, header=header is not False)
    options.check_one_encoding()
    if isinstance(source, str | os.PathLike):
        source = existing(source)
    known = encoder.inputs
    if isinstance(known, Columns):
        is_other = isinstance(source, Path) and (source.is_dir() or is_image(source.name))
        if is_other or not isinstance(source, Path | pd.DataFrame):
            raise InputError("The model was trained on a table: give a table's file or DataFrame.")
        if header is None:
            options = replace(options, header=not known.unnamed or has_own_names(source))
        return _rows(source, known, encoder.target.name, options)
    if isinstance(known, Characters):
        options.allow_only("encoding", because="the model was trained on text")
        assert isinstance(encoder.target, Categories)
        texts = [text_in(source, encoding)] if isinstance(source, Path) else source
        return _numbered(_windows(texts, known.shape[0], list(map(str, encoder.target.labels))))
    options.allow_only(because="the model was not trained on a table")
    if (files := _image_files(source)) is not None:
        names = pd.Index([str(file.path) for file in files], name="file")
        return NewExamples(known.encode(_images(files, known)), names)
    inputs = known.encode(as_taken_by(known, _numbers(source, known)))
    if known.mean and inputs.abs().mean() > FAR:
        logger.warning("The inputs are far from the training examples. Is their scale the same?")
    return _numbered(inputs)


def _rows(
    source: Path | pd.DataFrame, known: Columns, target: str, options: ReadOptions
) -> NewExamples:
    check_options([source], options)
    # The target may be absent, so a feature's name shows where the header is.
    first = known.columns[0].name
    table = open_table(
        source, replace(options, target=first, known_inputs=known, purpose="prediction")
    )
    if not options.header and known.unnamed:
        table = _renumbered(table, known.unnamed, target)
    with with_warning(table.warning):
        reader = NumberReader(table, known.decimal_mark)
        features = encode_columns(table.columns, known, reader, use="prediction")
    remarks = warnings(features, are_known=True)
    for note in (*(table.notes if options.header else table.notes[1:]), *remarks):
        logger.warning(note)
    places = pd.Index(table.columns[0].places, name=table.columns[0].units[0])
    if not len(places):
        raise InputError("The table has no rows.")
    check_limit(len(places) * known.shape[0], "encoded values (rows × features)")
    return NewExamples(stack(features, np.arange(len(places))), places)


def _renumbered(table: Table, width: int, target: str) -> Table:
    """Gives the columns of a table with no header the names that they had in training.

    Such columns are named by position, so the target's position is skipped if the target is absent.
    """
    names = [f"c{number}" for number in range(1, width + 1)]
    if len(table.columns) == width - 1:
        names.remove(target)
    elif len(table.columns) != width:
        raise InputError(
            f"With no header, the rows need the {width} columns that the training rows had, or "
            f"all of those but the target. These have {len(table.columns)}."
        )
    named = zip(table.columns, names, strict=True)
    return replace(table, columns=[replace(column, name=name) for column, name in named])


def _numbered(inputs: Tensor) -> NewExamples:
    return NewExamples(inputs, pd.RangeIndex(1, len(inputs) + 1, name="row"))


def _windows(texts: Any, length: int, symbols: list[str]) -> Tensor:
    """Returns the last `length` characters of each text, as tokens."""
    texts = list(texts) if isinstance(texts, Iterable) else []
    if not texts or not all(isinstance(text, str) for text in texts):
        raise InputError("The model was trained on text: give a text file, or a list of strings.")
    windows = []
    for number, text in enumerate(texts, 1):
        if len(text) < length:
            raise InputError(f"Text {number} has {len(text)} characters, but needs {length}.")
        windows.append(tokens(code_points(text[-length:]), symbols))
        if windows[-1].min() < 0:
            unknown = text[-length:][windows[-1].argmin()]
            raise InputError(f"Text {number} has {unknown!r}, which the training text had not.")
    return torch.from_numpy(np.stack(windows))


def _image_files(source: Any) -> list[File] | None:
    """Returns the source's images as files, or None if the source is not images."""
    if isinstance(source, Path) and source.is_dir():
        if not (files := list(in_folder(source, is_image))):
            raise InputError(f"There are no pictures in {source}.")
        return files
    if isinstance(source, Image) or (isinstance(source, Path) and is_image(source.name)):
        source = [source]
    is_list = isinstance(source, list | tuple | pd.Series) and len(source)
    if not is_list or not all(isinstance(each, str | os.PathLike | Image) for each in source):
        return None
    return [
        File(Path(f"picture {number}"), partial(_as_tiff, each), None)
        if isinstance(each, Image)
        else on_disk(existing(each))
        for number, each in enumerate(source, 1)
    ]


def _as_tiff(image: Image) -> bytes:
    """Encodes an image in memory as a TIFF file, so that it is decoded as image files are.

    TIFF keeps every mode but not a palette's transparency, so such an image becomes RGBA first.
    """
    from PIL.ImageOps import exif_transpose

    upright, content = exif_transpose(image) or image, io.BytesIO()
    upright = upright.convert("RGBA") if "transparency" in upright.info else upright
    upright.save(content, "TIFF", compression="raw")
    return content.getvalue()


def _images(files: list[File], known: Arrays) -> NDArray[np.uint8]:
    size, channels = size_and_channels(known)
    check_memory((len(files), *known.shape))
    return pixels_of(files, size, grey=channels == 1)[0][:, :channels]


def _numbers(source: Any, known: Arrays) -> NDArray[Any]:
    if isinstance(source, Tensor):
        return source.numpy(force=True)
    if not isinstance(source, Path):
        try:
            return np.asarray(source)
        except ValueError:
            raise InputError("The examples are not all of one shape.") from None
    if plain_suffix(source) in (".npz", ".npy"):
        return read_new_arrays(source)
    if known.first_index is None:
        kinds = "pictures, or " if (known.brightest or 0) >= HALF_BRIGHT else ""
        raise InputError(f"The model cannot take {source}. Give {kinds}an .npz or .npy file.")
    return read_new_libsvm(source, known.first_index, known.shape[0])
