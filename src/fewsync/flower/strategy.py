"""Any synchronous algorithm as a Flower strategy."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result
from flwr.serverapp.strategy.strategy_utils import sample_nodes
from torch import Tensor, nn

from fewsync.algorithms.interface import Algorithm, has_client_models
from fewsync.core.errors import InputError
from fewsync.core.settings import Count, NonNegative, Range, check_same, checked, settings_of
from fewsync.core.storage import load_checkpoint, save_checkpoint
from fewsync.flower.global_model import GlobalModel
from fewsync.flower.nodes import Node, NodeRegistry, Pool, Weighting, asks_for_share
from fewsync.flower.privacy_ledger import PrivacyLedger
from fewsync.flower.protocol import (
    check_same_trainable,
    describe,
    fingerprint,
    logger,
    needs_indices,
)
from fewsync.flower.records import RecordError
from fewsync.flower.replies import (
    MetricsFunction,
    combine_metrics,
    examples_in,
    first_of_each,
    log_left_out,
    mean_metrics,
    require_examples,
    sender,
)
from fewsync.flower.training_round import Failures, TrainingRound
from fewsync.migration import strategy as migration
from fewsync.robust.aggregators import RobustRule, as_aggregator
from fewsync.rounds.combiner import check_can_see_uploads
from fewsync.rounds.personal import checked_patterns
from fewsync.rounds.privacy import (
    NOT_PRIVATE,
    PER_EXAMPLE,
    REPEATABLE_WARNING,
    Privacy,
    check_private,
    checked_privacy,
    leaking_buffer,
)

_WRAPPED = (
    "A fewsync Strategy cannot run inside another strategy. Flower's DifferentialPrivacy wrappers "
    "add their noise after the server's step, where it may not cover one node's influence. Remove "
    "the wrapper and any clipping mod, and give the Strategy privacy=fewsync.Privacy(clip=..., "
    "noise_multiplier=...). If you run the rounds in a loop of your own, do not call summary()."
)


class Strategy(FedAvg):
    """A Flower strategy that runs the server of a fewsync algorithm, in place of Flower's `FedAvg`.

    Flower does the sampling and the evaluation. The server computes on the CPU, and its result does
    not depend on the order in which replies arrive. Each metric is averaged over the nodes,
    weighted by their examples. A value is left out of that mean if it is not finite, or if its
    shape differs from most nodes'.

    The algorithm updates the trainable tensors, and counts a tied weight once. Buffers take the
    weighted mean: integers are rounded, and booleans follow the majority. Frozen weights stay the
    same bit for bit, and are never sent if the initial arrays leave them out. Every array keeps the
    dtype that it had in the initial arrays. For a half-precision model, the server keeps a float32
    master copy, so that small steps add up.

    A reply is left out if it has an error, no examples, NaN or infinite values, a wrong shape,
    missing or unknown keys, or a changed frozen weight. Flower's log then names the node and the
    reason, and the mean is taken over the other replies. If no reply is left, or if the result
    would not be finite, the server takes no step in that round. Five such rounds in a row raise an
    `InputError` that gives the reason.

    With SCAFFOLD and FedDyn, the server holds the mean of all nodes' memory. If a node loses its
    memory, changes its number of examples or misses five rounds in a row, that mean would bias the
    result. The server and all nodes then reset their memory, and continue from the current model.
    Each reset for missed rounds doubles the number of rounds that a node may miss. Under `privacy`,
    only `load` resets the memory, since a reset caused by one node would reveal that the node was
    sampled.

    DES-LOC needs every node, so it takes no step in a round that lacks an update from a connected
    node with examples. SCAFFOLD needs the cohort's share of all examples. A node outside the cohort
    whose size is unknown is therefore sent the model, and asked only for its number of examples.
    Until it answers, it is assumed to be of average size.

    If the algorithm tells clients apart, as FedVARP does, a node's index is the "partition-id" in
    its `node_config`. A node that comes back under a new id then keeps its index. Nodes without
    that key are numbered in the order in which they first connect, and `save` keeps the numbers.

    Args:
        algorithm: The server runs this algorithm, such as ``fewsync.FedAdamom()``. If its workers
            take plain SGD steps, stock Flower clients, which reply with a state dict, will do.
            Otherwise the clients must call `fewsync.flower.train`. Rounds are synchronous, so FADAS
            and FedBuff must have no `concurrency`.
        model: The strategy inspects this model to tell trainable parameters from buffers, frozen
            weights and tied weights. It never changes the model.
        weighting: Updates count in the mean by their number of "examples", or all equally with
            "uniform". Metrics always count by examples.
        lr_decay: The learning rate in round t is ``lr * lr_decay ** (t - 1)``, and is sent to the
            nodes as ``config["lr"]``. Give `lr` to the algorithm, or as "lr" in `train_config`.
        privacy: This turns on differential privacy, as in ``fewsync.Privacy(epsilon=2.0)``. Nodes
            then count equally, and each joins a round with probability `fraction_train`, whatever
            `min_train_nodes` says. A target ε is reached over the `num_rounds` of the first
            `start`. The nodes' metrics carry no noise, so they are dropped unless you give Flower's
            `train_metrics_aggr_fn` or `evaluate_metrics_aggr_fn`.
        population: Under `privacy`, this is the number of nodes that may connect. The sum of the
            updates is divided by `fraction_train` times this number, so an absent node counts as
            zero. It is an error if more nodes connect. The default is the number of nodes that are
            connected in round 1.
        aggregator: This robust aggregator replaces the mean, as for `simulate`. Nodes then count
            equally.
        personal: Each node keeps its own copy of the tensors that match these patterns, as for
            `simulate`.
        **options: These are passed to Flower's `FedAvg`, and include `fraction_train` and
            `min_available_nodes`. Flower draws cohorts from Python's global generator, so the
            cohorts do not follow the seed of `simulate`, and are not part of a checkpoint.

    Examples:
        A ServerApp calls ``strategy.start(grid, arrays, num_rounds)``. This runs one round by hand,
        as a test might. Outside a run, Flower makes no message until `TaskIdentity` is set.

        >>> from types import SimpleNamespace
        >>> import torch, fewsync
        >>> from fewsync.flower import Strategy, to_record, train
        >>> from flwr.app import ConfigRecord, Context, RecordDict
        >>> from flwr.supercore.task_identity import TaskIdentity
        >>> TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
        >>> model, algorithm = torch.nn.Linear(4, 3), fewsync.FedAdamom()
        >>> strategy = Strategy(algorithm, model)
        >>> def node(message):
        ...     context = Context(1, message.metadata.dst_node_id, {}, RecordDict(), {})
        ...     batches = [(torch.randn(8, 4), torch.randint(3, (8,)))]
        ...     local = torch.nn.Linear(4, 3)
        ...     return train(message, context, algorithm, local, batches, examples=8)
        >>> grid = SimpleNamespace(get_node_ids=lambda: [10, 11])
        >>> arrays = to_record(model.state_dict())
        >>> messages = strategy.configure_train(1, arrays, ConfigRecord(), grid)
        >>> arrays, metrics = strategy.aggregate_train(1, map(node, messages))
        >>> strategy.rounds_done, list(arrays), list(metrics)
        (1, ['weight', 'bias'], ['train_loss'])
    """

    def __init__(
        self,
        algorithm: Algorithm,
        model: nn.Module,
        *,
        weighting: Weighting = "examples",
        lr_decay: float = 1.0,
        privacy: Privacy | None = None,
        population: int | None = None,
        aggregator: RobustRule | Callable[[Tensor], Tensor] | None = None,
        personal: Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        _check_arguments(algorithm, model, self.fraction_train)
        patterns, self._aggregator = checked_patterns(personal), as_aggregator(aggregator)
        self._algorithm, self._model = algorithm, GlobalModel(algorithm, model, patterns)
        if isinstance(privacy, Privacy) and privacy.unit == "example":
            raise InputError(
                f"A Strategy cannot take {PER_EXAMPLE}: fewsync.flower.train steps on the batches "
                "that it is given, and DP-SGD must draw its own from all of a client's examples."
            )
        check_can_see_uploads(algorithm, privacy, self._aggregator)
        self._ledger: PrivacyLedger | None = None
        if privacy := checked_privacy(privacy):
            check_private(self._model.server, self._aggregator)
            _check_no_statistics(model, self._model.personal)
            rate = checked(
                "fraction_train", self.fraction_train, Annotated[float, Range(0, 1, "(]")]
            )
            population = checked("population", population, Count | None)
            self._ledger = PrivacyLedger(privacy, rate, population)
        elif population is not None:
            raise InputError("population is used only with privacy, so leave it out.")
        # The nodes' metrics carry no noise, so a private run reports them only if it is asked to.
        default = _no_metrics if privacy else mean_metrics
        self.train_metrics_aggr_fn = options.get("train_metrics_aggr_fn") or default
        self.evaluate_metrics_aggr_fn = options.get("evaluate_metrics_aggr_fn") or default
        self._lr_decay: float = checked("lr_decay", lr_decay, Annotated[float, Range(0, 1, "(]")])
        checked("weighting", weighting, Weighting)
        counts_equally = privacy or self._aggregator or algorithm.counts_equally
        self._registry = NodeRegistry("uniform" if counts_equally else weighting)
        self._needs_all_sizes = not privacy and (
            needs_indices(algorithm) or asks_for_share(self._model.server)
        )
        self._round: TrainingRound | None = None
        self._module = model
        self._pool = Pool(self._model, self._registry) if algorithm.pools_memory else None
        self._has_trained, self._failures = False, Failures()
        self._rounds_done = 0
        self._is_in_start = self._is_wrapped = False
        self._identity: dict[str, Any] = {
            **settings_of("algorithm", algorithm),
            "the parameter layout": fingerprint(self._model.map.layout),
            "weighting": weighting,
            "lr_decay": self._lr_decay,
            **(settings_of("privacy", privacy) | {"fraction_train": rate} if privacy else {}),
            **(settings_of("aggregator", self._aggregator) if self._aggregator else {}),
            **({"personal": list(patterns)} if patterns else {}),
        }

    @property
    def rounds_done(self) -> int:
        """The rounds done over every `start` and `load`, whereas Flower counts each run from 1."""
        return self._rounds_done

    @property
    def epsilon(self) -> float:
        """The ε spent so far, including rounds that were repeated after a crash.

        It is infinite without `privacy`, and after loading a checkpoint without its ".spent" file.
        """
        return math.inf if self._ledger is None else self._ledger.epsilon

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        *args: Any,
        **kwargs: Any,
    ) -> Result:
        """Runs `num_rounds` more rounds, with the arguments and result of Flower's `start`.

        Raises:
            InputError: If the rounds would exceed the target ε, in which case the message says how
                many are left. It is also raised if five rounds in a row had no usable update, if
                the nodes never sent a usable update, or if a new run of several rounds leaves the
                model exactly as it began.
        """
        if self._ledger is not None and num_rounds > 0:
            self._ledger.plan(num_rounds)
        if self._ledger is not None and self._ledger.privacy.repeatable:
            logger.warning(REPEATABLE_WARNING)
        self._failures = Failures()
        # Where nodes have models of their own, those may be all that trains.
        own_models = self._model.personal or has_client_models(self._algorithm)
        must_move = not (self._has_trained or own_models)
        self._is_in_start, self._is_wrapped = True, False
        try:
            result = super().start(grid, initial_arrays, num_rounds, *args, **kwargs)
        finally:
            self._is_in_start = False
        if not self._has_trained and self._failures.at_end is not None:
            raise self._failures.at_end
        # One round may rightly change nothing, as at the start of a warm-up.
        if must_move and self._model.server.steps > 1 and self._model.is_still(initial_arrays):
            raise InputError(
                f"{num_rounds} rounds have left the model exactly as it began. Check that the "
                "nodes send back the weights that they trained, and that the rate is not zero."
            )
        if not result.arrays:  # Flower fills it in only when a round takes a step.
            result.arrays = initial_arrays
        return result

    def summary(self) -> None:
        """Logs the algorithm and its settings, and then Flower's summary."""
        # Flower's `start` opens every run with this call. If our own `start` is not running, then
        # the run belongs to a strategy that wraps this one.
        self._is_wrapped = not self._is_in_start
        logger.info("\t├──> Algorithm: %s", describe(self._algorithm))
        super().summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Samples a cohort, and returns each node's message with the model and instructions."""
        if self._is_wrapped:
            raise InputError(_WRAPPED)
        check_same_trainable(self._module.named_parameters(), set(self._model.map.layout.names))
        self._model.set_arrays(arrays)
        if not self.fraction_train:
            return []
        round = self._round = self._new_round(server_round, config)
        config = ConfigRecord({**config, "lr": round.lr})
        # Flower sizes its sample before it waits for the nodes, and so could take too few.
        _, connected = sample_nodes(grid, self.min_available_nodes, 0)
        if self._ledger is None:
            sampled = super().configure_train(round.number, arrays, config, grid)
            round.cohort = {message.metadata.dst_node_id for message in sampled}
        else:
            round.cohort = self._ledger.sample(connected, round.number)
            config["server-round"] = round.number
        if self._aggregator is not None and not self._registry.nodes:
            size = 2 * len(round.cohort) * self._model.server.x.nbytes / 1e6
            logger.warning("fewsync: the aggregator holds a whole cohort: %.1f MB or more.", size)
        round.connected = {*connected, *round.cohort}
        self._registry.register(sorted(round.connected))
        if self._pool is not None:
            self._pool.before_round(round.connected)
        if self._needs_all_sizes:
            round.count_only = (
                self._registry.of_unknown_size().intersection(connected) - round.cohort
            )
        return list(round.messages(config, self.configrecord_key, self.arrayrecord_key))

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Steps the server on the usable replies, and returns the new arrays and the metrics.

        The arrays are None if the server took no step.
        """
        if not self.fraction_train:
            return None, None
        round = self._round or self._new_round(server_round, ConfigRecord())
        used = [reply.content for reply in round.aggregate(replies)]
        self._round, self._rounds_done = None, round.number
        if used:
            self._has_trained, self._failures = True, Failures()
        else:
            self._failures.note(round)
        metrics = self._metrics(self.train_metrics_aggr_fn, used)
        if self._ledger is not None:
            label = {NOT_PRIVATE: 1} if self._ledger.privacy.repeatable else {}
            metrics = MetricRecord({**(metrics or {}), "epsilon": self._ledger.epsilon, **label})
        return None if round.failure else self._model.arrays.copy(), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Samples nodes as Flower does, and adds what `client_model` needs to their messages.

        The server's copies of the `personal` tensors are never trained, so no score may come from
        them. They are not sent, and a node that has yet to train its own copies is not asked to
        evaluate.
        """
        number = max(server_round, self._rounds_done)
        arrays = self._model.map.without(arrays, self._model.personal)
        messages = list(super().configure_evaluate(number, arrays, config, grid))
        if self._model.personal or has_client_models(self._algorithm):  # for `client_model`
            round = self._new_round(number, ConfigRecord())
            for message in messages:
                self._registry.register([node := message.metadata.dst_node_id])
                records = round.instructions(node, self.arrayrecord_key).records(
                    self.configrecord_key, config
                )
                message.content = RecordDict({**message.content, **records})
        if self._model.personal:
            return [m for m in messages if self._registry.nodes[m.metadata.dst_node_id].last_used]
        return messages

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Combines the metrics of the replies that have no error and at least one example."""
        number, used = max(server_round, self._rounds_done), []
        for reply in first_of_each(replies):
            try:
                require_examples(examples_in(reply, self.weighted_by_key))
                used.append(reply.content)
            except RecordError as fault:
                log_left_out(number, None if self._ledger else sender(reply), fault)
        return self._metrics(self.evaluate_metrics_aggr_fn, used)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model, the algorithm's state and the round count to one safetensors file.

        The file is replaced atomically, and nothing is pickled. It does not hold what the nodes
        remember, which is in their `Context.state`.

        Under `privacy`, the file holds nothing that ε does not cover. A round that is repeated
        after a crash spends privacy again. To account for that, the count of rounds is kept in a
        ".spent" file in the same folder, and the run cannot continue without that file. Save once
        before round 1, which happens if you save from Flower's `evaluate_fn`.

        Args:
            path: The checkpoint is written to this file.

        Raises:
            InputError: Under `privacy`, if `path` belongs to another run that has spent some ε,
                even if that run's checkpoint is missing.

        Examples:
            >>> import torch, fewsync.flower
            >>> model = torch.nn.Linear(4, 3)
            >>> fewsync.flower.Strategy(fewsync.FedAdam(), model).save("server.safetensors")
            >>> resumed = fewsync.flower.Strategy(fewsync.FedAdam(), model)
            >>> list(resumed.load("server.safetensors"))
            ['weight', 'bias']
        """
        tensors, fields = self._model.checkpoint()
        nodes = {node_id: asdict(node) for node_id, node in self._registry.nodes.items()}
        fields |= {"rounds": self._rounds_done, "nodes": nodes}
        if self._ledger is not None:  # The registry and the pool would tell who was sampled.
            fields |= {"nodes": {}, "privacy": self._ledger.checkpoint(Path(path))}
        elif self._pool is not None:
            fields["pool"] = self._pool.checkpoint()
        save_checkpoint(Path(path), tensors, fields | {"identity": self._identity})

    def load(self, path: str | os.PathLike[str]) -> ArrayRecord:
        """Resumes from a checkpoint that `save` wrote.

        The server resumes bit for bit, and `lr_decay` and ``config["server-round"]`` continue from
        the saved round. A node loses its memory when its SuperNode restarts, or in a new
        ``flwr run``. The effect depends on the algorithm:

        - DiLoCo, DES-LOC and ``state="keep"``: the workers' optimizer state warms up again.
        - SparseLoCo: likewise, and what was not yet sent is lost.
        - Ditto, MOON and `personal`: the node's own model starts again from the server's.
        - SCAFFOLD and FedDyn: the server's state starts afresh too, so the result is not biased.

        Args:
            path: The checkpoint is read from this file.

        Returns:
            The `initial_arrays` to give to `start`.

        Raises:
            InputError: If the file is from another algorithm, model or setting of the strategy.
        """
        tensors, fields = load_checkpoint(Path(path))
        if "nodes" not in fields:
            raise InputError(f"{path} was not saved by a Flower strategy.")
        fields = migration.checkpoint_fields(fields)
        unset = dict.fromkeys(("privacy", "aggregator", "personal"))
        check_same(unset | fields["identity"], self._identity, path)
        if self._ledger is not None:
            self._ledger.resume(fields["privacy"], Path(path))
            self._registry.lacks_history = True
        self._model.resume(tensors, fields)
        self._round, self._rounds_done = None, fields["rounds"]
        self._has_trained = self._model.server.steps > 0
        self._registry.nodes = {int(key): Node(**node) for key, node in fields["nodes"].items()}
        if self._pool is not None and self._ledger is not None:
            self._pool.restart("a private run keeps no record of which nodes have theirs")
        elif self._pool is not None:
            self._pool.resume(fields["pool"])
        server = self._model.server
        has_memory = self._pool is None and server.algorithm.init_memory(server.x)
        if self._model.personal or has_memory:
            logger.warning(
                "fewsync: %s keeps memory on the nodes, and a new Flower run starts without it. "
                "Only the server's state was resumed.",
                "personal" if self._model.personal else type(self._algorithm).__name__,
            )
        return self._model.arrays.copy()

    def _metrics(
        self, function: MetricsFunction, contents: list[RecordDict]
    ) -> MetricRecord | None:
        if not contents or function is _no_metrics:
            return None
        return combine_metrics(function, contents, self.weighted_by_key)

    def _new_round(self, server_round: int, config: ConfigRecord) -> TrainingRound:
        # Apps written for Flower's own strategies give the rate in the config.
        lr = checked('config["lr"]', config.get("lr", self._algorithm.lr), NonNegative)
        if lr != self._algorithm.lr and self._algorithm.was_given("lr"):
            raise InputError(
                f"lr is {self._algorithm.lr} in the algorithm and {lr} in the config. Give it once."
            )
        number = max(server_round, self._rounds_done + 1)
        lr *= self._lr_decay ** (number - 1)
        return TrainingRound(
            self._model,
            self._registry,
            number,
            lr,
            self.weighted_by_key,
            self._ledger,
            self._aggregator,
            self._pool,
        )


def _no_metrics(contents: list[RecordDict], examples_key: str) -> MetricRecord:
    return MetricRecord()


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
    """Refuses layers that keep running statistics, unless those statistics are `personal`.

    Other buffers are checked in each round, where a reply that changes one is left out.
    """
    for prefix, layer in model.named_modules():
        if layer.training or not model.training:
            tracks = getattr(layer, "track_running_stats", False)
            for name, _ in layer.named_buffers(prefix, recurse=False) if tracks else ():
                if name not in personal:
                    raise leaking_buffer(name)
