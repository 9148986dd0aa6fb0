"""Every driver behind one interface: it takes a `Federation`, and returns the final state dict.

A new driver is a function and a row of `DRIVERS`. A new contract is a test that takes `train`, and
names with ``@needs`` what a driver must be able to do.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fewsync
from fewsync.algorithms import Round
from tests.support import flat, make_clients, make_mlp

needs = pytest.mark.needs


@dataclass(frozen=True)
class Federation:
    """Two clients that take full-batch steps in every round."""

    algorithm: fewsync.Algorithm = field(default_factory=fewsync.FedAvg)
    make_model: Callable[[], nn.Module] = make_mlp
    clients: list = field(default_factory=lambda: make_clients([5, 11]))
    loss: Callable = F.cross_entropy
    rounds: int = 3
    steps: int = 3
    weighting: str = "uniform"
    lr_decay: float = 1.0
    compression: str | None = None


def simulate(job, request, engine):
    return fewsync.simulate(
        job.make_model(),
        job.clients,
        job.algorithm,
        rounds=job.rounds,
        local_steps=job.steps,
        batch_size=None,
        loss=job.loss,
        weighting=job.weighting,
        lr_decay=job.lr_decay,
        compression=job.compression,
        engine=engine,
        workers=1,
    ).model.state_dict()


def local_optimizer(job, request, inner=False):
    def work(rank):
        model, (inputs, targets) = job.make_model(), job.clients[rank]
        sgd = torch.optim.SGD(model.parameters(), lr=job.algorithm.lr) if inner else None
        facts = {"examples": len(targets), "full_loss": lambda: job.loss(model(inputs), targets)}
        options = {"compression": job.compression, "inner": sgd, "facts": facts}
        try:
            optimizer = fewsync.LocalOptimizer(
                model, job.algorithm, sync_every=job.steps, **options
            )
        except fewsync.InputError as refusal:
            return refusal

        def closure():
            optimizer.zero_grad()
            (loss := job.loss(model(inputs), targets)).backward()
            return loss

        for number in range(job.rounds):
            lr = optimizer.param_groups[0]["lr"] = job.algorithm.lr * job.lr_decay**number
            for _ in range(job.algorithm.step_limit(Round(number + 1, lr)) or job.steps):
                optimizer.step(closure)
        optimizer.finish()
        return model.state_dict()

    first, second = request.getfixturevalue("two_ranks")(work)
    if isinstance(first, Exception):
        raise first
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    return first


def flower(job, request, stock=False):
    pytest.importorskip("flwr")
    from fewsync.flower import from_record, to_record, train
    from tests.flower.support import Grid, reply_with, strategy_for

    def own_app(data, message, context):
        options = {"examples": len(data[1]), "local_steps": job.steps, "loss": job.loss}
        return train(message, context, job.algorithm, job.make_model(), [data], **options)

    def stock_app(data, message, context):
        model = job.make_model()
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        optimizer = torch.optim.SGD(model.parameters(), lr=message.content["config"]["lr"])
        for _ in range(job.steps):
            optimizer.zero_grad()
            job.loss(model(data[0]), data[1]).backward()
            optimizer.step()
        return reply_with(message, model.state_dict(), len(data[1]))

    model = job.make_model()
    grid = Grid([partial(stock_app if stock else own_app, data) for data in job.clients])
    strategy = strategy_for(job.algorithm, model, weighting=job.weighting, lr_decay=job.lr_decay)
    start = to_record(model.state_dict())
    return from_record(strategy.start(grid, start, job.rounds).arrays or start)


def study(job, request):
    from fewsync.studies.ensemble import Ensemble

    model = job.make_model()

    def gradient(y, data):
        nn.utils.vector_to_parameters(y.clone(), model.parameters())
        gradients = torch.autograd.grad(job.loss(model(data[0]), data[1]), model.parameters())
        return nn.utils.parameters_to_vector(gradients)

    def batch(models):
        return torch.stack(list(map(gradient, models, job.clients)))

    ensemble = Ensemble(job.algorithm, flat(model), workers=len(job.clients))
    for _ in range(job.rounds):
        ensemble.round([batch] * job.steps)
    nn.utils.vector_to_parameters(ensemble.x, model.parameters())
    return model.state_dict()


class Driver(NamedTuple):
    run: Callable
    can: set[str]


ABILITIES = {
    "own step": "Clients step as the algorithm says, and not with an SGD of their own.",
    "foreign step": "Clients step with an SGD of their own.",
    "memory": "Clients remember earlier rounds, and obey a limit on their steps.",
    "module": "It trains a module, and not a vector.",
    "new buffers": "A forward pass may make or resize a buffer.",
    "finite check": "It leaves out what is not finite.",
    "weighting": "Clients may count by their examples.",
    "lr_decay": "The rate may change between rounds.",
    "clients": "It tells clients apart, and can hand the server each one's upload.",
    "compression": "Uploads may be compressed.",
}
_ALL = set(ABILITIES) - {"foreign step"}
_TRACED = _ALL - {"new buffers"}
_FOREIGN = set(ABILITIES) - {"own step"}

DRIVERS = {
    "simulate-loop": Driver(partial(simulate, engine="loop"), _ALL),
    "simulate-auto": Driver(partial(simulate, engine="auto"), _ALL),
    "simulate-batched": Driver(partial(simulate, engine="batched"), _TRACED),
    "simulate-compiled": Driver(partial(simulate, engine="compiled"), _TRACED),
    "optimizer": Driver(local_optimizer, _ALL - {"weighting"}),
    "optimizer-inner": Driver(partial(local_optimizer, inner=True), _FOREIGN - {"weighting"}),
    "flower": Driver(flower, _ALL - {"compression"}),
    "flower-stock": Driver(
        partial(flower, stock=True), _FOREIGN - {"compression", "memory", "new buffers"}
    ),
    "study": Driver(study, {"own step"}),
}
