"""Reading the nodes' replies, whether they come from `train` or from a stock client."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from flwr.app import ArrayRecord, Message

from fewsync.algorithms.interface import Round
from fewsync.algorithms.rehearsal import blank_upload
from fewsync.core.buffers import buffer_changes
from fewsync.core.errors import InputError
from fewsync.core.state import State
from fewsync.flower.protocol import UPDATE, as_update, describe, logger
from fewsync.flower.records import RecordError, check_shapes, from_record
from fewsync.flower.server import Server


def sender(reply: Message) -> int:
    return reply.metadata.src_node_id


@contextmanager
def leaving_out(reply: Message, round_number: int) -> Iterator[None]:
    """Turn a fault in `reply` into a line of the log."""
    try:
        yield
    except RecordError as fault:
        logger.warning(
            "fewsync: round %d: left out node %d: %s.", round_number, sender(reply), fault
        )


def examples_in(reply: Message, key: str) -> float:
    """How many examples the node says that it has."""
    if reply.has_error():
        raise RecordError(f"it failed: {reply.error.reason}")
    records = list(reply.content.metric_records.values())
    if len(records) != 1 or key not in records[0]:
        raise RecordError(f"it must send one MetricRecord, with {key!r}")
    examples = records[0][key]
    if isinstance(examples, list) or not 0 <= examples < math.inf:
        raise RecordError(f"its {key!r} is {examples}")
    return examples


def require_examples(examples: float) -> float:
    if not examples:
        raise RecordError("it has no examples")
    return examples


class UpdateSum:
    """The weighted sum of one round's updates. Only one is decoded at a time."""

    def __init__(self, server: Server, round: Round) -> None:
        self._server, self._algorithm, self._round = server, server.algorithm, round
        self._received = server.algorithm.broadcast(server.state, round)
        self._sums: State = {}
        self._weight = 0.0

    def add(self, reply: Message, weight: float) -> None:
        """Add the update in `reply`, or raise a `RecordError` and add none of it."""
        records = reply.content.array_records
        if UPDATE in records:
            update = self._from_train(records[UPDATE])
        elif len(records) == 1:
            update = self._from_stock(next(iter(records.values())), sender(reply))
        else:
            raise RecordError(f"it must send one ArrayRecord, not {len(records)}")
        # A norm also overflows on values whose squares a server rule could not hold.
        if not all(torch.linalg.vector_norm(value).isfinite() for value in update.values()):
            raise RecordError("its update is NaN or infinite")
        for name, value in update.items():
            if name not in self._sums:
                self._sums[name] = torch.zeros_like(value)
            self._sums[name].add_(value, alpha=weight)
        self._weight += weight

    def mean(self) -> State:
        return {name: total / self._weight for name, total in self._sums.items()}

    def _from_train(self, record: ArrayRecord) -> State:
        update = from_record(record)
        check_shapes(update, self._blank)
        return {name: value.to(self._blank[name].dtype) for name, value in update.items()}

    def _from_stock(self, record: ArrayRecord, node: int) -> State:
        """The update of a worker whose steps ended at the state dict in `record`."""
        if not self._suits_stock_clients:
            raise InputError(
                f"Node {node} replied with a state dict, as a stock Flower client does, but "
                f"{describe(self._algorithm)} needs more of a client than plain SGD. Have the "
                "ClientApp return fewsync.flower.train(...)."
            )
        y, buffers = self._server.map.read(record)
        sent = self._server.sent
        worker = self._algorithm.start(torch.empty_like(y), sent, self._received, {}, self._round)
        worker.y.copy_(y)
        changes = buffer_changes(buffers, self._server.buffers)
        return as_update(self._algorithm.finish(worker), changes)

    @cached_property
    def _suits_stock_clients(self) -> bool:
        algorithm = self._algorithm
        return (
            algorithm.only_descends
            and not algorithm.weight_decay
            and algorithm.step_limit(self._round) is None
            and not algorithm.init_memory(self._server.sent)
        )

    @cached_property
    def _blank(self) -> State:
        server = self._server
        upload = blank_upload(self._algorithm, server.sent, self._received, self._round)
        return as_update(upload, buffer_changes(server.buffers, server.buffers))
