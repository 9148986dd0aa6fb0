"""Reads LIBSVM's sparse text format, in which a line has a target and then `index:value` pairs."""

import io
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewsync.core.errors import InputError
from fewsync.data.encoder import MAX_FEATURES, Arrays, check_features
from fewsync.data.files import COMPRESSIONS, check_memory, read_plain, reading
from fewsync.data.formats.sites import Sites, clients_of
from fewsync.data.options import ReadOptions
from fewsync.data.raw import Numbers, RawData, targets_in

_NUMBER = rb"[-+]?[\d.]+(?:[eE][-+]?\d+)?"
_WITH_FEATURES = re.compile(rb"%b(?:,\d+)*(?:\s+qid:\d+)?(?:\s+\d+:%b)+" % (_NUMBER, _NUMBER))
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


def is_libsvm(start: bytes) -> bool:
    """Returns whether the first line that holds more than a target is in LIBSVM's format."""
    for line in start.removeprefix(_BYTE_ORDER_MARK).splitlines():
        content = line.partition(b"#")[0].strip()
        if content and not re.fullmatch(_NUMBER, content):
            match = _WITH_FEATURES.match(content)
            # A very long line may have been cut within its last pair.
            return match is not None and not re.search(rb"\s\S+\s|^:", content[match.end() :])
    return False


def read_libsvm(source: Path | Sites, options: ReadOptions) -> RawData:
    from scipy.sparse import vstack

    options.allow_only(because="the data is in LIBSVM's format")
    files = _with_test_set(source) if isinstance(source, Path) else list(source.values())
    matrices, targets = zip(*map(_load, files), strict=True)
    if isinstance(known := options.known_inputs, Arrays) and known.first_index is not None:
        first, width = known.first_index, known.first_index + known.shape[0]
        for file, matrix in zip(files, matrices, strict=True):
            _check_indices(file, matrix, first, known.shape[0])
    else:
        width = max(matrix.shape[1] for matrix in matrices)
        first = 0 if any((matrix.indices == 0).any() for matrix in matrices) else 1
    check_features(width - first)
    check_memory((sum(map(len, targets)), width))
    for matrix in matrices:
        matrix.resize(matrix.shape[0], width)
    sizes = [len(values) for values in targets]
    inputs = Numbers(vstack(matrices, "csr", np.float32)[:, first:].toarray(), first)
    is_test, clients, note = None, None, "LIBSVM."
    if not isinstance(source, Path):
        clients = clients_of(source, sizes)
        note = f"LIBSVM. Each of {len(files):,} files is a client."
    elif len(files) == 2:
        is_test = np.repeat([False, True], sizes)
        note = f"LIBSVM, with {files[1].name} as the test set."
    labels = targets_in(np.concatenate(targets))
    return RawData(inputs, labels, is_test, clients, [note], clients_are_files=clients is not None)


def read_new_libsvm(path: Path, first: int, count: int) -> NDArray[np.float32]:
    """Returns `count` features of each example, starting at the index `first`, without targets."""
    matrix, _ = _load(path)
    _check_indices(path, matrix, first, count)
    check_memory((matrix.shape[0], count))
    matrix.resize(matrix.shape[0], first + count)
    return np.asarray(matrix.astype(np.float32)[:, first:].toarray())


def _check_indices(path: Path, matrix: Any, first: int, count: int) -> None:
    unknown = matrix.indices[(matrix.indices < first) | (matrix.indices >= first + count)]
    if unknown.size:
        raise InputError(
            f"{path} has the index {unknown[0]}, but the model takes only "
            f"{first} to {first + count - 1}."
        )


def _load(file: Path) -> tuple[Any, NDArray[np.float64]]:
    from sklearn.datasets import load_svmlight_file

    with reading(file):
        content = io.BytesIO(read_plain(file).removeprefix(_BYTE_ORDER_MARK))
        try:
            matrix, values = load_svmlight_file(content, zero_based=True)
        except OverflowError:
            raise InputError(f"an index is past the limit of {MAX_FEATURES:,}") from None
        if not len(values):
            raise InputError("it holds no examples")
    return matrix, values


def _with_test_set(path: Path) -> list[Path]:
    """Returns `path`, followed by its test file if there is one.

    By LIBSVM's convention, a9a.t is the test set of a9a, and mnist.t.bz2 is that of mnist.bz2.
    """
    compression = path.suffix if path.suffix.lower() in COMPRESSIONS else ""
    test = path.with_name(f"{path.name.removesuffix(compression)}.t{compression}")
    return [path, test] if test.is_file() else [path]
