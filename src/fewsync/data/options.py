"""What the caller has asked of a reader."""

from dataclasses import dataclass
from typing import Literal

from fewsync.core.errors import InputError
from fewsync.core.settings import Count, checked
from fewsync.data.encoder import Columns
from fewsync.data.files import check_encoding
from fewsync.data.holdout import check_share

TaskKind = Literal["classification", "regression"]
_OF_SOME_SOURCES = ("target", "client_column", "ignore", "sheet", "encoding", "header")


@dataclass(frozen=True)
class ReadOptions:
    """Those of `read`, which describes them, and two that only fewsync itself sets."""

    target: str | None = None
    client_column: str | None = None
    ignore: tuple[str, ...] = ()
    task: TaskKind | None = None
    test_share: float = 0.2
    max_clients: int | None = None
    sheet: str | None = None
    encoding: str | None = None
    header: bool = True
    merge_clients: bool = False
    columns: Columns | None = None
    """An earlier encoding of a table's features, to use in place of a new one."""
    categories: frozenset[str] = frozenset()
    """Known ones, by `label_key`. A last row that starts with "average" may then be data."""

    def __post_init__(self) -> None:
        checked("task", self.task, TaskKind | None)
        checked("max_clients", self.max_clients, Count | None)
        check_share(checked("test_share", self.test_share, float))
        checked("header", self.header, bool)
        checked("merge_clients", self.merge_clients, bool)
        if self.encoding is not None:
            check_encoding(self.encoding)

    def refuse(self, *options: str, because: str) -> None:
        """Fail if any of `options` was set, since the source would ignore it."""
        for option in options:
            if getattr(self, option) != getattr(ReadOptions, option):
                raise InputError(f"{option} does not apply, because {because}.")

    def allow_only(self, *used: str, because: str) -> None:
        """Refuse the options about columns and files that are not `used`."""
        self.refuse(*(name for name in _OF_SOME_SOURCES if name not in used), because=because)
