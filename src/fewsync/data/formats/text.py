"""Reads a file of running text."""

import io
from pathlib import Path

from fewsync.data.files import read_plain, reading, wrong_encoding
from fewsync.data.options import ReadOptions
from fewsync.data.raw import RunningText


def read_text(path: Path, options: ReadOptions) -> RunningText:
    because = f"{path.name} is read as running text (a table's name ends in .csv or .tsv)"
    options.allow_only("encoding", because=because)
    options.check_one_encoding()
    return RunningText(text_in(path, options.encoding))


def text_in(path: Path, encoding: str | None) -> str:
    with reading(path):
        content = io.BytesIO(read_plain(path))
        try:
            return io.TextIOWrapper(content, encoding or "utf-8").read().removeprefix("\ufeff")
        except UnicodeError:
            raise wrong_encoding(encoding, "UTF-8") from None
