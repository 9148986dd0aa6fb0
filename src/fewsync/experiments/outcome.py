"""Works out how a run ended for each of its clients, which the reports show."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewsync.adapters.batch import Batch
from fewsync.adapters.objective import Objective
from fewsync.adapters.replica import Replica, Template
from fewsync.runs.descriptions import ClientOutcome, Outcome
from fewsync.simulation.checks import checked_device
from fewsync.simulation.result import Result

_BATCH = 128
_MAX_LISTED = 100
_TOLERANCE = 0.02
"""How far the examples' mean loss may be from the run's test loss, which allows for bfloat16."""


class Roster(NamedTuple):
    """What is known about a run's data besides its tensors."""

    class_names: Sequence[str] = ()
    """The name of each class. There are none unless the targets are known to be classes."""
    client_names: Sequence[str] | None = None
    test_owners: np.ndarray | None = None
    """The client that each test example belongs to, if the data says."""

    @classmethod
    def guessed(
        cls, model: nn.Module, clients: Sequence[Any], options: Mapping[str, Any]
    ) -> "Roster":
        """Names the classes by number, if the data is plain tensors with one label an example."""
        sets: list[Any] = [*clients, options.get("test")] if _are_pairs(clients) else []
        if not _are_pairs(sets) or options.get("loss", F.cross_entropy) is not F.cross_entropy:
            return cls()
        dtypes = {each.dtype for each in model.parameters()} | {x.dtype for x, _ in sets}
        is_labelled = all(y.dim() == 1 and y.dtype == torch.int64 for _, y in sets)
        if not is_labelled or sum(dtype.is_floating_point for dtype in dtypes) > 1:
            return cls()
        labels = torch.cat([y.cpu() for _, y in sets])
        if options.get("collate_fn") or not len(labels) or labels.min() < 0:
            return cls()
        return cls([str(label) for label in range(int(labels.max()) + 1)])


def _are_pairs(sets: Any) -> bool:
    def is_pair(data: Any) -> bool:
        return isinstance(data, tuple) and len(data) == 2 and all(map(torch.is_tensor, data))

    return isinstance(sets, list | tuple) and len(sets) > 0 and all(map(is_pair, sets))


def outcome_of(
    clients: Sequence[Any],
    options: Mapping[str, Any],
    roster: Roster,
    result: Result,
    failure: str | None,
) -> Outcome:
    """Returns a run's `Outcome`. `failure` is the error's message if the run diverged.

    The clients are listed only if they are plain tensors, and only if the run has a test set.
    """
    outcome = Outcome(
        rounds=options["rounds"],
        diverged=failure is not None,
        message=failure,
        class_names=list(roster.class_names),
    )
    if options.get("test") is None or not _are_pairs(clients):
        return outcome
    classes = len(roster.class_names)
    labels = [targets.flatten().cpu().numpy() for _, targets in clients] if classes else []
    with np.errstate(invalid="ignore"):  # A client with nothing to test on gets NaN.
        outcome.client_measure, means = _client_scores(
            len(clients), labels, options, roster, result
        )
    outcome.clients = [
        ClientOutcome(
            name=roster.client_names[client] if roster.client_names else str(client),
            examples=len(clients[client][1]) if clients[client][1].dim() else 1,
            classes=_mix(labels[client], classes) if classes else None,
            loss=loss if math.isfinite(loss) else None,
            accuracy=accuracy if math.isfinite(accuracy) else None,
        )
        for client, (loss, accuracy) in enumerate(means.tolist())
    ]
    return outcome


def _client_scores(
    count: int, labels: list[np.ndarray], options: Mapping[str, Any], roster: Roster, result: Result
) -> tuple[str | None, np.ndarray]:
    """Returns how the clients were scored, and ``[clients, 2]``: each one's loss and accuracy."""
    if own := result.client_scores:
        rows = [[scores.get(key, np.nan) for key in ("loss", "accuracy")] for scores in own]
        return "own test examples", np.array(rows)
    classes, owners = len(roster.class_names), roster.test_owners
    can_score = owners is not None or (classes and options["test"][1].dim() == 1)
    if not can_score or (scores := _example_scores(options, result, classes)) is None:
        return None, np.full((count, 2), np.nan)
    if owners is not None:
        return "own test examples", _means(scores, owners, count)
    tested_labels = options["test"][1].cpu().numpy()
    by_class = _means(scores, tested_labels, classes)
    is_tested = np.bincount(tested_labels, minlength=classes) > 0
    tested = [own_labels[is_tested[own_labels]] for own_labels in labels]
    means = np.stack([by_class[each].sum(0) / len(each) for each in tested])
    return "test set weighted by class mix", means


def _mix(labels: np.ndarray, classes: int) -> list[int] | dict[int, int]:
    if classes <= _MAX_LISTED:
        return list(np.bincount(labels, minlength=classes).tolist())
    held, counts = np.unique(labels, return_counts=True)
    return dict(zip(held.tolist(), counts.tolist(), strict=True))


def _means(scores: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    sums = np.stack([np.bincount(groups, column, count) for column in scores.T], axis=1)
    return sums / np.bincount(groups, minlength=count)[:, None]


@torch.no_grad()
def _example_scores(options: Mapping[str, Any], result: Result, classes: int) -> np.ndarray | None:
    """Returns ``[test examples, 2]``: each example's loss, and whether its class was predicted.

    Returns None unless these add up to the run's own test loss. They would not for a model that
    computes its own loss, for example.
    """
    loss: Any = F.cross_entropy if classes else F.mse_loss
    device = checked_device(options.get("device") or next(result.model.parameters()).device)
    template = Template(result.model, loss, Objective(loss), options.get("autocast", False))
    replica, parts = Replica(template, device, training=False), []
    for inputs, targets in zip(*(part.split(_BATCH) for part in options["test"]), strict=True):
        batch = Batch.of(inputs, targets).map(lambda x: x.to(device, copy=True))
        outputs, targets = replica.forward(batch)[0], targets.cpu()
        if not isinstance(outputs, Tensor) or outputs.dim() != targets.dim() + bool(classes):
            return None
        outputs = outputs.cpu().double()
        losses = loss(outputs, targets if classes else targets.double(), reduction="none")
        hits = (outputs.argmax(1) == targets).double() if classes else losses * math.nan
        parts.append(torch.stack([x.reshape(len(x), -1).mean(1) for x in (losses, hits)], 1))
    scores = torch.cat(parts).numpy()
    recorded = result.history[result.round - 1].get("test_loss", math.nan)
    return None if abs(scores[:, 0].mean() - recorded) > _TOLERANCE * (1 + recorded) else scores
