"""The forms that clients' data takes, and the batches made of it."""

import random
from collections.abc import Sequence

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset, Subset, TensorDataset

import fewsync
from tests.support import ENGINES, assert_same_model, flat, make_clients, make_mlp

every_engine = pytest.mark.parametrize("engine", ENGINES)


def run(model, clients, **options):
    return fewsync.simulate(
        model, clients, fewsync.FedAvg(), **{"rounds": 2, "batch_size": 4} | options
    )


def batches_seen(size, **options):
    seen = []

    def loss(output, target):
        seen.append(target.tolist())
        return output.mean()

    def forget_the_checks(round, _):
        seen.clear()
        return [0]

    clients = [(torch.zeros(size, 1), torch.arange(size))]
    run(nn.Linear(1, 1), clients, loss=loss, sampler=forget_the_checks, engine="loop", **options)
    return seen


def test_epochs_reshuffle_and_keep_the_short_batch():
    seen = batches_seen(10, local_epochs=2)
    assert list(map(len, seen)) == [4, 4, 2, 4, 4, 2]
    first, second = ([i for batch in part for i in batch] for part in (seen[:3], seen[3:]))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


def test_steps_run_through_as_many_passes_as_they_need():
    assert batches_seen(10, local_steps=5) == batches_seen(10, local_epochs=2)[:5]


def test_shuffles_are_uniform_and_differ_by_round():
    seen = batches_seen(3, local_epochs=600, batch_size=2)
    orders = [(*first, *rest) for first, rest in zip(seen[::2], seen[1::2], strict=True)]
    assert all(70 < orders.count(order) < 130 for order in set(orders))
    assert batches_seen(10, rounds=1) != batches_seen(10, rounds=2)


@every_engine
def test_an_empty_client_changes_nothing(engine):
    clients = make_clients([0, 5, 20])
    found, expected = (run(make_mlp(), c, engine=engine) for c in (clients, clients[1:]))
    assert_same_model(found.model, expected.model, tolerance=0)
    assert found.history[0]["bytes_up"] == expected.history[0]["bytes_up"]


@every_engine
def test_every_example_counts_and_padding_does_not(engine):
    model, clients = make_mlp(), make_clients([1, 3, 33])
    options = {"rounds": 1, "batch_size": 32, "engine": engine}
    (record,) = fewsync.simulate(model, clients, fewsync.FedAvg(lr=0), **options).history
    inputs, targets = (torch.cat(part) for part in zip(*clients, strict=True))
    assert record["train_loss"] == pytest.approx(F.cross_entropy(model(inputs), targets).item())
    assert record["gradient_evaluations"] == 4


class Rows(Dataset):
    def __init__(self, pair, item=lambda x, y: (x, int(y))):
        self.pair, self.item = pair, item

    def __len__(self):
        return len(self.pair[0])

    def __getitem__(self, index):
        return self.item(self.pair[0][index], self.pair[1][index])


@every_engine
@pytest.mark.parametrize(
    "form",
    [
        Rows,
        list,
        lambda pair: TensorDataset(*pair),
        lambda pair: Subset(TensorDataset(*(t.flip(0) for t in pair)), range(len(pair[0]))[::-1]),
        lambda pair: tuple(t.numpy() for t in pair),
        lambda pair: list(zip(*pair, strict=True)),
        lambda pair: {"input": pair[0], "labels": pair[1]},
    ],
    ids=["Dataset", "list", "TensorDataset", "Subset", "arrays", "examples", "dict"],
)
def test_every_form_of_data_gives_the_same_run(form, engine):
    model, clients = make_mlp(), make_clients([2, 5, 9])
    found = run(model, list(map(form, clients)), test=form(clients[2]), engine=engine)
    expected = run(model, clients, test=clients[2], engine="loop")
    assert_same_model(found.model, expected.model)
    assert found.history[-1]["test_loss"] == pytest.approx(expected.history[-1]["test_loss"])


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = make_mlp()

    def forward(self, left, right):
        return {"logits": self.mlp(torch.cat([left, right], 1))}


class OneDict(TwoInputs):
    def forward(self, batch):
        return super().forward(**batch)


@every_engine
@pytest.mark.parametrize(
    ("kind", "pack"),
    [
        (TwoInputs, lambda a, b: (a, b)),
        (TwoInputs, lambda a, b: {"right": b, "left": a}),
        (OneDict, lambda a, b: {"left": a, "right": b}),
    ],
)
def test_tuples_and_dicts_of_inputs(kind, pack, engine):
    clients = make_clients([2, 5, 9])
    packed = [(pack(x[:, :1], x[:, 1:]), y) for x, y in clients]

    def loss(output, target):
        return F.cross_entropy(output["logits"], target)

    found = run(kind(), packed, loss=loss, test=packed[2], engine=engine)
    expected = run(make_mlp(), clients, test=clients[2])
    assert_same_model(found.model.mlp, expected.model)
    assert found.history[-1]["test_accuracy"] == expected.history[-1]["test_accuracy"]


def test_clients_may_differ_in_shape_if_the_model_takes_it():
    model = nn.Sequential(nn.AdaptiveAvgPool1d(4), nn.Flatten(), make_mlp())
    clients = make_clients([5, 6], shape=(1, 8)) + make_clients([5, 6], shape=(1, 12))
    assert_same_model(*(run(model, clients, engine=e).model for e in ("batched", "loop")))


