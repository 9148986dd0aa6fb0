"""Tables, figures and a page from run folders. Nothing here loads data, models or torch."""

from fewsync.reports.report import Report, write_report

__all__ = ["Report", "write_report"]
