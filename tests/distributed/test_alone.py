"""`LocalOptimizer` with no process group, as an ordinary torch optimizer."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_model, save_model
from torch import nn

import fewsync
from fewsync import LocalOptimizer
from tests.distributed.loops import DATA, train, train_with_closure
from tests.support import assert_same_model, flat, make_mlp


def test_local_adam_alone_is_torch_adam():
    ours, theirs = make_mlp(), make_mlp()
    algorithm = fewsync.LocalAdam(lr=0.01, bias_correction=True, lam=1e-14)
    optimizer = LocalOptimizer(ours, algorithm, sync_every=4)
    assert isinstance(optimizer, torch.optim.Optimizer)
    train(ours, optimizer, DATA[0], 10)
    optimizer.finish()
    train(theirs, torch.optim.Adam(theirs.parameters(), lr=0.01, eps=1e-14), DATA[0], 10)
    assert_same_model(ours, theirs)


@pytest.mark.parametrize("name", ["AdamW", "NAdam", "RMSprop", "Adagrad", "Adafactor", "LBFGS"])
def test_any_inner_optimizer_under_fedavg_is_itself(name):
    ours, theirs, kind = make_mlp(), make_mlp(), getattr(torch.optim, name)
    options = {"max_iter": 2, "lr": 0.1} if name == "LBFGS" else {}
    inner = kind(ours.parameters(), **options)
    optimizer = LocalOptimizer(
        ours, fewsync.FedAvg(), sync_every=2, inner=inner, inner_state="average"
    )
    losses = train_with_closure(ours, optimizer, DATA[0], 5)
    expected = train_with_closure(theirs, kind(theirs.parameters(), **options), DATA[0], 5)
    assert losses == pytest.approx(expected)
    assert_same_model(ours, theirs)


def test_odd_parameters_follow_plain_sgd():
    def make():
        torch.manual_seed(0)
        conv = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        tied, frozen = nn.Linear(2, 2), nn.Linear(2, 2).requires_grad_(False)
        layers = nn.Embedding(9, 2, sparse=True), conv, nn.Flatten(), tied, frozen, tied
        return nn.Sequential(*layers)

    data = torch.arange(12).view(3, 2, 2) % 9, torch.tensor([0, 1, 1])
    ours, theirs = make(), make()
    for model, optimizer in (
        (ours, LocalOptimizer(ours, fewsync.FedAvg(), sync_every=2)),
        (theirs, torch.optim.SGD(theirs.parameters(), lr=0.1)),
    ):
        for _ in range(5):
            train(model, optimizer, data, 1)
            with torch.no_grad():  # Edits between steps, in place and by assignment, must stick.
                model[1].weight.clamp_(-0.2, 0.2)
                model[3].bias.data = model[3].bias.data * 0.5
    assert_same_model(ours, theirs, tolerance=1e-6)
    assert ours[1].weight.is_contiguous(memory_format=torch.channels_last)


def test_the_model_may_change_dtype_until_the_first_step():
    ours, theirs = make_mlp().float(), make_mlp().float().double()
    optimizer = LocalOptimizer(ours, fewsync.FedAvg(), sync_every=2)
    train(ours.double(), optimizer, DATA[0], 3)
    assert_same_model(ours, train(theirs, torch.optim.SGD(theirs.parameters(), lr=0.1), DATA[0], 3))


def test_autocast_equals_plain_sgd_under_autocast():
    ours, theirs = make_mlp().float(), make_mlp().float()
    for model, optimizer in (
        (ours, LocalOptimizer(ours, fewsync.FedAvg(), sync_every=10)),
        (theirs, torch.optim.SGD(theirs.parameters(), lr=0.1)),
    ):
        for _ in range(3):
            with torch.autocast("cpu", torch.bfloat16):
                loss = F.cross_entropy(model(DATA[0][0].float()), DATA[0][1])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    assert_same_model(ours, theirs, tolerance=1e-6)


def test_fafed_repeats_its_dropout_mask_and_needs_a_closure():
    model, masks = make_mlp(nn.Dropout()), []
    model[1].register_forward_hook(lambda _, __, output: masks.append((output == 0).tolist()))
    optimizer = LocalOptimizer(model, fewsync.FAFED(), sync_every=4)
    train_with_closure(model, optimizer, DATA[0], 3)
    assert masks[1] == masks[2] != masks[3] == masks[4]
    with pytest.raises(fewsync.InputError, match="closure"):
        train(model, optimizer, DATA[0], 1)


def test_a_state_dict_from_before_the_first_step_or_from_a_live_run_can_be_loaded():
    model = make_mlp()
    optimizer = LocalOptimizer(model, fewsync.LocalAdamom(), sync_every=2)
    optimizer.load_state_dict(optimizer.state_dict())
    train(model, optimizer, DATA[0], 3)
    saved = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    ends = []
    for _ in range(2):
        ends.append(flat(train(model, optimizer, DATA[0], 4)))
        optimizer.load_state_dict(saved[1])
        model.load_state_dict(saved[0])
    assert torch.equal(*ends)


def test_lasting_nan_stops_with_the_last_good_model():
    model = make_mlp()
    with pytest.raises(fewsync.SyncError, match="learning rate"):
        train(
            model,
            LocalOptimizer(model, fewsync.FedAvg(), sync_every=1),
            (DATA[0][0] / 0, DATA[0][1]),
            9,
        )
    assert_same_model(model, make_mlp(), tolerance=0)


def adam(model):
    return torch.optim.Adam(model.parameters())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            lambda m: {"algorithm": fewsync.FedAdamom(lr=0.1), "inner": adam(m)},
            "lr would be ignored",
        ),
        (lambda m: {"algorithm": fewsync.LocalAdam(beta2=0.9), "inner": adam(m)}, "beta2 would be"),
        (lambda m: {"algorithm": fewsync.SCAFFOLD(), "inner": adam(m)}, "cannot take inner"),
        (lambda m: {"algorithm": fewsync.FedBuff(concurrency=3)}, "simulations only"),
        (lambda m: {"inner": adam(make_mlp())}, "never be synchronised"),
        (lambda m: {"param_groups": [{"params": m.parameters(), "betas": (0, 0)}]}, "not betas"),
        (lambda m: {"model": m.parameters()}, "the model itself"),
        (lambda m: {"sync_every": 0}, "sync_every must be at least 1"),
        (lambda m: {"compression": "int-8"}, "Did you mean 'int8'"),
        (lambda m: {"inner_state": "keep"}, "none was given"),
    ],
)
def test_bad_arguments(arguments, message):
    model = make_mlp()
    defaults = {"model": model, "algorithm": fewsync.FedAvg(), "sync_every": 2}
    with pytest.raises(fewsync.InputError, match=message):
        LocalOptimizer(**defaults | arguments(model))


def test_another_optimizers_state_is_refused():
    model = make_mlp()
    optimizer = LocalOptimizer(model, fewsync.FedAvg(), sync_every=2)
    with pytest.raises(fewsync.InputError, match="not a LocalOptimizer's"):
        optimizer.load_state_dict(adam(model).state_dict())
    with pytest.raises(fewsync.InputError, match="algorithm changed"):
        optimizer.load_state_dict(
            LocalOptimizer(model, fewsync.DiLoCo(), sync_every=2).state_dict()
        )


def test_the_model_saves_whole_with_safetensors_and_outlives_its_optimizer(tmp_path):
    model, loaded = (nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)) for _ in range(2))
    optimizer = fewsync.LocalOptimizer(model, fewsync.LocalAdam(), sync_every=2)
    model(torch.ones(1, 3)).sum().backward()
    optimizer.step()
    expected = {name: value.clone() for name, value in model.state_dict().items()}
    del optimizer
    gc.collect()
    save_model(model, tmp_path / "model.safetensors")
    load_model(loaded, tmp_path / "model.safetensors")
    torch.testing.assert_close(dict(loaded.state_dict()), expected, rtol=0, atol=0)


@pytest.mark.parametrize("call", ["sync", "finish"])
def test_weights_loaded_after_a_sync_outlast_a_sync_that_brings_nothing(call):
    model = make_mlp(nn.BatchNorm1d(8))
    optimizer = LocalOptimizer(model, fewsync.DiLoCo(), sync_every=2)
    best = copy.deepcopy(train(model, optimizer, DATA[0], 2))
    train(model, optimizer, DATA[0], 4).load_state_dict(best.state_dict())
    getattr(optimizer, call)()
    assert_same_model(model, best, tolerance=0)


def test_stepping_only_the_inner_optimizer_is_an_error_and_keeps_the_weights():
    model = make_mlp()
    inner = torch.optim.AdamW(model.parameters())
    optimizer = LocalOptimizer(model, fewsync.DiLoCo(), sync_every=2, inner=inner)
    trained = copy.deepcopy(train(model, inner, DATA[0], 3))
    with pytest.raises(fewsync.InputError, match=r"inner optimizer took 3 steps.*trained alone"):
        optimizer.finish()
    assert_same_model(model, trained, tolerance=0)
