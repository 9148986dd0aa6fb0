"""A score is that of the whole set, however it is batched."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fewsync
from fewsync.simulation import evaluation
from tests.support import ENGINES, assert_same_model, make_clients, make_mlp

WEIGHTS = torch.tensor([1.0, 2.0, 9.0]).double()
LOSSES = {
    "class weights": nn.CrossEntropyLoss(WEIGHTS),
    "ignored class": nn.CrossEntropyLoss(ignore_index=0),
    "in a function": lambda output, target: F.nll_loss(output.log_softmax(1), target, WEIGHTS),
    "a sum": nn.CrossEntropyLoss(reduction="sum"),
    "no mean": lambda output, target: (output[:, 0] - target).square().mean().sqrt(),
}


def scores(model, test, train=None, **options):
    options = {"rounds": 1, "test": test} | options
    return fewsync.simulate(model, [train or test], fewsync.FedAvg(lr=0), **options).history[-1]


@pytest.mark.parametrize(
    ("name", "fits"), [(name, fits) for name in LOSSES for fits in (True, False)][:-1]
)
def test_the_loss_of_a_sorted_set(name, fits, monkeypatch):
    monkeypatch.setattr(evaluation, "_WHOLE_ROWS", 10**4 if fits else 10)
    model, ((inputs, targets),) = make_mlp(), make_clients([5000])
    test, loss = (inputs, targets.sort().values), LOSSES[name]
    record = scores(model, test, (inputs[:9], targets[:9]), loss=loss, memory_budget=50_000)
    assert record["test_loss"] == pytest.approx(loss(model(inputs), test[1]).item())
    counted = test[1] != (0 if name == "ignored class" else -1)
    right = model(inputs).argmax(1) == test[1]
    assert record["test_accuracy"] == pytest.approx(right[counted].double().mean().item())


MASKED = {
    "mean": lambda output, target: (output - target)[target > 0].square().mean(),
    "mse_loss": lambda output, target: F.mse_loss(output[target > 0], target[target > 0]),
    "quotient": lambda output, target: ((output - target) * target).sum() / (target > 0).sum(),
}


@pytest.mark.parametrize("name", MASKED)
def test_a_masked_loss_on_sequences_of_unequal_length(name):
    def collate(rows):
        padded = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return padded, padded.float()

    model, loss = nn.Sequential(nn.Embedding(9, 1), nn.Flatten()), MASKED[name]
    test = [torch.full((length,), length) for length in range(1, 9) for _ in range(600)]
    record = scores(model, test, test[-9:], loss=loss, collate_fn=collate)
    inputs, targets = collate(test)
    assert record["test_loss"] == pytest.approx(loss(model(inputs), targets).item(), rel=1e-5)


def test_a_loss_that_takes_a_gradient_is_scored():
    def loss(output, target, model):
        plain = F.cross_entropy(output, target)
        return plain + torch.autograd.grad(plain, model[0].bias, create_graph=True)[0].norm()

    model, ((inputs, targets),) = make_mlp(), make_clients([9])
    expected = loss(model(inputs), targets, model).item()
    assert scores(model, (inputs, targets), loss=loss)["test_loss"] == pytest.approx(expected)


def test_accuracy_leaves_out_void_pixels():
    model, images = nn.Conv2d(1, 4, 1), torch.randn(6, 1, 4, 4)
    masks = model(images).argmax(1)
    masks[:, :3] = 255
    record = scores(model, (images, masks), loss=nn.CrossEntropyLoss(ignore_index=255))
    assert record["test_accuracy"] == 1


def test_accuracy_follows_a_loss_that_shifts_its_labels():
    model, tokens = nn.Embedding(5, 5), torch.arange(20).view(4, 5) % 5
    model.weight.data = torch.eye(5).roll(1, 1)

    def loss(output, labels):
        return F.cross_entropy(output[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    assert scores(model, (tokens, tokens), loss=loss)["test_accuracy"] == 1


@pytest.mark.parametrize("engine", ENGINES)
def test_a_batch_with_no_label_is_no_failure(engine):
    model, clients = make_mlp(), make_clients([4, 6])
    clients[0][1][2] = -100
    found, expected = (
        fewsync.simulate(model, clients, fewsync.FedAvg(), rounds=2, batch_size=1, engine=e)
        for e in (engine, "loop")
    )
    assert [record["participants"] for record in found.history] == [2, 2]
    assert math.isfinite(found.history[-1]["train_loss"])
    assert_same_model(found.model, expected.model)


def test_no_batch_is_of_one_example():
    class Squeezed(nn.Linear):
        def forward(self, x):
            return super().forward(x).squeeze()

    model, ((inputs, targets),) = Squeezed(4, 3).double(), make_clients([2049])
    record = scores(model, (inputs, targets), (inputs[:8], targets[:8]))
    assert record["test_loss"] == pytest.approx(F.cross_entropy(model(inputs), targets).item())


def test_metrics_get_the_whole_output_and_may_give_a_value_for_each_class():
    class Rich(nn.Linear):
        def forward(self, x):
            return {"logits": super().forward(x), "cache": object(), "size": x.mean()}

    model, (test,) = Rich(4, 3).double(), make_clients([3000])
    metrics = {
        "counts": lambda output, targets: targets.bincount(),
        "rows": lambda output, targets: len(output["logits"]),
        "size": lambda output, targets: output["size"],
    }
    record = scores(model, test, metrics=metrics, batch_size=1000)
    assert record["test_counts"] == test[1].bincount().tolist()
    assert (record["test_rows"], record["test_size"]) == pytest.approx(
        (3000, test[0].mean().item())
    )
    with pytest.raises(fewsync.InputError, match="'bad' must return a number"):
        scores(model, test, metrics={"bad": lambda *_: "high"}, batch_size=1000)


def test_evaluating_changes_nothing():
    clients = [(torch.randint(20, (12, 3)), torch.randint(3, (12,))) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(20, 5, max_norm=1.0), nn.Flatten(), nn.Linear(15, 3))
    often, never = (
        fewsync.simulate(model, clients, fewsync.FedAvg(), rounds=3, test=test).model
        for test in (clients[0], None)
    )
    assert_same_model(often, never, tolerance=0)


@pytest.mark.parametrize("shape", [(12, 1), (12,)])
def test_one_output_under_the_default_loss_is_refused(shape):
    model = nn.Sequential(nn.Linear(4, 1), nn.Flatten(0) if len(shape) == 1 else nn.Identity())
    with pytest.raises(fewsync.InputError, match="mse_loss"):
        scores(model, (torch.randn(12, 4), torch.rand(shape)))


@pytest.mark.parametrize("last", [[0.5, -0.5, 1.0], [1.0, 1.0, 0.0], [2.5, 0.1, 7.0]])
def test_the_default_loss_refuses_targets_that_are_not_probabilities(last):
    inputs, targets = torch.randn(9, 4), torch.eye(3).repeat(3, 1)
    job = {"algorithm": fewsync.FedAvg(), "rounds": 1}
    assert fewsync.simulate(nn.Linear(4, 3), [(inputs, targets)], **job).round == 1
    targets[-1] = torch.tensor(last)
    with pytest.raises(fewsync.InputError, match=r"not class probabilities.*mse_loss"):
        fewsync.simulate(nn.Linear(4, 3), [(inputs, targets)], **job)
    insisted = {"loss": nn.CrossEntropyLoss(), **job}
    assert fewsync.simulate(nn.Linear(4, 3), [(inputs, targets)], **insisted).round == 1
