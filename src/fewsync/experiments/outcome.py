"""How a run ended, and how well its model serves each client."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from fewsync.adapters.batch import Batch
from fewsync.adapters.objective import Objective
from fewsync.adapters.replica import Replica, Template
from fewsync.experiments.problem import Problem
from fewsync.runs.descriptions import ClientOutcome, Outcome
from fewsync.simulation.checks import checked_device
from fewsync.simulation.result import Result

_BATCH = 128
_MAX_LISTED = 100


def outcome_of(problem: Problem, result: Result, failure: str | None) -> Outcome:
    """Returns a run's `Outcome`. `failure` is the error's message if the run diverged."""
    splits = problem.splits
    measure, clients = _clients(problem, result) if problem.config.evaluate_test else (None, [])
    return Outcome(
        rounds=problem.config.rounds,
        diverged=failure is not None,
        message=failure,
        class_names=[str(name) for name in splits.class_names or range(splits.classes or 0)],
        client_measure=measure,
        clients=clients,
    )


def _clients(problem: Problem, result: Result) -> tuple[str | None, list[ClientOutcome]]:
    splits, count, model = problem.splits, len(problem.clients), result.model
    owners = splits.owners if problem.config.partition == "natural" else None
    labels = [targets.flatten().numpy() for _, targets in problem.clients]

    measure, means = None, np.full((count, 2), np.nan)
    with np.errstate(invalid="ignore"):  # A client with nothing to test on gets NaN.
        if scores := result.client_scores:
            measure = "own test examples"
            means = np.array([[s.get(key, np.nan) for key in ("loss", "accuracy")] for s in scores])
        elif owners is not None:
            measure, means = (
                "own test examples",
                _means(_scores(problem, model), owners.test, count),
            )
        elif splits.classes is not None and splits.test[1].dim() == 1:
            measure, classes = "test set weighted by class mix", splits.test[1].numpy()
            by_class = _means(_scores(problem, model), classes, splits.classes)
            is_tested = np.bincount(classes, minlength=splits.classes) > 0
            tested = [own[is_tested[own]] for own in labels]
            means = np.stack([by_class[own].sum(0) / len(own) for own in tested])
    return measure, [
        ClientOutcome(
            name=owners.names[client] if owners else str(client),
            examples=len(problem.clients[client][1]),
            classes=None if splits.classes is None else _mix(labels[client], splits.classes),
            loss=loss if math.isfinite(loss) else None,
            accuracy=accuracy if math.isfinite(accuracy) else None,
        )
        for client, (loss, accuracy) in enumerate(means.tolist())
    ]


def _mix(labels: np.ndarray, classes: int) -> list[int] | dict[int, int]:
    if classes <= _MAX_LISTED:
        return list(np.bincount(labels, minlength=classes).tolist())
    held, counts = np.unique(labels, return_counts=True)
    return dict(zip(held.tolist(), counts.tolist(), strict=True))


def _means(scores: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    sums = np.stack([np.bincount(groups, column, count) for column in scores.T], axis=1)
    return sums / np.bincount(groups, minlength=count)[:, None]


@torch.no_grad()
def _scores(problem: Problem, model: nn.Module) -> np.ndarray:
    """Returns ``[test examples, 2]``: each example's loss, and whether its class was predicted."""
    device = checked_device(problem.config.device)
    template = Template(model, problem.loss, Objective(problem.loss), problem.config.autocast)
    replica = Replica(template, device, training=False)
    scores = []
    for inputs, targets in zip(*(part.split(_BATCH) for part in problem.test), strict=True):
        batch = Batch.of(inputs, targets).map(lambda x: x.to(device, copy=True))
        outputs = replica.forward(batch)[0].cpu().double()
        if problem.splits.classes is None:
            losses = (outputs - targets).square()
            hits = torch.full_like(losses, math.nan)
        else:
            losses = F.cross_entropy(outputs, targets, reduction="none")
            hits = (outputs.argmax(1) == targets).double()
        scores.append(torch.stack([x.reshape(len(x), -1).mean(1) for x in (losses, hits)], 1))
    return torch.cat(scores).numpy()
