"""One training round on the server, from the messages that it sends to its step on the replies."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias

from flwr.app import ConfigRecord, Message, MessageType, RecordDict

from fewsync.algorithms.interface import Round, Upload, takes_uploads
from fewsync.core.buffers import buffer_of
from fewsync.core.errors import InputError
from fewsync.core.state import under
from fewsync.flower.global_model import GlobalModel
from fewsync.flower.nodes import NodeRegistry, Pool
from fewsync.flower.privacy_ledger import SEED, PrivacyLedger
from fewsync.flower.protocol import (
    BROADCAST,
    LOST,
    Instructions,
    describe,
    fingerprint,
    logger,
    needs_indices,
)
from fewsync.flower.records import RecordError, to_record
from fewsync.flower.replies import (
    NOT_FINITE,
    UpdateReader,
    claimed_indices,
    examples_in,
    first_of_each,
    log_left_out,
    require_examples,
    sender,
)
from fewsync.robust.aggregators import RobustRule
from fewsync.rounds.aggregate import Update
from fewsync.rounds.combiner import Combiner
from fewsync.rounds.privacy import leaking_buffer
from fewsync.rounds.server import FAILURES_TO_STOP

_OVERFLOWED = "the result was not finite"

Shapes: TypeAlias = frozenset[tuple[str, tuple[int, ...]]]


class Group(NamedTuple):
    """The replies whose updates have the same names and shapes."""

    combiner: Combiner
    replies: list[Message]


@dataclass
class TrainingRound:
    """Makes one round's messages, and steps the server on the replies."""

    model: GlobalModel
    registry: NodeRegistry
    number: int
    """The round's number. Unlike `Round.number`, it also counts rounds that took no step."""
    lr: float
    examples_key: str
    ledger: PrivacyLedger | None = None
    aggregator: RobustRule | None = None
    pool: Pool | None = None
    connected: set[int] = field(default_factory=set)
    cohort: set[int] = field(default_factory=set)
    count_only: set[int] = field(default_factory=set)
    """The nodes that are only asked for their size."""
    faults: dict[int, RecordError] = field(default_factory=dict)
    """Why each reply that was left out could not be used."""
    failure: str | None = None
    """Why the server took no step, if it did not."""
    clashing: set[int] = field(default_factory=set)
    """The nodes that have the same index as another node."""

    def algorithm_round(self) -> Round:
        """Returns the round as a client sees it."""
        server = self.model.server
        return Round(server.steps + 1, self.lr, server.algorithm.weight_decay, layout=server.layout)

    def instructions(self, node: int, arrays_key: str) -> Instructions:
        return Instructions(
            algorithm=describe(self.model.server.algorithm),
            layout=self._layout,
            arrays_key=arrays_key,
            examples_key=self.examples_key,
            number=self.model.server.steps + 1,
            lr=self.lr,
            last_used=self.registry.nodes[node].last_used,
            count_only=node in self.count_only,
            new_buffers=self.model.map.new_buffers,
            personal=self.model.patterns,
            pool=self.pool.id if self.pool else 0,
            client=self.registry.index_of(node),
        )

    @cached_property
    def _layout(self) -> int:
        return fingerprint(self.model.map.layout)

    def messages(self, config: ConfigRecord, config_key: str, arrays_key: str) -> Iterator[Message]:
        model, round = self.model, self.algorithm_round()
        shared = {arrays_key: model.arrays.copy()}
        if extras := model.broadcast(round).received:
            shared[BROADCAST] = to_record(extras)
        for node in sorted(self.cohort | self.count_only):
            instructions = self.instructions(node, arrays_key)
            content = RecordDict({**shared, **instructions.records(config_key, config)})
            yield Message(content, node, MessageType.TRAIN)

    def aggregate(self, replies: Iterable[Message]) -> list[Message]:
        """Takes the server's step, and returns the replies used, or none if there was no step."""
        replies = first_of_each(replies)
        # The SuperLink sends an error under its own id in the place of a node that is offline.
        senders = {sender(reply) for reply in replies if not reply.has_error()}
        self.registry.register(sorted(senders))
        if needs_indices(self.model.server.algorithm):
            self.clashing = self.registry.identify(
                claimed_indices(replies), senders, self.connected
            )
        if self.ledger is not None:
            self.ledger.charge()
        else:
            self.cohort = self.cohort or senders  # A caller may not have configured the round.
            for node in sorted(self.cohort - set(map(sender, replies))):
                logger.warning("fewsync: round %d: node %d did not reply.", self.number, node)
        reader = UpdateReader(self.model, self.algorithm_round())
        combiner, used = self._largest_group(reader, replies)
        for reply in used:
            self.registry.nodes[sender(reply)].examples = examples_in(reply, self.examples_key)
        mean = combiner.result(self.model.server.buffers, lambda: reader.blank)
        if self.ledger is not None and combiner.clip is not None:
            self.ledger.clip = combiner.clip
        self.failure = self._step(mean, combiner.uploads, list(map(sender, used)))
        if self.failure is not None:
            logger.warning("fewsync: round %d: no step, as %s.", self.number, self.failure)
        counted = [] if self.failure else used
        # Under privacy, a restart of the pool would show that one node was sampled.
        if self.pool is not None and self.ledger is None:
            lost = {sender(reply) for reply in used if LOST in reply.content}
            offline = self.registry.nodes.keys() - self.connected
            missed = (self.cohort | offline) - set(map(sender, used))
            self.pool.after_round(list(map(sender, counted)), lost, missed)
        return counted

    def _largest_group(self, reader: UpdateReader, replies: list[Message]) -> Group:
        """Groups the usable replies by the shapes of their updates, and returns the largest group.

        A forward pass may create or resize a buffer, so the majority decides what an update looks
        like. In a tie, the model's own shapes win.
        """
        groups = {_shapes(reader.blank): self._new_group()}
        for reply in replies:
            try:
                if (found := self._read(reader, reply)) is not None:
                    if (shapes := _shapes(found[0])) not in groups:
                        groups[shapes] = self._new_group()
                    groups[shapes].combiner.add(*found, self.registry.index_of(sender(reply)))
                    groups[shapes].replies.append(reply)
            except RecordError as fault:
                self._leave_out(reply, fault)
        usual = max(groups, key=lambda shapes: len(groups[shapes].replies))
        for shapes, group in groups.items():
            for reply in group.replies if shapes != usual else ():
                self._leave_out(reply, _difference(shapes, usual))
        return groups[usual]

    def _new_group(self) -> Group:
        ledger = self.ledger
        mechanism, clip = (None, None) if ledger is None else (ledger.mechanism, ledger.clip)
        keeps = takes_uploads(self.model.server.algorithm)
        combiner = Combiner(
            self.number, SEED, self.aggregator, mechanism, clip, keeps_uploads=keeps
        )
        return Group(combiner, [])

    def _read(self, reader: UpdateReader, reply: Message) -> tuple[Update, float] | None:
        """Returns the node's update and its weight, or None if it was only asked for its size."""
        examples, node = examples_in(reply, self.examples_key), sender(reply)
        if self.registry.nodes[node].examples is None or not examples:
            self.registry.nodes[node].examples = examples
        if node in self.count_only:
            return None
        if node not in self.cohort:
            raise RecordError("it was not sampled")
        if node in self.clashing:
            raise RecordError(
                f"another node is client {self.registry.index_of(node)} too. Give every node a "
                '"partition-id" of its own, or give none of them one'
            )
        if self.pool is not None:
            self.pool.check(node)
        weight, update = self.registry.weight(require_examples(examples)), reader.update_in(reply)
        # Under privacy no shape may change, so whether a node counts never depends on the others.
        for name, change in under("buffer", update).items() if self.ledger else ():
            if name != buffer_of(name) or change.any():
                raise RecordError(str(leaking_buffer(buffer_of(name))).removesuffix("."))
        return update, weight

    def _leave_out(self, reply: Message, fault: RecordError) -> None:
        self.faults[sender(reply)] = fault
        # Flower stores its log, and a private run's cohorts must stay secret.
        log_left_out(self.number, None if self.ledger else sender(reply), fault)

    def _step(self, mean: Update | None, uploads: list[Upload], used: list[int]) -> str | None:
        """Steps the server and returns None, or returns the reason why it could not step."""
        if mean is None:
            few = f"{len(used)} updates are too few for {self.aggregator}"
            return few if used else "no reply could be used"
        absent = [
            node for node in self.cohort - set(used) if self.registry.nodes[node].examples != 0
        ]
        # Under privacy, whether the server steps must not depend on any one node.
        if absent and self.model.server.algorithm.needs_everyone and self.ledger is None:
            return f"the algorithm needs nodes {sorted(absent)} too"
        server = self.pool.rescaled() if self.pool and not self.ledger else self.model.server

        def share() -> float:  # Under privacy, the true share would give a user away.
            return self.registry.share(used) if self.ledger is None else self.ledger.rate

        clients = self.registry.client_count() if self.ledger is None else self.ledger.population
        round = replace(self.algorithm_round(), share=share, clients=clients)
        stepped = server.step(mean, round, uploads)
        if stepped is None:
            return _OVERFLOWED
        self.model.commit(stepped)
        for node in used:
            self.registry.nodes[node].last_used = stepped.steps
        return None


