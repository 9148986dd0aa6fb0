"""One round of training: the messages that go out, and what comes of the replies."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from flwr.app import ConfigRecord, Message, MessageType, RecordDict

from fewsync.algorithms.interface import Round
from fewsync.flower.global_model import GlobalModel
from fewsync.flower.protocol import BROADCAST, Task, describe, fingerprint, logger
from fewsync.flower.records import to_record
from fewsync.flower.replies import UpdateReader, examples_in, leaving_out, require_examples, sender
from fewsync.flower.roster import Roster
from fewsync.rounds.aggregate import Total


@dataclass
class TrainingRound:
    model: GlobalModel
    roster: Roster
    number: int
    """Unlike `Round.number`, this counts the rounds that took no step too."""
    lr: float
    examples_key: str
    cohort: set[int] = field(default_factory=set)
    count_only: set[int] = field(default_factory=set)
    as_stock: bool = False

    def for_algorithm(self, used: Iterable[int] = ()) -> Round:
        server = self.model.server
        number, weight_decay = server.steps + 1, server.algorithm.weight_decay
        return Round(number, self.lr, weight_decay, share=lambda: self.roster.share(used))

    def messages(self, config: ConfigRecord, config_key: str, arrays_key: str) -> Iterator[Message]:
        model, round = self.model, self.for_algorithm()
        shared = {arrays_key: model.arrays.copy()}
        if received := model.broadcast(round).received:
            shared[BROADCAST] = to_record(received)
        described, layout = describe(model.server.algorithm), fingerprint(model.map.layout)
        for node in sorted(self.cohort | self.count_only):
            task = Task(
                algorithm=described,
                layout=layout,
                arrays_key=arrays_key,
                examples_key=self.examples_key,
                number=round.number,
                lr=self.lr,
                last_used=self.roster.nodes[node].last_used,
                count_only=node in self.count_only,
                new_buffers=model.map.new_buffers,
                as_stock=self.as_stock,
            )
            content = RecordDict({**shared, **task.records(config_key, config)})
            yield Message(content, node, MessageType.TRAIN)

    def conclude(self, replies: Iterable[Message]) -> list[Message]:
        """Take the server's step. Returns the replies that it used: none, if there was no step."""
        # Floating-point sums depend on their order, which must not be that of arrival.
        replies = sorted(replies, key=sender)
        # The SuperLink sends an error under its own id in the place of a node that is offline.
        self.roster.enrol(sender(reply) for reply in replies if not reply.has_error())
        for node in sorted(self.cohort - set(map(sender, replies))):
            logger.warning("fewsync: round %d: node %d did not reply.", self.number, node)
        total, used = self._add_up(replies)
        if obstacle := self._step(total, [sender(reply) for reply in used]):
            logger.warning("fewsync: round %d: no step, as %s.", self.number, obstacle)
            return []
        return used

    def _add_up(self, replies: list[Message]) -> tuple[Total, list[Message]]:
        reader = UpdateReader(self.model, self.for_algorithm(), replies)
        total, used = Total(), []
        for reply in replies:
            with leaving_out(reply, self.number):
                examples = examples_in(reply, self.examples_key)
                self.roster.nodes[sender(reply)].examples = examples
                if sender(reply) not in self.count_only:
                    weight = self.roster.weight(require_examples(examples))
                    total.add(reader.update_in(reply), weight)
                    used.append(reply)
        return total, used

    def _step(self, total: Total, used: list[int]) -> str | None:
        """Step, or else return why not."""
        if not used:
            return "no reply could be used"
        absent = [node for node in self.cohort - set(used) if self.roster.nodes[node].examples != 0]
        if absent and self.model.server.algorithm.needs_everyone:
            return f"the algorithm needs nodes {sorted(absent)} too"
        stepped = self.model.server.step(total.mean(), self.for_algorithm(used))
        if stepped is None:
            return "the result was not finite"
        self.model.commit(stepped)
        for node in used:
            self.roster.nodes[node].last_used = stepped.steps
        return None
