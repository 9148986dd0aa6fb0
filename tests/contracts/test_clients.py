"""An algorithm sees the same clients, losses and single uploads, whoever drives it."""

import torch

import fewsync
from tests.contracts import reference
from tests.contracts.drivers import Federation, needs
from tests.contracts.reference import assert_same
from tests.support import make_mlp

pytestmark = needs("clients")

RATES = torch.tensor([1.0, 0.3], dtype=torch.float64)


class Nosy(fewsync.Algorithm):
    """Everything that it can ask for changes the result, and it has no `apply`."""

    asks_for = ("client", "examples", "full_loss")

    def begin(self, worker):
        worker.state = {"rate": RATES[worker.client] * worker.full_loss}

    def step(self, worker, gradient):
        ahead = worker.y - gradient(worker.y)
        first = gradient.loss
        g = gradient(ahead) * (gradient.loss / first)
        worker.y -= worker.round.lr * worker.state["rate"] * g * (5 / worker.examples)

    def finish(self, worker):
        return {"delta": (worker.y - worker.x) / (worker.client + 2)}

    def apply_uploads(self, x, state, uploads, round):
        for upload in uploads:
            x += upload.tensors["delta"] * (upload.weight / round.clients) ** (upload.client + 1)


@needs("clients", "own step")
def test_every_fact_reaches_the_algorithm(train):
    job = Federation(Nosy(), steps=2)
    assert_same(train(job), reference.any_algorithm(job))


def test_fedvarp_with_every_client_is_fedavg(train):
    assert_same(train(Federation(fewsync.FedVARP())), reference.fedavg(Federation()))


@needs("clients", "compression")
def test_single_uploads_are_compressed(train):
    job = Federation(fewsync.FedVARP(), lambda: make_mlp(width=70), compression="bf16")
    expected = reference.fedavg(job, upload=lambda change: change.float().bfloat16().double())
    assert_same(train(job), expected)
