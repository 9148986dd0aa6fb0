"""One round of training: the messages that go out, and what comes of the replies."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from statistics import mode
from typing import NamedTuple

from flwr.app import ConfigRecord, Message, MessageType, RecordDict

from fewsync.algorithms.interface import Round
from fewsync.flower.global_model import GlobalModel
from fewsync.flower.nodes import NodeRegistry
from fewsync.flower.privacy_ledger import PrivacyLedger
from fewsync.flower.protocol import BROADCAST, Instructions, describe, fingerprint, logger
from fewsync.flower.records import RecordError, to_record
from fewsync.flower.replies import (
    UpdateReader,
    examples_in,
    require_examples,
    sender,
    skipped_if_faulty,
)
from fewsync.robust.rules import RobustRule
from fewsync.rounds.aggregate import WITHIN, Total, Update, combined, least_cohort


class NodeUpdate(NamedTuple):
    reply: Message
    update: Update
    weight: float


@dataclass
class TrainingRound:
    model: GlobalModel
    registry: NodeRegistry
    number: int
    """Unlike `Round.number`, this counts the rounds that took no step too."""
    lr: float
    examples_key: str
    ledger: PrivacyLedger | None = None
    rule: RobustRule | None = None
    cohort: set[int] = field(default_factory=set)
    count_only: set[int] = field(default_factory=set)
    """The nodes that are only asked for their size."""
    as_stock: bool = False
    """See `Instructions.as_stock`."""
    has_stepped: bool = False

    def algorithm_round(self, used: Iterable[int] = ()) -> Round:
        server = self.model.server
        number, weight_decay = server.steps + 1, server.algorithm.weight_decay

        def share() -> float:  # Under privacy, the true share would give a user away.
            return self.registry.share(used) if self.ledger is None else self.ledger.rate

        return Round(number, self.lr, weight_decay, share=share)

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
            as_stock=self.as_stock,
            personal=self.model.patterns,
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
        """Take the server's step. Returns the replies that it used: none, if there was no step."""
        # Floating-point sums depend on their order, which must not be that of arrival.
        replies = sorted(replies, key=sender)
        # The SuperLink sends an error under its own id in the place of a node that is offline.
        self.registry.register(sender(reply) for reply in replies if not reply.has_error())
        for node in sorted(self.cohort - set(map(sender, replies))):
            logger.warning("fewsync: round %d: node %d did not reply.", self.number, node)
        reader = UpdateReader(self.model, self.algorithm_round(), replies)
        used, mean = self._combine(reader, self._updates(reader, replies))
        if reason := self._step(mean, [sender(reply) for reply in used]):
            logger.warning("fewsync: round %d: no step, as %s.", self.number, reason)
            return []
        self.has_stepped = True
        return used

    def _updates(self, reader: UpdateReader, replies: list[Message]) -> Iterator[NodeUpdate]:
        for reply in replies:
            with skipped_if_faulty(reply, self.number):
                examples = examples_in(reply, self.examples_key)
                self.registry.nodes[sender(reply)].examples = examples
                if sender(reply) not in self.count_only:
                    weight = self.registry.weight(require_examples(examples))
                    yield NodeUpdate(reply, reader.update_in(reply), weight)

    def _combine(
        self, reader: UpdateReader, received: Iterable[NodeUpdate]
    ) -> tuple[list[Message], Update | None]:
        """The replies that are used, and their mean or the robust rule's result."""
        if self.rule is not None:
            return self._combine_robustly(self.rule, list(received))
        total, used, x = Total(), list[Message](), self.model.server.x
        awaited = set(self.cohort)
        for reply, update, weight in received:
            if self.ledger is None:
                total.add(update, weight)
            elif sender(reply) in awaited:  # A node counts once, and only if it was sampled.
                awaited.remove(sender(reply))
                total.add_clipped(update, self.ledger.clip, x.new_ones(()))
            else:
                continue
            used.append(reply)
        if self.ledger is not None:
            return used, self.ledger.release(total.sums or reader.blank | {WITHIN: x.new_zeros(1)})
        return used, total.mean() if used else None

    def _combine_robustly(
        self, rule: RobustRule, received: list[NodeUpdate]
    ) -> tuple[list[Message], Update | None]:
        # A forward pass may resize a buffer, so the majority decides what an update looks like.
        forms = [frozenset((n, v.shape) for n, v in each.update.items()) for each in received]
        usual = mode(forms) if forms else None
        used, updates = [], []
        for (reply, update, _), form in zip(received, forms, strict=True):
            with skipped_if_faulty(reply, self.number):
                if form != usual:
                    raise RecordError("its buffers are unlike most nodes'")
                used.append(reply)
                updates.append(update)
        received.clear()
        is_enough = len(updates) >= least_cohort(rule)
        return used, combined(rule, updates, 0, self.number) if is_enough else None

    def _step(self, mean: Update | None, used: list[int]) -> str | None:
        """Step the server, or else return why it could not."""
        if mean is None:
            few = f"{len(used)} updates are too few for {self.rule}"
            return few if used else "no reply could be used"
        absent = [
            node for node in self.cohort - set(used) if self.registry.nodes[node].examples != 0
        ]
        # Under privacy, whether the server steps must not depend on any one node.
        if absent and self.model.server.algorithm.needs_everyone and self.ledger is None:
            return f"the algorithm needs nodes {sorted(absent)} too"
        stepped = self.model.server.step(mean, self.algorithm_round(used))
        if stepped is None:
            return "the result was not finite"
        self.model.commit(stepped)
        for node in used:
            self.registry.nodes[node].last_used = stepped.steps
        return None