class Failures:
    """Counts the rounds in a row that have used no update."""

    def __init__(self) -> None:
        self._rounds, self._tried = 0, set[int]()
        self.at_end: InputError | None = None
        """The error to raise if the run ends now without ever having trained."""

    def note(self, round: TrainingRound) -> None:
        """Counts a failed round, and raises an `InputError` if too many have failed in a row."""
        tried, is_private, nodes = round.cohort, round.ledger is not None, round.registry.nodes
        if is_private and round.failure is None:
            # An absent or empty node counts as a removed client, which the outcome must not reveal.
            tried = {node for node in tried & round.faults.keys() if nodes[node].examples != 0}
        if not tried:
            return
        self._rounds, self._tried = self._rounds + 1, self._tried | tried
        reason = f"In the last, {round.failure or 'no reply could be used'}."
        if (node := min(tried & round.faults.keys(), default=None)) is not None:
            who = "A node" if is_private else f"Node {node}"
            reason += f" {who} was left out: {round.faults[node]}."
        if diverged := NOT_FINITE in reason or _OVERFLOWED in reason:
            reason += " Lower lr or server_lr, or look for NaN in the data."
        error = InputError(
            f"Stopped in round {round.number}, after {self._rounds} in a row that trained nothing. "
            f"{reason}"
        )
        # One faulty node among several may have been sampled alone, by chance.
        is_general = len(self._tried) > 1 or len(round.connected) <= 1
        if self._rounds >= FAILURES_TO_STOP and is_general:
            raise error
        # As on every driver, a few rounds that diverge leave the model as it was. Under privacy,
        # they would leave pure noise.
        self.at_end = error if (is_general if is_private else not diverged) else None


def _shapes(update: Update) -> Shapes:
    return frozenset((name, tuple(value.shape)) for name, value in update.items())


def _difference(shapes: Shapes, usual: Shapes) -> RecordError:
    own, others = dict(shapes), dict(usual)
    key = min(name for name, _ in shapes ^ usual)
    name = buffer_of(key.removeprefix("buffer/"))
    if key in own and key in others:
        return RecordError(f"{name} has shape {list(own[key])}, not {list(others[key])}")
    return RecordError(f"its buffer {name} is unlike most nodes'")
