"""Turns run folders into tables, figures and a page, without loading data, models or torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["Report", "write_report"]

if TYPE_CHECKING:
    from fewsync.reports.report import Report, write_report
else:
    # `studies` and `geometry` import only `figures`, and should not wait for the rest to load.
    def __getattr__(name: str) -> Any:
        if name in __all__:
            return getattr(import_module("fewsync.reports.report"), name)
        raise AttributeError(f"module 'fewsync.reports' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
