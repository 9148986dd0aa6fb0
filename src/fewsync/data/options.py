"""The options that a caller gives to a reader."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from fewsync.core.errors import InputError
from fewsync.core.settings import Count, checked
from fewsync.data.encoder import Arrays, Categories, Characters, Columns, Encoder, Quantity
from fewsync.data.files import check_encoding
from fewsync.data.holdout import Holdout, check_share

TaskKind = Literal["classification", "regression"]
_OF_SOME_SOURCES = (
    *("target", "client_column", "ignore", "categorical"),
    *("sheet", "encoding", "header"),
)
_FILE_AND_ENCODING = re.compile(r"\s*([^=]+?)\s*=\s*([^=,]+?)\s*(?:,|$)")


def encodings_as_text(encoding: Any) -> Any:
    """Converts a mapping from files to encodings into the command's form, `FILE=ENCODING,...`.

    Any other value is returned unchanged.
    """
    if isinstance(encoding, Mapping):
        return ",".join(f"{file}={name}" for file, name in encoding.items()) or None
    return encoding


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of `read`, which documents them, and some that only fewsync itself sets."""

    target: str | None = None
    client_column: str | None = None
    ignore: tuple[str, ...] = ()
    task: TaskKind | None = None
    test_share: float = 0.2
    max_clients: int | None = None
    sheet: str | None = None
    encoding: str | None = None
    """One encoding for all files, or a list such as ``cork.csv=cp1252,oslo.csv=utf-16``."""
    header: bool = True
    categorical: tuple[str, ...] = ()
    """Columns that hold categories, even if they look like numbers."""
    known_inputs: Columns | Arrays | Characters | None = None
    """How the inputs are encoded, if a schema or an earlier run has settled that."""
    known_target: Quantity | Categories | None = None
    purpose: Literal["training", "schema", "prediction"] = "training"
    site: str | None = None
    """The name of the one client whose examples are read, at a site of a study."""
    holdout: Holdout = Holdout()  # noqa: RUF009 (it has no state)

    def __post_init__(self) -> None:
        checked("task", self.task, TaskKind | None)
        checked("max_clients", self.max_clients, Count | None)
        check_share(checked("test_share", self.test_share, float))
        checked("header", self.header, bool)
        if self.encoding is not None:
            for encoding in self.encodings_by_file().values() or [self.encoding]:
                check_encoding(encoding)

    def encodings_by_file(self) -> dict[str, str]:
        """Returns the encodings that were given for individual files, by file name."""
        if not isinstance(self.encoding, str) or _FILE_AND_ENCODING.sub("", self.encoding):
            return {}
        return dict(_FILE_AND_ENCODING.findall(self.encoding))

    def check_one_encoding(self) -> None:
        """Raises an error if encodings were given for individual files."""
        if own := self.encodings_by_file():
            raise InputError(
                "Only the files in a folder of tables have encodings of their own. Give just the "
                f"encoding, such as {next(iter(own.values()))}."
            )

    def applying(self, encoder: Encoder) -> Self:
        """Returns these options, with `encoder` in place of every guess and every fitted scale."""
        task: TaskKind = "regression" if isinstance(encoder.target, Quantity) else "classification"
        if self.task not in (None, task):
            raise InputError(f"The target is encoded for {task}, so task cannot be {self.task}.")
        return replace(
            self,
            target=self.target or encoder.target.name or None,
            task=task,
            known_inputs=encoder.inputs,
            known_target=encoder.target,
        )

    def refuse(self, *options: str, because: str) -> None:
        """Raises an error if any of `options` was set, since the source would ignore it."""
        for option in options:
            if getattr(self, option) != getattr(ReadOptions, option):
                raise InputError(f"{option} does not apply, because {because}.")

    def allow_only(self, *used: str, because: str) -> None:
        """Raises an error if any option about columns or files was set, apart from those `used`."""
        if self.known_target is not None and self.target == self.known_target.name:
            used = (*used, "target")  # The target may have come from the encoder, not the caller.
        self.refuse(*(name for name in _OF_SOME_SOURCES if name not in used), because=because)
