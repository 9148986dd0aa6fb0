"""pfl's federated averaging, on one rank."""

import dataclasses
import functools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset
from pfl.data.dataset import Dataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from torch import distributed

from benchmarks.speed.runners import torch_setup
from benchmarks.speed.runners.job import Clock, Job


class AveragingWithoutEvaluation(FederatedAveraging):
    """Whatever its evaluation frequency, pfl would evaluate every client twice in round 1."""

    def get_next_central_contexts(self, *args: Any, **kwargs: Any) -> tuple[Any, Any, Metrics]:
        contexts, model, metrics = super().get_next_central_contexts(*args, **kwargs)
        if contexts is not None:
            contexts = tuple(dataclasses.replace(each, do_evaluation=False) for each in contexts)
        return contexts, model, metrics


class TickEachRound(TrainingProcessCallback):
    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    def after_central_iteration(self, *args: Any, **kwargs: Any) -> tuple[bool, Metrics]:
        self._clock.tick()
        return False, Metrics()


def federated_dataset(job: Job) -> FederatedDataset:
    clients = torch_setup.load_clients(job, shared=distributed.is_initialized())
    # Given the sizes, pfl balances each cohort among its ranks.
    sizes = {user: len(targets) for user, (_, targets) in enumerate(clients)}
    return FederatedDataset(
        lambda user: Dataset(clients[user], user_id=user),
        get_user_sampler("random", list(sizes)),
        user_id_to_weight=sizes if job.workload.size_sigma else None,
    )


def run(job: Job) -> None:
    workload = job.workload
    np.random.seed(0)  # the ranks must draw the same cohorts
    module = torch_setup.initial_model(job)
    module.loss = lambda inputs, targets: F.cross_entropy(module(inputs), targets)
    module.metrics = lambda inputs, targets: {}  # required, but never called
    clock = torch_setup.start_clock(job)
    AveragingWithoutEvaluation().run(
        algorithm_params=NNAlgorithmParams(
            central_num_iterations=workload.rounds,
            evaluation_frequency=workload.rounds,
            train_cohort_size=workload.cohort,
            val_cohort_size=0,
        ),
        backend=SimulatedBackend(federated_dataset(job), None, [WeightByDatapoints()]),
        model=PyTorchModel(
            module,
            local_optimizer_create=functools.partial(torch_setup.local_optimizer, job),
            central_optimizer=torch.optim.SGD(module.parameters(), lr=1.0),
        ),
        model_train_params=NNTrainHyperParams(
            local_num_epochs=workload.epochs,
            local_learning_rate=workload.lr,
            local_batch_size=workload.batch_size,
        ),
        callbacks=[TickEachRound(clock)],
        send_metrics_to_platform=False,
    )
    if not distributed.is_initialized() or distributed.get_rank() == 0:
        clock.report(torch_setup.score(job, module), "pfl", "torch")
    if distributed.is_initialized():
        distributed.barrier()
        distributed.destroy_process_group()
