"""`personal=`, `client_test=` and each client's own model."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fewsync
from fewsync.algorithms.catalogue import ALGORITHMS
from tests.support import ENGINES, assert_same_model, flat, make_clients, make_mlp, plain_fedavg

CLIENTS, TESTS = make_clients([4, 9, 6]), make_clients([20, 30, 7], seed=1)
NAMES = sorted(ALGORITHMS)


def run(algorithm=None, model=None, clients=CLIENTS, **options):
    options = {"rounds": 3, "local_steps": 2, "batch_size": None} | options
    return fewsync.simulate(model or make_mlp(), clients, algorithm or fewsync.FedAvg(), **options)


def plain_personal(model, prefix):
    """Each client's model after FedAvg on all but the tensors under `prefix`."""
    models = [copy.deepcopy(model) for _ in CLIENTS]
    for _ in range(3):
        models = [plain_fedavg(m, [c], 1, 2, lr=0.1) for m, c in zip(models, CLIENTS, strict=True)]
        states = [own.state_dict() for own in models]
        for name in (name for name in states[0] if not name.startswith(prefix)):
            mean = sum(s[name] * n for s, n in zip(states, (4, 9, 6), strict=True)) / 19
            for state in states:
                state[name].copy_(mean.round() if "num_batches" in name else mean)
    return models


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("prefix", ["0.", "1.", "1.running_", "3."])
def test_fedper_and_fedbn_follow_a_plain_loop(prefix, engine):
    model = make_mlp(nn.BatchNorm1d(8))
    result = run(model=model, personal=[f"{prefix}*"], engine=engine)
    assert result.engine == engine
    for client, expected in enumerate(models := plain_personal(model, prefix)):
        assert_same_model(result.client_model(client), expected)
    first, last = model.state_dict(), result.model.state_dict()
    for name in first:
        mean = torch.stack([own.state_dict()[name].double() for own in models]).mean(0)
        torch.testing.assert_close(last[name].double(), mean)
    shared = sum(value.nbytes for name, value in first.items() if not name.startswith(prefix))
    assert result.history[0]["bytes_up"] == result.history[0]["bytes_down"] == 3 * shared


class Twins(nn.Module):
    """Two models whose losses add up, so that neither feels the other."""

    def __init__(self):
        super().__init__()
        self.own, self.shared = make_mlp(seed=1), make_mlp()

    def forward(self, inputs):
        return self.own(inputs), self.shared(inputs)


def both(outputs, targets):
    return sum(F.cross_entropy(output, targets) for output in outputs)


# FedSAM's norm, MOON's features and q-FedAvg's loss span the whole model.
@pytest.mark.parametrize("name", sorted(set(NAMES) - {"fedsam", "moon", "qfedavg"}))
def test_the_shared_part_trains_as_if_it_were_the_whole_model(name):
    algorithm = fewsync.algorithm(name)
    result = run(algorithm, Twins(), personal="own.*", loss=both, engine="loop")
    assert_same_model(result.model.shared, run(algorithm, engine="loop").model)
    ones = [flat(model) for model in (*(result.client_model(i).own for i in (0, 1)), Twins().own)]
    assert torch.pdist(torch.stack(ones)).min() > 1e-4


@pytest.mark.parametrize("name", ["local-adam", "minibatch-sgdm", "scaffold", "fedcm", "des-loc"])
def test_the_personal_part_trains_as_if_its_client_were_alone(name):
    algorithm = fewsync.algorithm(name)
    result = run(algorithm, Twins(), personal="own.*", loss=both, engine="batched")
    alone = run(algorithm, make_mlp(seed=1), CLIENTS[1:2], engine="loop")
    assert_same_model(result.client_model(1).own, alone.model, 1e-7)


def test_moon_keeps_its_term():
    heads = [
        flat(run(algorithm, personal="2.*").client_model(0))
        for algorithm in (fewsync.MOON(mu=0), fewsync.FedAvg(), fewsync.MOON())
    ]
    torch.testing.assert_close(heads[0], heads[1])
    assert not torch.allclose(heads[1], heads[2])


