"""Each further baseline, against a loop written from its formulas alone."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fewsync
from tests.support import ENGINES, flat, make_clients, make_mlp

CLIENTS = make_clients([5, 11, 8, 3])
COHORTS = [[0, 1], [1, 2, 3], [0, 2], [0, 1, 3]]
BATCH, LR, DECAY = 4, 0.2, 0.9
SETTINGS = {
    "feddyn": {"alpha": 0.3},
    "fednova": {"server_lr": 0.8},
    "fedsam": {"rho": 0.2},
    "fedcm": {"alpha": 0.4},
    "fedexp": {"eps": 1e-4},
    "moon": {"mu": 2.0, "temperature": 0.3, "layer": "1"},
    "ditto": {"lam": 0.5},
}


def features(w, inputs):
    return torch.tanh(inputs @ w[:32].view(8, 4).T + w[32:40])


def gradient(w, inputs, targets, contrast=()):
    w = w.clone().requires_grad_()
    own = features(w, inputs)
    loss = F.cross_entropy(own @ w[40:64].view(3, 8).T + w[64:], targets)
    if contrast:
        cosines = torch.stack([F.cosine_similarity(own, features(c, inputs)) for c in contrast], 1)
        loss = loss + 2.0 * F.cross_entropy(cosines / 0.3, torch.zeros_like(targets))
    return torch.autograd.grad(loss, w)[0]


def plain_loop(name):
    """The server's model, and each client's own vector."""
    x = flat(make_mlp())
    h, d, own = 0 * x, 0 * x, {}
    for number, cohort in enumerate(COHORTS):
        lr, changes, steps = LR * DECAY**number, [], []
        for i in cohort:
            y = x
            own.setdefault(i, 0 * x if name == "feddyn" else x)
            batches = list(zip(*(part.split(BATCH) for part in CLIENTS[i]), strict=True))
            for batch in batches:
                g = gradient(y, *batch, (x, own[i]) if name == "moon" else ())
                if name == "feddyn":
                    g = g + 0.3 * (y - x + own[i])
                elif name == "fedsam":
                    g = gradient(y + 0.2 * g / g.norm(), *batch)
                elif name == "fedcm":
                    g = 0.4 * g + 0.6 * d
                elif name == "ditto":
                    own[i] = own[i] - lr * (gradient(own[i], *batch) + 0.5 * (own[i] - x))
                y = y - lr * g
            own[i] = {"feddyn": own[i] + y - x, "moon": y}.get(name, own[i])
            changes.append(y - x)
            steps.append(len(batches))
        sizes = x.new_tensor([len(CLIENTS[i][1]) for i in cohort])
        p, changes, steps = sizes / sizes.sum(), torch.stack(changes), x.new_tensor(steps)
        mean, by_step = p @ changes, p @ (changes / steps[:, None])
        h, d = h + mean * sizes.sum() / 27, -by_step / lr
        stretch = max(1, p @ changes.square().sum(1) / (2 * (mean @ mean + 1e-4)))
        moves = {
            "feddyn": mean + h,
            "fednova": 0.8 * (p @ steps) * by_step,
            "fedexp": stretch * mean,
        }
        x = x + moves.get(name, mean)
    return x, own


def simulated(algorithm, model=None, **options):
    loaders = [
        torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*data), BATCH)
        for data in CLIENTS
    ]
    options |= {"rounds": len(COHORTS), "sampler": lambda number, _: COHORTS[number - 1]}
    return fewsync.simulate(model or make_mlp(), loaders, algorithm, lr_decay=DECAY, **options)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", SETTINGS)
def test_a_baseline_follows_its_formulas(name, engine):
    algorithm = fewsync.algorithm(name, lr=LR, **SETTINGS[name])
    if (name, engine) == ("moon", "batched"):
        with pytest.raises(fewsync.InputError, match="adds a term to the loss"):
            simulated(algorithm, engine=engine)
        return
    engine = "loop" if name == "moon" else engine  # No other engine can add a term to the loss.
    result, expected = simulated(algorithm, engine=engine), plain_loop(name)[0]
    torch.testing.assert_close(flat(result.model), expected, rtol=0, atol=1e-12)
    assert name == "ditto" or not torch.allclose(expected, plain_loop("fedavg")[0])


def test_moons_features_are_by_default_what_the_last_layer_gets():
    settings = SETTINGS["moon"] | {"layer": None}
    found = flat(simulated(fewsync.MOON(lr=LR, **settings)).model)
    torch.testing.assert_close(found, plain_loop("moon")[0], rtol=0, atol=1e-12)


def test_moons_further_passes_leave_buffers_and_masks_alone():
    def trained(algorithm):
        model = make_mlp(nn.Dropout(0.5), nn.BatchNorm1d(8))
        options = {"rounds": 2, "local_steps": 2, "batch_size": None}
        return fewsync.simulate(model, CLIENTS, algorithm, **options).model.state_dict()

    torch.testing.assert_close(trained(fewsync.MOON(mu=0)), trained(fewsync.FedAvg()))


def test_moon_names_a_layer_that_is_missing():
    with pytest.raises(fewsync.InputError, match="Unknown layer 'body'"):
        simulated(fewsync.MOON(layer="body"))


def test_moon_on_flower_is_the_simulators():
    pytest.importorskip("flwr")
    from tests.flower import support

    model, moon = make_mlp(), fewsync.MOON(mu=3)
    found = support.federate(moon, model, support.fewsync_grid(moon, model, CLIENTS), 3)
    torch.testing.assert_close(flat(found), flat(support.simulate(moon, model, CLIENTS, 3).model))


def test_a_loop_of_ones_own_cannot_take_an_added_loss():
    with pytest.raises(fewsync.InputError, match="adds a term to the loss"):
        fewsync.LocalOptimizer(make_mlp(), fewsync.MOON(), sync_every=2)
