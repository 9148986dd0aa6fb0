"""Turns run folders into tables, figures and a page, without loading data, models or torch."""

from fewsync.reports.report import Report, write_report

__all__ = ["Report", "write_report"]