def test_a_data_sets_own_random_transforms_repeat():
    def jitter(x, y):
        return x + torch.randn_like(x) + random.random(), y

    clients = [Rows(pair, jitter) for pair in make_clients([5, 9, 9, 12])]
    first = run(make_mlp(), clients, engine="loop")
    assert_same_model(run(make_mlp(), clients, engine="batched", workers=2).model, first.model)


class Lazy(Sequence):
    def __init__(self, count, make):
        self.count, self.make, self.loads = count, make, 0

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.loads += 1
        return self.make(index)


def test_lazy_clients_equal_a_list_of_them():
    clients = make_clients([3, 5] * 150)
    assert_same_model(
        run(make_mlp(), Lazy(300, clients.__getitem__)).model, run(make_mlp(), clients).model
    )


@pytest.mark.parametrize("algorithm", [fewsync.FedAvg(), fewsync.FedBuff(concurrency=20)])
def test_only_sampled_clients_are_loaded(algorithm):
    clients, model = Lazy(10**9, lambda i: make_clients([i % 5], seed=i)[0]), make_mlp()
    result = fewsync.simulate(model, clients, algorithm, rounds=3, clients_per_round=10)
    assert clients.loads <= 30 + 5
    assert not torch.equal(flat(result.model), flat(model))


def test_client_state_that_cannot_fit_is_refused_with_its_size():
    clients = Lazy(10**9, lambda i: make_clients([3])[0])
    options = {"rounds": 10**6, "clients_per_round": 1000}
    with pytest.raises(fewsync.InputError, match=r"1,000,000,000 clients need 64,024.0 GB"):
        fewsync.simulate(make_mlp(width=1000), clients, fewsync.SCAFFOLD(), **options)


def with_label(label):
    clients = make_clients([5, 5])
    clients[1][1][4] = label
    return clients


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"clients_per_round": 3}, "only 2 clients"),
        ({"rounds": 0}, r"rounds must be in \[1, 1000000000\]"),
        ({"batch_size": 2.5}, "batch_size must be a whole number"),
        ({"local_steps": 1, "local_epochs": 1}, "not both"),
        ({"weighting": "example"}, "Did you mean 'examples'"),
        ({"engine": "fast"}, "Unknown engine"),
        ({"workers": 0}, "workers must be"),
        ({"lr_decay": 1.5}, "lr_decay must be"),
        ({"device": "cuda:99"}, "no device cuda:99"),
        ({"device": "gpu"}, "Unknown device"),
        ({"patience": 2, "test": make_clients([5])[0]}, "validation set"),
        ({"resume": True}, "checkpoint folder"),
        ({"algorithm": "fedavg"}, "such as fewsync.FedAvg"),
        ({"algorithm": fewsync.DESLOC(), "clients_per_round": 1}, "every client in every round"),
        ({"algorithm": fewsync.FedBuff(concurrency=1)}, "concurrency is 1"),
        ({"model": make_mlp().requires_grad_(False)}, "no trainable parameters"),
        ({"model": make_mlp(nn.BatchNorm1d(8)), "batch_size": 4}, r"client 0 \(float64 \[1, 4\]"),
        ({"clients": []}, "no client"),
        ({"clients": make_clients([5])[0]}, "pair or a map-style Dataset for client 0"),
        ({"clients": [(torch.zeros(5, 4), torch.zeros(4))]}, r"differ in length: \[5, 4\]"),
        ({"clients": make_clients([5]) + make_clients([5], (6,))}, r"client 1 \(float64 \[5, 6\]"),
        ({"clients": make_clients([5], dtype=torch.float32)}, "dtype"),
        ({"clients": with_label(3)}, "label 3 in client 1"),
        ({"test": make_clients([5], (6,))[0]}, "the test set"),
        ({"test": make_clients([0])[0]}, "test set is empty"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "one number"),
        ({"model": nn.Linear(4, 1).double(), "loss": F.mse_loss}, "target size"),
        ({"sampler": lambda *_: [0, 0]}, "distinct clients"),
        ({"sampler": lambda *_: [2]}, "from 0 to 1"),
    ],
)
def test_bad_input_gets_one_message_before_any_round(arguments, message):
    rounds = []
    job = {"model": make_mlp(), "clients": make_clients([5, 5]), "algorithm": fewsync.FedAvg()}
    with pytest.raises(fewsync.InputError, match=message):
        fewsync.simulate(**job | arguments, callbacks=[lambda *_: rounds.append(1)])
    assert not rounds


def test_a_round_past_the_limit_is_refused_at_once():
    with pytest.raises(fewsync.InputError, match="200,000,000 examples in a round"):
        fewsync.simulate(make_mlp(), make_clients([200]), fewsync.FedAvg(), local_epochs=10**6)


def test_arrays_that_run_backwards():
    ((inputs, targets),) = make_clients([9])
    found, expected = (
        fewsync.simulate(make_mlp(), [client], fewsync.FedAvg(), rounds=1).model
        for client in [(inputs.numpy()[::-1], targets.numpy()[::-1]), (inputs, targets)]
    )
    assert_same_model(found, expected)
