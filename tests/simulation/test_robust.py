"""`aggregator=` and `attack=`, against each client's change from a plain loop."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Dataset

import fewsync
from fewsync import robust
from fewsync.algorithms.catalogue import ALGORITHMS
from tests.support import ENGINES, assert_same_model, flat, make_clients, make_mlp, plain_fedavg

CLIENTS = make_clients([4, 9, 6, 12, 5, 7])
SIZES = torch.tensor([4, 9, 6, 12, 5, 7.0]).double()


def run(algorithm=None, model=None, clients=CLIENTS, **options):
    options = {"rounds": 1, "local_steps": 2, "batch_size": None} | options
    return fewsync.simulate(model or make_mlp(), clients, algorithm or fewsync.FedAvg(), **options)


def changes():
    ends = [flat(plain_fedavg(make_mlp(), [client], 1, 2, lr=0.1)) for client in CLIENTS]
    return torch.stack(ends) - flat(make_mlp())


@pytest.mark.parametrize("engine", ENGINES)
def test_a_median_takes_parameters_and_buffers_and_ignores_sizes(engine):
    model = make_mlp(nn.BatchNorm1d(8))
    ends = [plain_fedavg(model, [client], 1, 2, lr=0.1).state_dict() for client in CLIENTS]
    found = run(model=model, aggregator=robust.Median(), engine=engine, diagnostics=True)
    assert found.engine == engine
    for name, value in found.model.state_dict().items():
        np.testing.assert_allclose(value, np.median([e[name] for e in ends], axis=0), atol=1e-12)


@pytest.mark.parametrize("rule", [robust.Krum(1), robust.GeometricMedian()])
def test_counts_have_no_say_in_whom_a_rule_trusts(rule):
    class Counting(fewsync.FedAvg):
        def finish(self, worker):
            count = 1e3 * worker.y[..., :1].abs()
            return super().finish(worker) | {"count": count}

    model, options = make_mlp(nn.BatchNorm1d(8)), {"local_steps": None, "batch_size": 3}
    clients = make_clients([3, 6, 9, 15, 30, 60])
    options |= {"model": model, "clients": clients, "aggregator": rule, "engine": "loop"}
    found, expected = run(Counting(), **options), run(personal="1.num_*", **options)
    torch.testing.assert_close(flat(found.model), flat(expected.model))
    assert found.model[1].num_batches_tracked == 4  # The median of the clients' counts.


@pytest.mark.parametrize("rule", [robust.Krum(1), robust.GeometricMedian()])
def test_ordinary_statistics_of_large_data_do_not_hide_a_hostile_client(rule):
    model, (x, y) = make_mlp(nn.BatchNorm1d(8)), make_clients([12])[0]
    model.insert(0, nn.BatchNorm1d(x.shape[1]).double())
    # The clients train alike, and the hostile one's running statistics lie in the middle.
    clients = [(scale * x, y) for scale in (100, 290, 300, 310, 500)]
    ends = [plain_fedavg(model, [client], 1, 2, lr=0.1) for client in clients]
    options = {"aggregator": rule, "attack": robust.SignFlip([2], scale=3), "engine": "loop"}
    found = run(model=model, clients=clients, **options).model
    assert (flat(found) - flat(ends[0])).norm() < 0.01 * (flat(ends[0]) - flat(model)).norm()
    variances = [end[0].running_var for end in ends]
    assert ((variances[0] < found[0].running_var) & (found[0].running_var < variances[4])).all()


@pytest.mark.parametrize("name", sorted(ALGORITHMS.keys() - {"fedvarp"}))
def test_a_function_that_takes_the_mean_changes_no_algorithm(name):
    options = {"algorithm": fewsync.algorithm(name), "rounds": 3, "engine": "loop"}
    found = run(aggregator=lambda updates: updates.mean(0), **options)
    assert_same_model(found.model, run(weighting="uniform", **options).model, 1e-7)


@pytest.mark.parametrize(
    ("attack", "forged"),
    [
        (robust.SignFlip([1, 4], scale=10), lambda own, honest: -10 * own),
        (robust.LittleIsEnough([1, 4], 1.5), lambda _, h: h.mean(0) - 1.5 * h.std(0)),
        (robust.Mimic([1, 4]), lambda own, honest: honest[0]),
    ],
)
@pytest.mark.parametrize("engine", ENGINES)
def test_an_attack_forges_the_change(attack, forged, engine):
    sent = changes()
    sent[[1, 4]] = forged(sent[[1, 4]], sent[[0, 2, 3, 5]])
    found = flat(run(attack=attack, engine=engine).model) - flat(make_mlp())
    torch.testing.assert_close(found, SIZES @ sent / SIZES.sum())


def test_an_attack_names_clients_by_the_users_indices():
    clients = [*make_clients([0]), *CLIENTS]
    found = run(clients=clients, attack=robust.SignFlip([2]))
    assert_same_model(found.model, run(attack=robust.SignFlip([1])).model)


def test_an_attack_leaves_optimizer_state_and_buffers_alone():
    seen = []

    def note(updates):
        seen.append(updates.clone())
        return updates.mean(0)

    model = make_mlp(nn.BatchNorm1d(8))
    for attack in (None, robust.SignFlip([0])):
        run(fewsync.LocalAdam(), model, attack=attack, aggregator=note)
    altered = seen[0] != seen[1]
    assert 0.8 * len(flat(model)) < altered.sum() == altered[0].sum() <= len(flat(model))
    assert seen[1][altered].equal(-seen[0][altered])


def test_a_gradient_stands_for_the_change():
    start, options = flat(make_mlp()), {"algorithm": fewsync.MinibatchSGD()}
    flipped = run(attack=robust.SignFlip(range(6)), **options)
    torch.testing.assert_close(flat(flipped.model) - start, start - flat(run(**options).model))


class Rows(Dataset):
    def __init__(self, pair):
        self.pair = pair

    def __len__(self):
        return len(self.pair[1])

    def __getitem__(self, index):
        return self.pair[0][index], self.pair[1][index]


@pytest.mark.parametrize("form", [tuple, Rows])
def test_label_flipping(form):
    flipped = [(x, 2 - y) if n in (0, 3) else (x, y) for n, (x, y) in enumerate(CLIENTS)]
    found = run(clients=list(map(form, CLIENTS)), attack=robust.LabelFlip([0, 3]), rounds=2)
    assert_same_model(found.model, plain_fedavg(make_mlp(), flipped, 2, 2, lr=0.1))


@pytest.mark.parametrize("engine", ENGINES)
def test_a_rule_never_sees_an_update_that_is_not_finite(engine):
    spoilt = [*CLIENTS, (CLIENTS[0][0] * torch.nan, CLIENTS[0][1])]
    found = run(clients=spoilt, aggregator=robust.Median(), engine=engine)
    assert_same_model(found.model, run(aggregator=robust.Median()).model)


def test_the_memory_is_stated_and_too_few_updates_make_no_step(caplog):
    found = run(aggregator=robust.Krum(3), drop_rate=0.5)
    assert "holds a whole cohort in memory: about 0.0 MB for 6 updates" in caplog.text
    assert "too few for Krum" in caplog.text
    assert_same_model(found.model, make_mlp())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"aggregator": robust.Median}, "aggregator must be such as"),
        ({"aggregator": "median"}, "aggregator must be such as"),
        ({"aggregator": lambda updates: updates.median(0)}, "must turn updates of shape"),
        ({"aggregator": robust.Krum(1, bucket=2)}, "at least 7 clients a round"),
        ({"attack": robust.SignFlip([6])}, "clients are 0 to 5"),
        ({"attack": robust.Mimic(range(6))}, "one honest client"),
        ({"attack": robust.LabelFlip([0]), "loss": lambda out, _: out.sum()}, "class labels"),
        ({"attack": "sign-flip"}, "attack must be such as"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(fewsync.InputError, match=message):
        run(**options)
