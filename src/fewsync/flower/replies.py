"""Reads the nodes' replies, which come from `train` or from a stock Flower client's state dict.

A reply holds an update and some metrics. Both are checked, so that one node's bad values spoil
neither the run nor the mean.
"""

from collections.abc import Callable, Iterable
from functools import cached_property
from statistics import mode
from typing import TypeAlias

import numpy as np
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict

from fewsync.algorithms.interface import Round
from fewsync.core.buffers import buffer_of
from fewsync.core.state import under
from fewsync.flower.global_model import GlobalModel
from fewsync.flower.protocol import CLIENT, UPDATE, describe, logger
from fewsync.flower.records import RecordError, check_names, check_shapes, from_record
from fewsync.rounds.aggregate import Update, is_finite, without_buffers
from fewsync.rounds.client import Client, blank_update
from fewsync.rounds.server import Server

MetricsFunction: TypeAlias = Callable[[list[RecordDict], str], MetricRecord]

NOT_FINITE = "its update is NaN or infinite"
_MAX_EXAMPLES = 2**53


def sender(reply: Message) -> int:
    return reply.metadata.src_node_id


def first_of_each(replies: Iterable[Message]) -> list[Message]:
    """Returns the first reply of each node, sorted by node id.

    A floating-point sum depends on its order, so the order of arrival must not decide it.
    """
    return sorted({sender(reply): reply for reply in reversed(list(replies))}.values(), key=sender)


def log_left_out(number: int, node: int | None, fault: RecordError) -> None:
    who = "a node" if node is None else f"node {node}"
    logger.warning("fewsync: round %d: left out %s: %s.", number, who, fault)


def examples_in(reply: Message, key: str) -> float:
    """Returns the number of examples that the node reports, or raises a `RecordError`."""
    if reply.has_error():
        raise RecordError(f"it failed: {reply.error.reason}")
    records = list(reply.content.metric_records.values())
    if len(records) != 1 or key not in records[0]:
        raise RecordError(f"it must send one MetricRecord, with {key!r}")
    examples = records[0][key]
    if isinstance(examples, list) or not 0 <= examples < _MAX_EXAMPLES:
        raise RecordError(f"its {key!r} is {examples}")
    return examples


def claimed_indices(replies: Iterable[Message]) -> dict[int, int]:
    """Returns the index that each node gives as its own, if it gives a valid one."""
    records = (
        (sender(r), r.content.config_records.get(CLIENT)) for r in replies if not r.has_error()
    )
    claims = {node: record.get("index") for node, record in records if record}
    return {node: index for node, index in claims.items() if type(index) is int and index >= 0}


def require_examples(examples: float) -> float:
    if not examples:
        raise RecordError("it has no examples")
    return examples


def suits_stock_clients(server: Server, round: Round) -> bool:
    """Returns whether the algorithm needs only a client's state dict after plain SGD steps."""
    algorithm = server.algorithm
    return (
        algorithm.only_descends
        and not algorithm.weight_decay
        and not algorithm.asks_for
        and algorithm.step_limit(round) is None
        and not algorithm.init_memory(server.x)
    )


class UpdateReader:
    """Decodes and checks one round's replies, one at a time."""

    def __init__(self, model: GlobalModel, round: Round) -> None:
        self._model, self._round, self._algorithm = model, round, model.server.algorithm
        self._broadcast = model.broadcast(round)

    def update_in(self, reply: Message) -> Update:
        """Returns the node's update, or raises a `RecordError` if the reply has no usable one."""
        records = reply.content.array_records
        if UPDATE not in records and len(records) != 1:
            raise RecordError(f"it must send one ArrayRecord, not {len(records)}")
        try:
            if UPDATE in records:
                update = self._from_train(records[UPDATE])
            else:
                update = self._from_stock(next(iter(records.values())))
        except RecordError:
            raise
        except Exception as error:  # Such as an index out of range in a packed upload.
            raise RecordError(f"its update cannot be read: {error!r}") from error
        if not is_finite(update.values()):
            raise RecordError(NOT_FINITE)
        return update

    def _from_train(self, record: ArrayRecord) -> Update:
        update = from_record(record)
        expected = self.blank | self._remade_buffers(update)
        check_names(update, expected)
        for name, packing in self._algorithm.packings().items():
            if (key := f"upload/{name}") in update:
                packed, nbytes = update[key], packing.nbytes(expected[key])
                if (packed.dtype, packed.shape) != (torch.uint8, (nbytes,)):
                    raise RecordError(f"{key} is not packed in {nbytes} bytes")
                update[key] = packing.add(packed[None], torch.zeros_like(expected[key]))
        check_shapes(update, expected)
        return {name: value.to(expected[name].dtype) for name, value in update.items()}

    def _remade_buffers(self, update: Update) -> Update:
        """Returns the entries of buffers that a forward pass created or resized, if well formed."""
        remade = {}
        for name, ones in under("buffer", update).items():
            buffer, dtype = buffer_of(name), getattr(torch, name.rpartition(".")[2], None)
            is_buffer = buffer in self._broadcast.buffers or buffer not in self._model.arrays
            is_mark = buffer != name and isinstance(dtype, torch.dtype) and ones.is_floating_point()
            if is_buffer and is_mark and (ones == 1).all():
                remade[f"buffer/{name}"] = remade[f"buffer/{buffer}"] = ones
        return remade

    def _from_stock(self, record: ArrayRecord) -> Update:
        """Returns the update of a client whose steps ended at the state dict in `record`."""
        if self._model.personal:
            raise RecordError(
                "it replied with a whole state dict, as a stock Flower client does, so it keeps "
                "nothing personal. Have the ClientApp return fewsync.flower.train(...)"
            )
        if not suits_stock_clients(self._model.server, self._round):
            raise RecordError(
                "it replied with a state dict, as a stock Flower client does, but "
                f"{describe(self._algorithm)} needs more of a client than plain SGD. Have the "
                "ClientApp return fewsync.flower.train(...)"
            )
        y, buffers = self._model.map.read(record)
        self._model.map.check_frozen(record, self._model.arrays)
        client = Client.start(
            self._algorithm, self._broadcast, torch.empty_like(y), {}, self._round
        )
        client.worker.y.copy_(y)
        return client.finish(buffers)

    @cached_property
    def blank(self) -> Update:
        """Zeros in the names, shapes and dtypes that an update should have."""
        update = blank_update(self._algorithm, self._broadcast, self._round)
        return without_buffers(update, self._model.personal)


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
