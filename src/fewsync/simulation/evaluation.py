"""Loss, accuracy and the user's metrics on held-out data."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fewsync.core.errors import InputError
from fewsync.core.seeding import Purpose, derive, seed_globals
from fewsync.simulation.checks import sample_batch
from fewsync.simulation.engines.plan import Plan
from fewsync.simulation.engines.stacked_loss import IGNORED
from fewsync.simulation.examples import Examples, TensorExamples, moved
from fewsync.simulation.lanes import Lanes
from fewsync.simulation.options import Options
from fewsync.simulation.replica import Replica
from fewsync.simulation.state import Weights

_BATCH_BYTES = {"cpu": 16 << 20, "cuda": 1 << 30}
_LARGEST_BATCH = 2048


class _Scores(NamedTuple):
    loss: Tensor
    """Summed over the batch."""
    hits: Tensor | None
    """The right predictions, and the labels that count."""
    pair: tuple[Any, Any] | None


def _hits(output: Any, targets: Any) -> Tensor | None:
    """None unless this is classification, with the classes on axis 1 or on the last."""
    if not isinstance(targets, Tensor) or targets.is_floating_point():
        return None
    if isinstance(output, Mapping) and targets.dim() == 1:
        output = output.get("logits")
    if not isinstance(output, Tensor) or output.dim() != targets.dim() + 1:
        return None
    for axis in (1, output.dim() - 1):
        rest = output.shape[:axis] + output.shape[axis + 1 :]
        if output.shape[axis] > 1 and rest == targets.shape:
            return torch.stack([(output.argmax(axis) == targets).sum(), (targets != IGNORED).sum()])
    return None


class Evaluator:
    def __init__(
        self,
        new_replica: Callable[[int], Replica],
        splits: Mapping[str, Examples],
        options: Options,
        plan: Plan,
        lanes: Lanes,
        weights: Weights,
        activation_bytes: int,
    ) -> None:
        self._splits, self._options, self._lanes = splits, options, lanes
        self._replicas = [new_replica(lane) for lane in range(lanes.count if splits else 0)]
        if not splits:
            return
        room = min(_BATCH_BYTES[weights.x.device.type], options.memory_budget or 2**62)
        self._batch_size = max(1, min(room // max(1, activation_bytes), _LARGEST_BATCH))
        for replica in self._replicas:
            replica.module.eval()
        if plan.rewrites != "none":
            self._try_rewrites(new_replica, plan, weights)
        for name in options.metrics:
            if name in ("loss", "accuracy"):
                raise InputError(
                    f"A metric cannot be called {name!r}: the history has that already."
                )

    def _try_rewrites(self, new_replica: Callable[[int], Replica], plan: Plan, at: Weights) -> None:
        """The trial ran in training mode, and a model may take another path in this one."""
        plain = self._replicas[0]
        inputs = sample_batch(next(iter(self._splits.values())), 2, plain, self._options).pair()[0]
        rewritten = [new_replica(lane) for lane in range(self._lanes.count)]
        try:
            for replica in rewritten:
                replica.module.eval()
                plan.rewritten(replica)
            for replica in (plain, rewritten[0]):
                replica.bind(at.x)
            with torch.no_grad():
                torch.testing.assert_close(
                    rewritten[0](inputs), plain(inputs), rtol=1e-3, atol=1e-4
                )
        except Exception:
            return
        self._replicas = rewritten

    def __call__(self, weights: Weights, round_number: int) -> dict[str, float]:
        for replica in self._replicas:
            replica.bind(moved(weights.x, replica.device))
            replica.load_buffers({n: moved(b, replica.device) for n, b in weights.buffers.items()})
        seed = derive(self._options.seed, Purpose.EVALUATION, round_number)
        seed_globals(seed, weights.x.device)
        return {
            f"{split}_{name}": value
            for split, examples in self._splits.items()
            for name, value in self._summary(self._score(examples, seed), examples.size).items()
        }

    def _score(self, examples: Examples, seed: int) -> list[_Scores]:
        scores: dict[int, _Scores] = {}
        home = self._replicas[0].device

        def work(lane: int, start: int) -> None:
            replica, stop = self._replicas[lane], min(start + self._batch_size, examples.size)
            if isinstance(examples, TensorExamples):
                # Copies, because a model may change its input in place.
                batch = examples.whole.holding(
                    [x[start:stop].clone() for x in examples.whole.leaves]
                )
            else:
                batch = examples.take(torch.arange(start, stop), derive(seed, start))
            inputs, targets = batch.to(replica.device).pair()
            with torch.no_grad(), replica.precision():
                output = replica(inputs)
                loss = replica.loss(output, replica.widen(targets)).double() * (stop - start)
            pair = (output, targets) if self._options.metrics else None
            found = _Scores(loss, _hits(output, targets), pair)
            scores[start] = pytree.tree_map_only(Tensor, lambda x: moved(x, home), found)

        starts = range(0, examples.size, self._batch_size)
        self._lanes.run(work, starts, [1] * len(starts))
        return [scores[start] for start in starts]

    def _summary(self, scores: Sequence[_Scores], size: int) -> dict[str, float]:
        summary = {"loss": torch.stack([score.loss for score in scores]).sum().item() / size}
        if hits := [score.hits for score in scores if score.hits is not None]:
            right, counted = torch.stack(hits).sum(0).tolist()
            summary["accuracy"] = right / max(1, counted)
        if self._options.metrics:
            # Metrics see the whole set at once, since F1 and AUC are not means over batches.
            whole = pytree.tree_map(lambda *parts: torch.cat(parts), *(s.pair for s in scores))
            for name, metric in self._options.metrics.items():
                summary[name] = float(metric(*whole))
        return summary
