"""One round of training: the messages that go out, and what comes of the replies."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field

from flwr.app import ConfigRecord, Message, MessageType, RecordDict

from fewsync.algorithms.interface import Round
from fewsync.flower.protocol import BROADCAST, TASK, Task, describe, fingerprint, logger
from fewsync.flower.records import to_record
from fewsync.flower.replies import UpdateSum, examples_in, leaving_out, require_examples, sender
from fewsync.flower.roster import Roster
from fewsync.flower.server import Server


@dataclass
class Exchange:
    server: Server
    roster: Roster
    number: int
    """Unlike `Round.number`, this counts the rounds that took no step too."""
    lr: float
    examples_key: str
    cohort: set[int] = field(default_factory=set)
    count_only: set[int] = field(default_factory=set)

    def messages(self, config: ConfigRecord, config_key: str, arrays_key: str) -> Iterator[Message]:
        algorithm, round = self.server.algorithm, self._round()
        shared = RecordDict({arrays_key: self.server.arrays.copy(), config_key: config})
        if received := algorithm.broadcast(self.server.state, round):
            shared[BROADCAST] = to_record(received)
        described, layout = describe(algorithm), fingerprint(self.server.map.layout)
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
            )
            content = RecordDict({**shared, TASK: ConfigRecord(asdict(task))})
            yield Message(content, node, MessageType.TRAIN)

    def conclude(self, replies: Iterable[Message]) -> list[Message]:
        """Take the server's step. Returns the replies that it used: none, if there was no step."""
        # Floating-point sums depend on their order, which must not be that of arrival.
        replies = sorted(replies, key=sender)
        self.roster.enrol(map(sender, replies))
        for node in sorted(self.cohort - set(map(sender, replies))):
            logger.warning("fewsync: round %d: node %d did not reply.", self.number, node)
        total = UpdateSum(self.server, self._round())
        used = self._collect(replies, total)
        if obstacle := self._step(total, [sender(reply) for reply in used]):
            logger.warning("fewsync: round %d: no step, as %s.", self.number, obstacle)
            return []
        return used

    def _round(self, used: Iterable[int] = ()) -> Round:
        number, weight_decay = self.server.steps + 1, self.server.algorithm.weight_decay
        return Round(number, self.lr, weight_decay, share=lambda: self.roster.share(used))

    def _collect(self, replies: list[Message], total: UpdateSum) -> list[Message]:
        used = []
        for reply in replies:
            with leaving_out(reply, self.number):
                examples = examples_in(reply, self.examples_key)
                self.roster.nodes[sender(reply)].examples = examples
                if sender(reply) not in self.count_only:
                    total.add(reply, self.roster.weight(require_examples(examples)))
                    used.append(reply)
        return used

    def _step(self, total: UpdateSum, used: list[int]) -> str | None:
        """Step, or else return why not."""
        if not used:
            return "no reply could be used"
        absent = [node for node in self.cohort - set(used) if self.roster.nodes[node].examples != 0]
        if absent and self.server.algorithm.needs_everyone:
            return f"the algorithm needs nodes {sorted(absent)} too"
        if not self.server.step(total.mean(), self._round(used)):
            return "the result was not finite"
        for node in used:
            self.roster.nodes[node].last_used = self.server.steps
        return None
