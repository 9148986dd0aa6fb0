"""Any synchronous algorithm as a Flower strategy."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result
from flwr.serverapp.strategy.strategy_utils import sample_nodes
from torch import Tensor, nn

from fewsync.algorithms.interface import Algorithm, has_client_models
from fewsync.core.errors import InputError
from fewsync.core.settings import NonNegative, Range, check_same, checked, settings_of
from fewsync.core.storage import load_checkpoint, save_checkpoint
from fewsync.flower import dp_wrappers
from fewsync.flower.global_model import GlobalModel
from fewsync.flower.ledger import Ledger
from fewsync.flower.protocol import describe, fingerprint, logger
from fewsync.flower.replies import (
    examples_in,
    leaving_out,
    require_examples,
    sender,
    suits_stock_clients,
)
from fewsync.flower.roster import Node, Roster, Weighting, asks_for_share
from fewsync.flower.training_round import TrainingRound
from fewsync.robust.rules import RobustRule, as_rule
from fewsync.rounds.personal import checked_patterns
from fewsync.rounds.privacy import Privacy, check_private, checked_privacy, leaking_buffer

_UNPROTECTED = (
    "Privacy covers the trained model alone. The server sees each update, and the nodes' metrics, "
    "their own models, the log of who took part and any tuning on their data carry no noise."
)


class Strategy(FedAvg):
    """Flower's sampling, metrics and evaluation, around the server of a fewsync algorithm.

    Args:
        algorithm: Such as ``fewsync.FedAdamom()``. If its workers take plain SGD steps, stock
            Flower clients will do. Otherwise they must run `fewsync.flower.train`.
        model: Tells trainable parameters from buffers, frozen and tied weights. Never changed.
        weighting: Whether nodes count by their number of examples, or equally.
        lr_decay: The rate in round t is ``lr * lr_decay ** (t - 1)``, sent as ``config["lr"]``.
        privacy: Such as ``fewsync.Privacy(epsilon=2.0)``. Each node then joins a round with
            probability `fraction_train`, and nodes count equally.
        aggregator: In place of the mean, as for `simulate`. Nodes then count equally.
        personal: Patterns of the tensors that each node keeps, as for `simulate`.
        options: Those of Flower's `FedAvg`, such as `fraction_train` and `min_available_nodes`.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        model: nn.Module,
        *,
        weighting: Weighting = "examples",
        lr_decay: float = 1.0,
        privacy: Privacy | None = None,
        aggregator: RobustRule | Callable[[Tensor], Tensor] | None = None,
        personal: Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        _check_arguments(algorithm, model, self.fraction_train)
        patterns, self._rule = checked_patterns(personal), as_rule(aggregator)
        self._algorithm, self._model = algorithm, GlobalModel(algorithm, model, patterns)
        self._ledger: Ledger | None = None
        if privacy := checked_privacy(privacy):
            check_private(self._model.server, self._rule)
            _check_no_statistics(model, self._model.personal)
            rate = checked(
                "fraction_train", self.fraction_train, Annotated[float, Range(0, 1, "(]")]
            )
            self._ledger = Ledger(privacy, rate)
        self._lr_decay: float = checked("lr_decay", lr_decay, Annotated[float, Range(0, 1, "(]")])
        checked("weighting", weighting, Weighting)
        self._roster = Roster("uniform" if privacy or self._rule else weighting)
        self._needs_all_sizes = not privacy and asks_for_share(self._model.server)
        self._round: TrainingRound | None = None
        self._dp_wrapper: str | None = None
        self._has_stepped = False
        """Since the caller last showed its arrays, which a wrapper may have changed."""
        self._rounds_done = 0
        self._identity: dict[str, Any] = {
            **settings_of("algorithm", algorithm),
            "the parameter layout": fingerprint(self._model.map.layout),
            "weighting": weighting,
            "lr_decay": self._lr_decay,
            **(settings_of("privacy", privacy) | {"fraction_train": rate} if privacy else {}),
            **(settings_of("aggregator", self._rule) if self._rule else {}),
            **({"personal": list(patterns)} if patterns else {}),
        }

    @property
    def rounds_done(self) -> int:
        """Counted over every `start` and `load`, whereas Flower begins each run at round 1."""
        return self._rounds_done

    @property
    def epsilon(self) -> float:
        """What has been spent so far, replayed rounds included. Without `privacy`, infinity."""
        return math.inf if self._ledger is None else self._ledger.epsilon

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        *args: Any,
        **kwargs: Any,
    ) -> Result:
        if self._ledger is not None:
            self._ledger.plan(num_rounds)
            logger.warning("fewsync: %s", _UNPROTECTED)
        return super().start(grid, initial_arrays, num_rounds, *args, **kwargs)

    def summary(self) -> None:
        logger.info("\t├──> Algorithm: %s", describe(self._algorithm))
        super().summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._adopt(arrays)
        if not self.fraction_train:
            return []
        round = self._round = self._begin(server_round, config)
        round.as_stock = self._serves_clipping(round, config)
        config = ConfigRecord({**config, "lr": round.lr})
        # Flower sizes its sample before it waits for the nodes, and so could take too few.
        _, connected = sample_nodes(grid, self.min_available_nodes, 0)
        if self._ledger is None:
            sampled = super().configure_train(round.number, arrays, config, grid)
            round.cohort = {message.metadata.dst_node_id for message in sampled}
        else:
            round.cohort, config["server-round"] = self._ledger.sample(connected), round.number
        if self._rule is not None and not self._roster.nodes:
            size = 2 * len(round.cohort) * self._model.server.x.nbytes / 1e6
            logger.warning("fewsync: the aggregator holds a whole cohort: %.1f MB or more.", size)
        self._roster.enrol([*connected, *round.cohort])
        if self._needs_all_sizes:
            round.count_only = self._roster.unsized().intersection(connected) - round.cohort
        return list(round.messages(config, self.configrecord_key, self.arrayrecord_key))

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if not self.fraction_train:
            return None, None
        round = self._round or self._begin(server_round, ConfigRecord())
        used = [reply.content for reply in round.conclude(replies)]
        self._round, self._rounds_done = None, round.number
        metrics = self.train_metrics_aggr_fn(used, self.weighted_by_key) if used else None
        if self._ledger is not None:
            metrics = MetricRecord({**(metrics or {}), "epsilon": self._ledger.epsilon})
        self._has_stepped |= round.has_stepped
        return self._model.arrays.copy() if round.has_stepped else None, metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        # Flower shows the round's outcome here first, and `save` must write that one.
        if self._has_stepped and arrays.keys() == self._model.arrays.keys():
            self._adopt(arrays)
        number = max(server_round, self._rounds_done)
        messages = list(super().configure_evaluate(number, arrays, config, grid))
        if self._model.personal or has_client_models(self._algorithm):  # for `client_model`
            round = self._begin(number, ConfigRecord())
            for message in messages:
                self._roster.enrol([node := message.metadata.dst_node_id])
                records = round.task(node, self.arrayrecord_key).records(
                    self.configrecord_key, config
                )
                message.content = RecordDict({**message.content, **records})
        return messages

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        number, used = max(server_round, self._rounds_done), []
        for reply in sorted(replies, key=sender):
            with leaving_out(reply, number):
                require_examples(examples_in(reply, self.weighted_by_key))
                used.append(reply)
        return super().aggregate_evaluate(number, used)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, the algorithm's state and the round count to one safetensors file."""
        if self._dp_wrapper:
            dp_wrappers.check_saving(self._dp_wrapper, self._model.server, self._has_stepped)
        tensors, fields = self._model.pack()
        nodes = {node_id: asdict(node) for node_id, node in self._roster.nodes.items()}
        fields |= {"rounds": self._rounds_done, "nodes": nodes}
        if self._ledger is not None:  # The roster would tell who was sampled.
            fields |= {"nodes": {}, "privacy": self._ledger.pack(Path(path).parent)}
        save_checkpoint(Path(path), tensors, fields | {"identity": self._identity})

    def load(self, path: str | os.PathLike[str]) -> ArrayRecord:
        """Carry on from what `save` wrote. Returns the `initial_arrays` to start from."""
        tensors, fields = load_checkpoint(Path(path))
        if "nodes" not in fields:
            raise InputError(f"{path} was not saved by a Flower strategy.")
        unset = dict.fromkeys(("privacy", "aggregator", "personal"))
        check_same(unset | fields["identity"], self._identity, path)
        if self._ledger is not None:
            self._ledger.unpack(fields["privacy"], Path(path).parent)
            self._roster.has_forgotten = True
        self._model.unpack(tensors, fields)
        self._round, self._rounds_done, self._has_stepped = None, fields["rounds"], False
        self._roster.nodes = {int(key): Node(**node) for key, node in fields["nodes"].items()}
        if SUPERLINK_NODE_ID in self._roster.unsized():  # Older files may count it as a node.
            del self._roster.nodes[SUPERLINK_NODE_ID]
        if self._model.personal or self._algorithm.init_memory(self._model.server.x):
            logger.warning(
                "fewsync: %s keeps memory on the nodes, and a new Flower run starts without it. "
                "Only the server's state was resumed.",
                "personal" if self._model.personal else type(self._algorithm).__name__,
            )
        return self._model.arrays.copy()

    def _adopt(self, arrays: ArrayRecord) -> None:
        # A master copy would keep what the noise, once rounded, has failed to change.
        self._model.adopt(arrays, keep_master=self._dp_wrapper is None)
        self._has_stepped = False

    def _serves_clipping(self, round: TrainingRound, config: ConfigRecord) -> bool:
        """Whether Flower's own clipping, on the server or in a mod, is to work on this round."""
        wrapper, server = dp_wrappers.calling_wrapper(), self._model.server
        if wrapper is None and dp_wrappers.CLIPPING_NORM not in config:
            return False
        if self._ledger or self._rule or self._model.personal:
            raise InputError(
                "Flower's clipping does not combine with privacy, aggregator or personal. For "
                "privacy, give the Strategy a fewsync.Privacy alone."
            )
        suits = suits_stock_clients(server, round.for_algorithm())
        if wrapper and wrapper != self._dp_wrapper:
            dp_wrappers.check_training(wrapper, server, suits)
            self._dp_wrapper = wrapper
        return suits

    def _begin(self, server_round: int, config: ConfigRecord) -> TrainingRound:
        # Apps written for Flower's own strategies give the rate in the config.
        lr = checked('config["lr"]', config.get("lr", self._algorithm.lr), NonNegative)
        if lr != self._algorithm.lr and self._algorithm.was_given("lr"):
            raise InputError(
                f"lr is {self._algorithm.lr} in the algorithm and {lr} in the config. Give it once."
            )
        number = max(server_round, self._rounds_done + 1)
        lr *= self._lr_decay ** (number - 1)
        return TrainingRound(
            self._model, self._roster, number, lr, self.weighted_by_key, self._ledger, self._rule
        )


def _check_arguments(algorithm: Algorithm, model: nn.Module, fraction_train: float) -> None:
    if not isinstance(algorithm, Algorithm):
        raise InputError(f"algorithm must be such as fewsync.FedAvg(), not {algorithm!r}.")
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if algorithm.asynchrony is not None and algorithm.asynchrony.concurrency is not None:
        raise InputError("A Flower round waits for its whole cohort, so leave concurrency out.")
    if algorithm.needs_everyone and 0 < fraction_train < 1:
        raise InputError(
            f"{type(algorithm).__name__} needs every node in every round, so leave "
            "fraction_train out."
        )


def _check_no_statistics(model: nn.Module, personal: frozenset[str]) -> None:
    """The server has no data to try. Any other buffer is refused when a node first changes it."""
    for prefix, layer in model.named_modules():
        if layer.training or not model.training:
            tracks = getattr(layer, "track_running_stats", False)
            for name, _ in layer.named_buffers(prefix, recurse=False) if tracks else ():
                if name not in personal:
                    raise leaking_buffer(name)
