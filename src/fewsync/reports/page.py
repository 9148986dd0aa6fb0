"""Renders the report as one HTML page, which needs no other file and runs no script."""

import base64
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from fewsync.core.version import __version__
from fewsync.reports.pictures import Picture
from fewsync.reports.tables import ReportTable


class Section(NamedTuple):
    title: str
    tables: Sequence[ReportTable] = ()
    pictures: Sequence[Picture] = ()
    folded: Sequence[ReportTable] = ()
    """Tables that stay closed until the reader opens them."""


class Page(NamedTuple):
    title: str
    facts: Sequence[str]
    conclusion: str
    cautions: Sequence[str]
    sections: Sequence[Section]
    colours: Mapping[str, str]
    """The colour of each method that the figures show, by the method's name."""


def to_html(page: Page) -> str:
    environment = Environment(
        loader=PackageLoader("fewsync.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    return environment.get_template("page.html").render(page=page, version=__version__)
