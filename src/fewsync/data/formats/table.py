"""The way from `read` to the reader of tables, which imports pandas."""

from typing import Any

from fewsync.data.assembly.clients import thinned
from fewsync.data.assembly.request import Request
from fewsync.data.splits import Splits


def read_tabular(source: Any, request: Request) -> Splits:
    from fewsync.data.tables import read_table

    if request.client_column is None and not isinstance(source, dict):
        request.refuse("max_clients", because="no client_column is named")
    splits = read_table(
        source,
        target=request.target,
        client_column=request.client_column,
        ignore=request.ignore,
        task=request.task,
        test_share=request.test_share,
        sheet=request.sheet,
        encoding=request.encoding,
        header=request.header,
        merge_clients=request.merge_clients,
        known=request.columns,
    )
    return thinned(splits, request.max_clients)
