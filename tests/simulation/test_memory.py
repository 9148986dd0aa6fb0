"""Memory is flat in rounds and in the size of the cohort."""

import gc

import pytest
import torch
from torch import nn

import fewsync
from tests.support import flat, make_clients, make_mlp


def tensor_bytes():
    tensors = (x for x in gc.get_objects() if type(x) in (torch.Tensor, nn.Parameter))
    plain = (x for x in tensors if not torch._C._functorch.is_batchedtensor(x))
    plain = (x for x in plain if not x.is_meta)
    return sum(
        {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in plain}.values()
    )


@pytest.mark.parametrize("algorithm", [fewsync.LocalAdamom(), fewsync.FedBuff(concurrency=6)])
def test_flat_in_rounds(algorithm):
    held = []

    def measure(record, _):
        if record["round"] in (50, 200):
            held.append(tensor_bytes())

    model, clients = make_mlp(width=1000), make_clients([4] * 10)
    fewsync.simulate(
        model, clients, algorithm, rounds=200, clients_per_round=3, callbacks=[measure]
    )
    assert held[1] - held[0] < 8 * 64_000  # a few versions of the model may be in flight


def test_flat_in_the_cohort():
    psutil = pytest.importorskip("psutil")
    model = nn.Linear(1000, 1000)
    clients = make_clients([2], shape=(1000,), dtype=torch.float32) * 200

    def peak(cohort):
        sizes = []

        def loss(output, target):
            sizes.append(psutil.Process().memory_info().rss)
            return nn.functional.cross_entropy(output, target)

        fewsync.simulate(
            model, clients, fewsync.FedAvg(), rounds=1, clients_per_round=cohort, loss=loss
        )
        return max(sizes)

    small = peak(10)
    assert peak(200) - small < 100e6  # Keeping the updates would take 800 MB.


@pytest.mark.parametrize(("engine", "copies"), [("loop", 4), ("compiled", 6)])
def test_copies_of_the_model_between_rounds(engine, copies):
    """One for callbacks, the server's old and new, and a replica. Compiled code has its own."""
    model, clients, held = make_mlp(nn.Linear(500, 500), width=500), make_clients([4] * 3), []
    gc.collect()
    before, callbacks = tensor_bytes(), [lambda *_: held.append(tensor_bytes())]
    options = {"rounds": 2, "workers": 1, "engine": engine, "callbacks": callbacks}
    fewsync.simulate(model, clients, fewsync.FedAvg(), **options)
    assert max(held) - before < (copies + 0.5) * flat(model).nbytes
