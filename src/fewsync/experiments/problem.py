"""The clients, held-out data and initial model that a configuration describes."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from fewsync import data
from fewsync.core.errors import InputError
from fewsync.core.seeding import Purpose, derive, generator, preserved_generators, seed_globals
from fewsync.experiments.config import RunConfig
from fewsync.experiments.user_code import find_model
from fewsync.simulation.examples import CPU

Pair = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Problem:
    model_name: str
    model: nn.Module
    clients: list[Pair]
    validation: Pair | None
    test: Pair


def build_problem(config: RunConfig) -> Problem:
    """None of it depends on the algorithm, so runs that share a seed start alike."""
    splits = data.load(config.dataset, config.data)
    inputs, targets = splits.train
    model_name = config.model or data.DATASETS[config.dataset].model
    with preserved_generators():
        seed_globals(derive(config.seed, Purpose.WEIGHTS), CPU)
        model = find_model(model_name, inputs.shape[1:], splits.classes)

    shuffled = generator(config.seed, Purpose.VALIDATION).permutation(len(targets))
    held, kept = np.split(shuffled, [round(config.validation_share * len(targets))])
    if config.patience is not None and not len(held):
        raise InputError("patience needs a validation set: set validation_share, such as 0.1.")
    kept.sort()
    parts = [kept[part] for part in _partition(config, targets[kept])]
    validation = (inputs[held], targets[held]) if len(held) else None
    return Problem(model_name, model, data.split(splits.train, parts), validation, splits.test)


def _partition(config: RunConfig, labels: Tensor) -> list[np.ndarray]:
    if config.partition == "dirichlet":
        return data.dirichlet(labels, config.clients, config.dirichlet_alpha, seed=config.seed)
    if config.partition == "shards":
        return data.shards(labels, config.clients, config.shards_per_client, seed=config.seed)
    return data.iid(labels, config.clients, seed=config.seed)
