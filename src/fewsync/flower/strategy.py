"""Any synchronous algorithm as a Flower strategy."""

import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg
from flwr.serverapp.strategy.strategy_utils import sample_nodes
from torch import nn

from fewsync.algorithms.interface import Algorithm
from fewsync.core.errors import InputError
from fewsync.core.settings import NonNegative, Range, check_same, checked, settings_of
from fewsync.core.storage import load_checkpoint, save_checkpoint
from fewsync.flower.exchange import Exchange
from fewsync.flower.protocol import describe, fingerprint, logger
from fewsync.flower.replies import examples_in, leaving_out, require_examples, sender
from fewsync.flower.roster import Node, Roster, Weighting, asks_for_share
from fewsync.flower.server import Server


class Strategy(FedAvg):
    """Flower's sampling, metrics and evaluation, around the server of a fewsync algorithm.

    Args:
        algorithm: Such as ``fewsync.FedAdamom()``. If its workers take plain SGD steps, stock
            Flower clients will do. Otherwise they must run `fewsync.flower.train`.
        model: Tells trainable parameters from buffers, frozen and tied weights. Never changed.
        weighting: Whether nodes count by their number of examples, or equally.
        lr_decay: The rate in round t is ``lr * lr_decay ** (t - 1)``, sent as ``config["lr"]``.
        options: Those of Flower's `FedAvg`, such as `fraction_train` and `min_available_nodes`.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        model: nn.Module,
        *,
        weighting: Weighting = "examples",
        lr_decay: float = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        _check_arguments(algorithm, model, self.fraction_train)
        self._algorithm, self._server = algorithm, Server(algorithm, model)
        self._lr_decay: float = checked("lr_decay", lr_decay, Annotated[float, Range(0, 1, "(]")])
        self._roster = Roster(checked("weighting", weighting, Weighting))
        self._needs_all_sizes = asks_for_share(algorithm, self._server.x)
        self._exchange: Exchange | None = None
        self._rounds_done = 0
        self._identity: dict[str, Any] = {
            **settings_of("algorithm", algorithm),
            "the parameter layout": fingerprint(self._server.map.layout),
            "weighting": weighting,
            "lr_decay": self._lr_decay,
        }

    @property
    def rounds_done(self) -> int:
        """Counted over every `start` and `load`, whereas Flower begins each run at round 1."""
        return self._rounds_done

    def summary(self) -> None:
        logger.info("\t├──> Algorithm: %s", describe(self._algorithm))
        super().summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._server.adopt(arrays)
        if not self.fraction_train:
            return []
        exchange = self._exchange = self._begin(server_round, config)
        config = ConfigRecord({**config, "lr": exchange.lr})
        # Flower sizes its sample before it waits for the nodes, and so could take too few.
        _, connected = sample_nodes(grid, self.min_available_nodes, 0)
        sampled = super().configure_train(exchange.number, arrays, config, grid)
        exchange.cohort = {message.metadata.dst_node_id for message in sampled}
        self._roster.enrol([*connected, *exchange.cohort])
        if self._needs_all_sizes:
            exchange.count_only = self._roster.unsized().intersection(connected) - exchange.cohort
        return list(exchange.messages(config, self.configrecord_key, self.arrayrecord_key))

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if not self.fraction_train:
            return None, None
        exchange = self._exchange or self._begin(server_round, ConfigRecord())
        used = [reply.content for reply in exchange.conclude(replies)]
        self._exchange, self._rounds_done = None, exchange.number
        if not used:
            return None, None
        return self._server.arrays.copy(), self.train_metrics_aggr_fn(used, self.weighted_by_key)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        number = max(server_round, self._rounds_done)
        return super().configure_evaluate(number, arrays, config, grid)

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
        tensors, fields = self._server.pack()
        nodes = {node_id: asdict(node) for node_id, node in self._roster.nodes.items()}
        fields |= {"rounds": self._rounds_done, "nodes": nodes}
        save_checkpoint(Path(path), tensors, fields | {"identity": self._identity})

    def load(self, path: str | os.PathLike[str]) -> ArrayRecord:
        """Carry on from what `save` wrote. Returns the `initial_arrays` to start from."""
        tensors, fields = load_checkpoint(Path(path))
        if "nodes" not in fields:
            raise InputError(f"{path} was not saved by a Flower strategy.")
        check_same(fields["identity"], self._identity, path)
        self._server.unpack(tensors, fields)
        self._exchange, self._rounds_done = None, fields["rounds"]
        self._roster.nodes = {int(key): Node(**node) for key, node in fields["nodes"].items()}
        if self._algorithm.init_memory(self._server.x):
            logger.warning(
                "fewsync: %s keeps memory on the nodes, and a new Flower run starts without it. "
                "Only the server's state was resumed.",
                type(self._algorithm).__name__,
            )
        return self._server.arrays.copy()

    def _begin(self, server_round: int, config: ConfigRecord) -> Exchange:
        # Apps written for Flower's own strategies give the rate in the config.
        lr = checked('config["lr"]', config.get("lr", self._algorithm.lr), NonNegative)
        if lr != self._algorithm.lr and self._algorithm.was_given("lr"):
            raise InputError(
                f"lr is {self._algorithm.lr} in the algorithm and {lr} in the config. Give it once."
            )
        number = max(server_round, self._rounds_done + 1)
        lr *= self._lr_decay ** (number - 1)
        return Exchange(self._server, self._roster, number, lr, self.weighted_by_key)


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
