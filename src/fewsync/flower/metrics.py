"""Combines the nodes' metrics, so that one node's bad values spoil neither the run nor the mean."""

from collections.abc import Callable
from statistics import mode
from typing import TypeAlias

import numpy as np
from flwr.app import MetricRecord, RecordDict

from fewsync.flower.protocol import logger

MetricsFunction: TypeAlias = Callable[[list[RecordDict], str], MetricRecord]


def mean_metrics(contents: list[RecordDict], examples_key: str) -> MetricRecord:
    """Averages each metric, weighted by examples, leaving out non-finite values and odd shapes."""
    records = [record for content in contents for record in content.metric_records.values()]
    means = MetricRecord()
    for name in dict.fromkeys(n for record in records for n in record if n != examples_key):
        sent = [(np.asarray(r[name], float), r[examples_key]) for r in records if name in r]
        shape = mode(value.shape for value, _ in sent)
        alike = [pair for pair in sent if pair[0].shape == shape]
        usable = [pair for pair in alike if np.isfinite(pair[0]).all()] or alike
        if odd := len(sent) - len(usable):
            logger.warning(
                "fewsync: the mean of %r leaves out %d of %d nodes: not finite, or an odd shape.",
                *(name, odd, len(sent)),
            )
        values, weights = zip(*usable, strict=True)
        means[name] = np.average(values, axis=0, weights=weights).tolist()
    return means


def combine_metrics(
    function: MetricsFunction, contents: list[RecordDict], examples_key: str
) -> MetricRecord:
    """Combines metrics with `function`, retrying on the commonest form of reply if it fails."""
    try:
        return function(contents, examples_key)
    except Exception as error:
        forms = list(map(_form, contents))
        usual = mode(forms)
        alike = [content for content, form in zip(contents, forms, strict=True) if form == usual]
        if len(alike) == len(contents):
            raise
        logger.warning(
            "fewsync: the metrics leave out %d of %d nodes, whose names or shapes caused %r.",
            *(len(contents) - len(alike), len(contents), error),
        )
        return function(alike, examples_key)


def _form(content: RecordDict) -> frozenset[tuple[str, str, tuple[int, ...]]]:
    return frozenset(
        (key, name, np.shape(value))
        for key, record in content.metric_records.items()
        for name, value in record.items()
    )
