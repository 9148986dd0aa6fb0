"""Evaluates a model on held-out data."""

from collections.abc import Mapping
from contextlib import nullcontext
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewsync.adapters.batch import Batch, moved
from fewsync.adapters.examples import Examples, TensorExamples
from fewsync.adapters.replica import Replica, Template
from fewsync.core.seeding import Purpose, derive, seed_globals
from fewsync.core.torch_internals import pytree
from fewsync.engines.channels_last import channels_last, gains_from_channels_last
from fewsync.engines.compiled.layers import CompiledLayers
from fewsync.engines.engine import Engine
from fewsync.engines.threads import Threads
from fewsync.engines.trace import Unsupported
from fewsync.simulation.options import Options
from fewsync.simulation.scores import (
    LossWatch,
    ScoredBatch,
    joined,
    mean_scores,
    metric_scores,
    part_of,
    tensors_only,
)
from fewsync.simulation.state import Weights

_BATCH_BYTES = {"cpu": 16 << 20, "cuda": 1 << 30}
_MAX_BATCH, _BYTES_PER_WEIGHT_BYTE = 2048, 4
# Within these limits the loss is taken of a whole set at once, so it need not be a mean.
_WHOLE_ROWS, _WHOLE_BYTES = 1 << 15, 256 << 20


class _Way(NamedTuple):
    """A way to run the model for evaluation."""

    reorders: bool
    """Whether convolutions may run channels-last, which some models cannot."""
    differentiates: bool
    """Whether autograd is on, for a model or a loss that takes a gradient itself."""


_WAYS = _Way(True, False), _Way(False, False), _Way(False, True)


class Evaluator:
    """Scores given weights on each held-out set, under keys such as `test_loss`."""

    def __init__(self, splits: Mapping[str, Examples], options: Options, threads: Threads) -> None:
        self._splits, self._options, self._threads = splits, options, threads
        self._template: Template | None = None
        self._replicas: list[Replica] = []
        self._ways = list(_WAYS)
        """The ways to run the model that have not failed, with the quickest first."""

    def __call__(self, engine: Engine, weights: Weights, round_number: int) -> dict[str, Any]:
        if not self._splits:
            return {}
        job, template = engine.job, engine.job.template
        is_outdated = template is not self._template or len(self._replicas) < self._threads.count
        if is_outdated or template.is_stateful:
            devices = map(job.device, range(self._threads.count))
            self._replicas = [Replica(template, device, training=False) for device in devices]
            self._template = template
        # Each batch reads all the weights and reorders the filters, so a large model gets larger
        # batches.
        room = max(_BATCH_BYTES[weights.x.device.type], _BYTES_PER_WEIGHT_BYTE * weights.x.nbytes)
        room = min(room, self._options.memory_budget or 2**62)
        self._batch_size = max(3, min(room // max(1, template.activation_bytes), _MAX_BATCH))
        self._may_reorder = (
            engine.name != "loop"
            and weights.x.is_cpu
            and gains_from_channels_last(template, self._batch_size)
        )
        self._is_compiled = engine.name == "compiled"
        seed = derive(self._options.seed, Purpose.EVALUATION, round_number)
        return {
            f"{split}_{name}": value
            for split, examples in self._splits.items()
            for name, value in self._by_any_way(examples, weights, seed).items()
        }

    def _by_any_way(self, examples: Examples, weights: Weights, seed: int) -> dict[str, Any]:
        """Scores `examples` in the first way that the model accepts, and keeps to that way."""
        while True:
            seed_globals(seed, weights.x.device)
            for replica in self._replicas:
                replica.load(*weights)
            try:
                return self._scores(examples, seed)
            except (Unsupported, RuntimeError):
                if len(self._ways) == 1:
                    raise
                del self._ways[0]

    def _scores(self, examples: Examples, seed: int) -> dict[str, Any]:
        is_graph = isinstance(examples, TensorExamples) and examples.is_one_graph
        count = 1 if is_graph else -(-examples.size // self._batch_size)
        # Make the batches nearly equal, since `squeeze` would drop the axis of a batch of one.
        spans = list(pairwise(examples.size * n // count for n in range(count + 1)))
        found: dict[int, tuple[ScoredBatch, Batch]] = {}
        home = self._replicas[0]

        def work(thread: int, span: tuple[int, int]) -> None:
            replica, rows = self._replicas[thread], span[1] - span[0]
            batch = examples.take(torch.arange(*span), derive(seed, span[0])).to(replica.device)
            part = self._part(replica, batch, rows, examples.size)
            part = pytree.tree_map_only(Tensor, lambda x: moved(x.detach(), home.device), part)
            found[span[0]] = part, batch.map(lambda tensor: tensor.new_empty(0))

        self._threads.run(work, spans, [1] * count)
        parts = [found[start][0] for start, _ in spans]
        scores = mean_scores(parts)
        with torch.no_grad(), home.acting():
            if count > 1 and (loss := self._whole_loss(parts, found[0][1])) is not None:
                scores["loss"] = loss
            if self._options.metrics:
                scores |= metric_scores(self._options.metrics, parts)
        return scores

    def _part(self, replica: Replica, batch: Batch, rows: int, size: int) -> ScoredBatch:
        watch = LossWatch()
        way = self._ways[0]
        layout = (
            channels_last(nullcontext()) if way.reorders and self._may_reorder else nullcontext()
        )
        products = CompiledLayers() if self._is_compiled else nullcontext()
        with (
            torch.set_grad_enabled(way.differentiates),
            replica.acting(),
            products,
            layout,
            watch,
        ):
            output, loss = replica.forward(batch)
        targets = replica.widened(batch).pair()[1]
        part = part_of(rows, size, output, targets, loss, watch)
        pair = tensors_only(output), targets
        nbytes = sum(x.nbytes for x in pytree.tree_leaves(pair) if isinstance(x, Tensor))
        if self._options.metrics or (size <= _WHOLE_ROWS and nbytes * size <= _WHOLE_BYTES * rows):
            return part._replace(output=pair[0], targets=pair[1])
        return part

    def _whole_loss(self, parts: list[ScoredBatch], form: Batch) -> float | None:
        """Returns the loss of the whole set in one call, or None to use the mean over batches."""
        replica = self._replicas[0]
        template, call = replica.template, replica.template.objective.call_for(form)
        is_kept = all(part.output is not None for part in parts)
        # A loss that reads what the last forward pass left behind belongs with that batch.
        if not is_kept or call.loss == "own" or template.is_stateful:
            return None
        if sum(part.rows for part in parts) > _WHOLE_ROWS or not (whole := joined(parts, False)):
            return None
        try:
            with replica.precision():
                return template.objective.loss_of(call, replica.module, replica.loss, *whole).item()
        except (RuntimeError, ValueError):  # The loss may assume a batch size.
            return None