@pytest.mark.parametrize(
    "options",
    [{}, {"personal": "2.*"}, {"algorithm": fewsync.Ditto()}, {"finetune_epochs": 2}],
    ids=["plain", "personal", "ditto", "finetuned"],
)
def test_clients_are_scored_with_the_model_that_they_would_use(options):
    clients, tests = [*make_clients([0]), *CLIENTS, CLIENTS[0]], [TESTS[0], *TESTS, None]
    result = run(clients=clients, client_test=tests, eval_every=2, **options)
    assert ["client_accuracy" in record for record in result.history] == [False, True, True]
    models = list(map(pickle.loads(pickle.dumps(result)).client_model, range(4)))
    if "personal" in options:  # The first client has no data, and so no trained head.
        assert (result.client_scores[0], result.history[-1]["client_untrained"]) == ({}, 1)
    scored = slice("personal" in options, 4)
    outputs = [(model(x), y) for model, (x, y) in zip(models, tests, strict=False)][scored]
    accuracies = [(output.argmax(1) == y).double().mean().item() for output, y in outputs]
    losses = [F.cross_entropy(*pair).item() for pair in outputs]
    expected = {
        "client_accuracy": np.mean(accuracies),
        "client_accuracy_worst": min(accuracies),
        "client_accuracy_std": np.std(accuracies),
        "client_loss": np.mean(losses),
        "client_loss_worst": max(losses),
    }
    assert {name: result.history[-1][name] for name in expected} == pytest.approx(expected)
    assert [one.get("accuracy") for one in result.client_scores[scored]] == accuracies
    assert result.client_scores[4] == {}
    assert_same_model(models[0], result.model)
    assert flat(models[1]).equal(flat(result.model)) == (not options)


def test_the_test_score_is_of_the_model_that_is_returned(two_ranks):
    def work(rank):
        result = run(model=make_mlp(nn.BatchNorm1d(8)), personal=["1.*", "3.*"], test=TESTS[0])
        return result.model, result.history[-1]["test_loss"]

    alone = work(0)[0].eval()
    for model, loss in two_ranks(work):
        assert_same_model(model, alone)
        assert loss == pytest.approx(F.cross_entropy(alone(TESTS[0][0]), TESTS[0][1]).item())


def test_a_private_run_neither_releases_nor_scores_personal_tensors():
    result = run(personal="2.*", test=TESTS[0], privacy=fewsync.Privacy(noise_multiplier=0.1))
    assert "test_loss" not in result.history[-1]
    assert_same_model(result.model[2], make_mlp()[2], tolerance=0)


def test_dittos_own_model_has_the_statistics_of_its_own_weights_and_data():
    result = run(fewsync.Ditto(), make_mlp(nn.BatchNorm1d(8)))
    for client, (inputs, _) in enumerate(CLIENTS):
        own = result.client_model(client)
        torch.testing.assert_close(own[1].running_mean, own[0](inputs).mean(0))
        torch.testing.assert_close(own[1].running_var, own[0](inputs).var(0))
        assert own[1].momentum == 0.1


def test_finetuning_is_plain_sgd_and_leaves_training_alone():
    model = make_mlp(nn.BatchNorm1d(8))
    options = {"algorithm": fewsync.FedAdam(), "model": model, "client_test": TESTS}
    result = run(finetune_epochs=3, finetune_lr=0.02, **options)
    assert_same_model(result.model, run(**options).model, 0)
    expected = plain_fedavg(result.model, CLIENTS[2:], 1, 3, lr=0.02)
    assert_same_model(result.client_model(2), expected)


def test_the_worst_tenth_is_a_mean():
    result = run(clients=make_clients([3] * 20), client_test=make_clients([9] * 20, seed=1))
    worst = sorted(one["loss"] for one in result.client_scores)[-2:]
    assert result.history[-1]["client_loss_worst"] == pytest.approx(np.mean(worst))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"personal": ["2.wieght"]}, "Did you mean '2.weight'"),
        ({"personal": ["*"]}, "nothing would be shared"),
        ({"personal": [2]}, "personal must be patterns"),
        ({"personal": "2.*", "patience": 1, "validation": TESTS[0]}, "patience"),
        ({"client_test": TESTS[:2]}, "sequence of 3 sets"),
        ({"client_test": make_clients([2] * 3, shape=(5,))}, "test set"),
        ({"finetune_lr": 0.1}, "needs finetune_epochs"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(fewsync.InputError, match=message):
        run(**options)


def test_there_is_no_model_for_a_client_that_does_not_exist():
    with pytest.raises(fewsync.InputError, match=r"in \[0, 2\], not 3"):
        run().client_model(3)
