"""Reads one site's own data, so that it has the very examples that its client has in a simulation.

A client's test rows depend only on its own name and rows (see `holdout`), and a known encoder
treats each row by itself. No other site's data is therefore needed.
"""

import os
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from fewsync.core.errors import InputError
from fewsync.data.encoder import Categories
from fewsync.data.notes import listing, with_warning
from fewsync.data.options import ReadOptions
from fewsync.data.preprocessing.pipeline import preprocess
from fewsync.data.raw import Cells, Images, Labels, Numbers, RawData, RunningText, Targets, Windows
from fewsync.data.reader import read_raw
from fewsync.data.spellings import fold, match
from fewsync.data.splits import Mask, Splits


def read_site(source: Any, options: ReadOptions, site: str) -> Splits:
    """Reads a site's data as one natural client, named `site`. Its test set may be empty.

    Args:
        source: This is anything that `read` takes. If it says which client owns each example, only
            the examples of `site` are used.
        options: These are the simulation's options, after `applying` the study's encoder. They
            include the simulation's `client_column`, even if this site's file lacks the column.
        site: This is the client's name in the simulation.
    """
    if options.known_inputs is None or options.known_target is None:
        raise InputError("A site needs the study's encoder, or its features would be its own.")
    options = at_site(source, options, site)
    raw = own_examples(source, options)
    with with_warning(raw.warning if isinstance(raw, RawData) else ""):
        return preprocess(raw, options)


def at_site(source: Any, options: ReadOptions, site: str) -> ReadOptions:
    """Returns the options of a whole study as they apply to one site."""
    encoding = options.encoding
    if by_file := options.encodings_by_file():
        path = Path(source if isinstance(source, str | os.PathLike) else "")
        # The study knows the simulation's files, which were named after their clients.
        own = [
            name
            for name in by_file
            if name in (site, path.name) or name.startswith((f"{site}.", f"{site}/"))
        ]
        encoding = by_file[own[0]] if own else None
    return replace(options, site=site, max_clients=None, encoding=encoding)


def own_examples(source: Any, options: ReadOptions) -> RawData | RunningText:
    """Returns the examples of `options.site`, with that site as their only client."""
    assert options.site is not None
    raw = read_raw(source, options)
    if isinstance(raw, RunningText):
        if raw.clients:
            index = _index_of(options.site, tuple(name for name, _ in raw.clients))
            start = sum(length for _, length in raw.clients[:index])
            raw = replace(raw, train=raw.train[start : start + raw.clients[index][1]])
        return replace(raw, clients=[(options.site, len(raw.train))])
    if raw.clients is None:
        raw = replace(raw, clients_are_files=options.client_column is None)
    else:
        raw = _taken(raw, raw.clients.codes == _index_of(options.site, raw.clients.names))
    return replace(raw, clients=Labels((options.site,), np.zeros(_count(raw), np.int64)))


def _index_of(site: str, clients: tuple[str, ...]) -> int:
    (index,) = match([site], Categories("", clients))
    if index < 0:
        alike = [at for at, name in enumerate(clients) if fold(name) == fold(site)]
        if len(alike) != 1:
            raise InputError(
                f"No example belongs to the site {site!r}. The data has the clients "
                f"{listing(clients)}. Give this site's own file, or write its name as the "
                "study does."
            )
        (index,) = alike
    return index


def _count(raw: RawData) -> int:
    match raw.inputs:
        case Cells(rows=rows):
            return int(rows.sum())
        case Images(files=files):
            return len(files)
        case Numbers(values) | Windows(values):
            return len(values)


def _taken(raw: RawData, own: Mask) -> RawData:
    """Returns the examples that the mask `own` selects."""
    inputs, targets = raw.inputs, raw.targets
    match inputs:
        case Cells():
            rows = np.zeros_like(inputs.rows)
            rows[inputs.rows] = own
            inputs = inputs._replace(rows=rows)
        case Images():
            inputs = inputs._replace(files=list(compress(inputs.files, own)))
        case Numbers():
            inputs = inputs._replace(values=inputs.values[own])
        case Windows():
            inputs = Windows(inputs.tokens[own])
    if isinstance(targets, Targets):
        numbers, classes = targets.numbers, targets.as_classes
        targets = targets._replace(
            numbers=None if numbers is None else numbers[own],
            as_classes=lambda: _labels_of(classes(), own),
        )
    else:
        targets = targets._replace(codes=targets.codes[own])
    is_test = None if raw.is_test is None else raw.is_test[own]
    return replace(raw, inputs=inputs, targets=targets, is_test=is_test)


def _labels_of(labels: Labels, own: Mask) -> Labels:
    present, codes = np.unique(labels.codes[own], return_inverse=True)
    values = tuple(labels.values[at] for at in present) if labels.values else ()
    return Labels(tuple(labels.names[at] for at in present), codes, values=values)
