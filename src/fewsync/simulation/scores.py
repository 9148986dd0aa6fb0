"""Combines the outputs of batches into a whole set's scores, which must not depend on batching."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fewsync.adapters.batch import IGNORED
from fewsync.adapters.labels import Classification, LabelWatch
from fewsync.adapters.objective import logits_of
from fewsync.core.errors import InputError
from fewsync.core.torch_internals import pytree
from fewsync.simulation.options import Metric

_ELEMENTWISE = {
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss),
    *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits),
}
_SUM = object()


class ScoredBatch(NamedTuple):
    """The results of evaluating one batch."""

    rows: int
    loss: Tensor
    weight: Tensor
    """The denominator of the mean loss, such as the number of rows or of labels not ignored."""
    hits: Tensor | None
    """The number of correct predictions, and the number of labels that are not ignored."""
    output: Any = None
    targets: Any = None


class LossWatch(LabelWatch):
    """A `LabelWatch` that also records sums and means, to learn what a masked loss divides by."""

    def __init__(self) -> None:
        super().__init__()
        self._scalars: dict[Tensor, Any] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, Tensor) and not result.dim() and args:
            name, reduction = getattr(func, "__name__", ""), (kwargs or {}).get("reduction")
            if "sum" in (name, reduction):
                self._scalars[result] = _SUM
            elif name == "mean" or (reduction == "mean" and func in _ELEMENTWISE):
                self._scalars[result] = args[0].numel()
            elif name in ("div", "__truediv__") and len(args) == 2 and self.is_sum(args[0]):
                self._scalars[result] = args[1]
        return result

    def is_sum(self, loss: Tensor) -> bool:
        return self._scalars.get(loss) is _SUM

    def denominator(self, loss: Tensor) -> Tensor | float | None:
        return None if self.is_sum(loss) else self._scalars.get(loss)


def part_of(
    rows: int, size: int, output: Any, targets: Any, loss: Tensor, seen: LossWatch
) -> ScoredBatch:
    """Returns the scores of a batch that holds `rows` of a set's `size` examples."""
    hard = [call for call in seen.calls if not call.labels.is_floating_point()]
    count = seen.denominator(loss)
    if seen.is_sum(loss):
        loss = loss * (size / rows)
    elif count is None and len(hard) == 1 and hard[0].reduction == "mean":
        count = hard[0].denominator()
    weight = torch.as_tensor(rows if count is None else count).to(loss.device, torch.float64)
    return ScoredBatch(rows, loss.double(), weight, _hits(logits_of(output), targets, hard))


def _hits(scores: Any, targets: Any, calls: Sequence[Classification]) -> Tensor | None:
    """Returns the counts of correct and of scored labels, or None if this is not classification."""
    ignored = next((call.ignored for call in calls if call.is_on(targets)), IGNORED)
    is_hard = isinstance(targets, Tensor) and not targets.is_floating_point()
    axes = []
    if is_hard and isinstance(scores, Tensor) and scores.dim() == targets.dim() + 1:
        rests = {a: scores.shape[:a] + scores.shape[a + 1 :] for a in (1, scores.dim() - 1)}
        axes = [axis for axis, rest in rests.items() if rest == targets.shape]
    if len(calls) == 1 and not (axes and targets.dim() == 1):
        # Prefer what the loss was given, since a language model may shift its labels by one.
        scores, targets, _, ignored, _ = calls[0]
        axes = [min(1, scores.dim() - 1)]
    if not axes or scores.shape[axes[0]] == 1:
        return None
    counted = targets != ignored
    return torch.stack([(counted & (scores.argmax(axes[0]) == targets)).sum(), counted.sum()])


def mean_scores(parts: Sequence[ScoredBatch]) -> dict[str, Any]:
    """Returns the loss over all the batches, and the accuracy if the task is classification."""
    losses, weights = (torch.stack(column) for column in zip(*(p[1:3] for p in parts), strict=True))
    scores = {"loss": ((losses * weights)[weights > 0].sum() / weights.sum()).item()}
    if hits := [part.hits for part in parts if part.hits is not None]:
        right, counted = torch.stack(hits).sum(0).tolist()
        scores["accuracy"] = right / counted if counted else math.nan
    return scores


def tensors_only(output: Any) -> Any:
    """Returns `output` with None for parts that cannot be joined, like a language model's cache."""

    def kept(leaf: Any) -> Any:
        return leaf.contiguous() if isinstance(leaf, Tensor) else None

    is_opaque = pytree.tree_structure(output).is_leaf() and not isinstance(output, Tensor)
    return output if is_opaque else pytree.tree_map(kept, output)


def joined(parts: Sequence[ScoredBatch], pads: bool) -> tuple[Any, Any] | None:
    """Returns the outputs and targets of the whole set, or None if the batches cannot be joined.

    With `pads`, sequences are padded to one length: outputs with 0, and targets with the ignored
    label.
    """
    if len(parts) == 1:
        return parts[0].output, parts[0].targets
    rows = [part.rows for part in parts]

    def join(pieces: Sequence[Any], fill: int) -> Any:
        if pieces[0] is None:
            return None
        if not pieces[0].dim():
            return sum(piece * n for piece, n in zip(pieces, rows, strict=True)) / sum(rows)
        if pads:
            most = [max(sizes) for sizes in zip(*(piece.shape for piece in pieces), strict=True)]
            pieces = [F.pad(piece, _gaps(piece, most), value=fill) for piece in pieces]
        elif list(map(len, pieces)) != rows:
            raise ValueError("these are not a row an example")
        return torch.cat(list(pieces))

    try:
        outputs = pytree.tree_map(lambda *each: join(each, 0), *(p.output for p in parts))
        return outputs, pytree.tree_map(lambda *e: join(e, IGNORED), *(p.targets for p in parts))
    except (ValueError, RuntimeError, AttributeError):
        return None


def _gaps(piece: Tensor, sizes: Sequence[int]) -> list[int]:
    return [
        n for axis in range(piece.dim() - 1, 0, -1) for n in (0, sizes[axis] - piece.shape[axis])
    ]


def metric_scores(metrics: Mapping[str, Metric], parts: Sequence[ScoredBatch]) -> dict[str, Any]:
    """Computes each metric on the whole set, since F1 and AUC are not means over batches."""
    if (whole := joined(parts, pads=True)) is None:
        raise InputError(
            "Metrics need the model's outputs for a whole set, and those of its batches do not "
            "join. Return tensors, or tuples or dicts of them, with a row for each example."
        )
    scores = {}
    for name, metric in metrics.items():
        value = metric(*whole)
        try:
            numbers = torch.as_tensor(value, dtype=torch.float64)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"The metric {name!r} must return a number, or a list of them, not "
                f"{type(value).__name__}."
            ) from error
        scores[name] = numbers.item() if numbers.numel() == 1 else numbers.tolist()
    return scores
