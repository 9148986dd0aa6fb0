"""A method that works by layer gives the numbers of a plain loop, whoever drives it."""

import copy
from dataclasses import dataclass
from functools import partial

import torch

import fewsync
from tests.contracts.drivers import Federation, needs, simulate
from tests.contracts.reference import assert_same
from tests.support import make_mlp


@dataclass(frozen=True, kw_only=True)
class ByLayer(fewsync.Algorithm):
    """Scales each row of a matrix's gradient, and keeps and sends tensors named by parameter."""

    needs_layout = True

    def init_server(self, x):
        return {f"mean/{name}": torch.zeros_like(v) for name, v in self.layout.views(x).items()}

    def init_memory(self, x):
        return {f"last/{name}": torch.zeros_like(v) for name, v in self.layout.views(x).items()}

    def broadcast(self, state, round):
        return {f"mean/{name}": state[f"mean/{name}"] for name in round.layout.names}

    def step(self, worker, gradient):
        layout = worker.round.layout
        weights = layout.views(worker.y)
        for name, g in layout.views(gradient(worker.y)).items():
            if name in layout.matrices:
                g = g / (1 + g.norm(dim=-1, keepdim=True))
            drift = worker.received[f"mean/{name}"] - worker.memory[f"last/{name}"]
            weights[name] += 0.1 * drift - worker.round.lr * g

    def finish(self, worker):
        changes = worker.round.layout.views(worker.y - worker.x)
        worker.memory |= {f"last/{name}": change.clone() for name, change in changes.items()}
        return changes

    def apply(self, x, state, mean, round):
        for name, weight in round.layout.views(x).items():
            weight += mean[name]
            state[f"mean/{name}"] = mean[name]


def plain_loop(job):
    model = job.make_model()
    mean = [torch.zeros_like(p) for p in model.parameters()]
    changes = [mean] * len(job.clients)
    for _ in range(job.rounds):
        for i, (inputs, targets) in enumerate(job.clients):
            local = copy.deepcopy(model)
            for _ in range(job.steps):
                local.zero_grad()
                job.loss(local(inputs), targets).backward()
                for p, ours, last in zip(local.parameters(), mean, changes[i], strict=True):
                    g = p.grad / (1 + p.grad.norm(dim=1, keepdim=True)) if p.dim() == 2 else p.grad
                    p.data += 0.1 * (ours - last) - 0.1 * g
            pairs = zip(local.parameters(), model.parameters(), strict=True)
            changes[i] = [after.data - before.data for after, before in pairs]
        mean = [sum(column) / len(column) for column in zip(*changes, strict=True)]
        for p, change in zip(model.parameters(), mean, strict=True):
            p.data += change
    return model.state_dict()


@needs("own step", "memory", "module")
def test_a_method_that_works_by_layer(train):
    job = Federation(ByLayer())
    assert_same(train(job), plain_loop(job))


@needs("own step", "memory", "compression")
def test_uploads_in_the_shape_of_a_layer_are_compressed_as_vectors_are(train):
    class Flattened(ByLayer):
        def finish(self, worker):
            leading = worker.y.shape[:-1]
            return {name: v.reshape(*leading, -1) for name, v in super().finish(worker).items()}

        def apply(self, x, state, mean, round):
            shaped = {name: mean[name].view_as(v) for name, v in round.layout.views(x).items()}
            super().apply(x, state, shaped, round)

    job = partial(Federation, make_model=partial(make_mlp, width=100), compression="int8")
    assert_same(train(job(ByLayer())), simulate(job(Flattened()), None, "loop"))
