"""What trains in a plain loop trains under `LocalOptimizer`, to the same weights."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import fewsync
from fewsync import LocalOptimizer, rules
from tests.awkward import PARTS, WIDTH, Layer
from tests.distributed.loops import DATA, train, train_with_closure
from tests.support import assert_same_model, make_mlp


def build(name):
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch deprecates weight_norm and TorchScript.
        return nn.Sequential(nn.Linear(4, WIDTH).double(), PARTS[name](), nn.Tanh(), Layer())


def sgd(model, momentum=0.9):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=momentum)


TRAINED = [name for name in PARTS if name != "Reassigned"]
WAYS = {
    "plain step": (lambda m: {"algorithm": fewsync.FedAvg()}, 0),
    "rule": (
        lambda m: {"algorithm": fewsync.Composed(worker=rules.HeavyBall(), state="keep")},
        0.9,
    ),
    "inner": (lambda m: {"algorithm": fewsync.LocalSGDM(clip_norm=1e9), "inner": sgd(m)}, 0.9),
}


@pytest.mark.parametrize("loop", [train, train_with_closure])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", TRAINED)
def test_alone_it_is_the_plain_loop(name, way, loop):
    (options, momentum), ours, theirs = WAYS[way], build(name), build(name)
    optimizer = LocalOptimizer(ours, sync_every=2, **options(ours))
    loop(ours, optimizer, DATA[0], 5)
    optimizer.finish()
    loop(theirs, sgd(theirs, momentum), DATA[0], 5)
    assert_same_model(ours, theirs)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", [name for name in TRAINED if name not in ("Teacher", "Renormed")])
def test_two_ranks_are_two_plain_loops_averaged(name, way, two_ranks):
    options, momentum = WAYS[way]

    def work(rank):
        model = build(name)
        train(model, LocalOptimizer(model, sync_every=3, **options(model)), DATA[rank], 3)
        return model.state_dict()

    models = [build(name), build(name)]
    first, second = (
        train(model, sgd(model, momentum), DATA[rank], 3).state_dict()
        for rank, model in enumerate(models)
    )
    expected = {key: ((first[key] + second[key]) / 2).to(first[key].dtype) for key in first}
    for found in two_ranks(work):
        torch.testing.assert_close(dict(found), expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("name", ["Resized", "pruned", "scripted", "tied_by_memory", "MaxNorm"])
def test_resuming_is_exact(name):
    runs = [(m, LocalOptimizer(m, fewsync.DiLoCo(), sync_every=2)) for m in map(build, [name] * 2)]
    train(*runs[0], DATA[0], 3)
    runs[1][0](DATA[0][0])  # so that its buffers have their sizes
    for old, new in zip(*runs, strict=True):
        new.load_state_dict(copy.deepcopy(old.state_dict()))
    assert_same_model(*(train(*run, DATA[0], 4) for run in runs), tolerance=0)


@pytest.mark.parametrize("name", ["ChannelsLast", "Spectral"])
def test_lbfgs_reaches_parameters_outside_the_flat_vector(name):
    def lbfgs(model):
        return torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)

    ours, theirs = build(name), build(name)
    optimizer = LocalOptimizer(ours, fewsync.FedAvg(), sync_every=2, inner=lbfgs(ours))
    train_with_closure(ours, optimizer, DATA[0], 3)
    for parameter in theirs.parameters():  # torch's own takes contiguous ones only.
        parameter.data = parameter.data.contiguous()
    train_with_closure(theirs, lbfgs(theirs), DATA[0], 3)
    assert_same_model(ours, theirs, tolerance=1e-7)


def test_pruning_may_begin_and_end_in_mid_round():
    ours, theirs = make_mlp(), make_mlp()
    local = LocalOptimizer(ours, fewsync.FedAvg(), sync_every=2)
    for model, optimizer in ((ours, local), (theirs, sgd(theirs, 0))):
        train(model, optimizer, DATA[0], 1)
        prune.l1_unstructured(model[0], "weight", 0.5)
        train(model, optimizer, DATA[0], 2)
        prune.remove(model[0], "weight")
        with local.shared_model():
            model(DATA[0][0])
        train(model, optimizer, DATA[0], 2)
    assert_same_model(ours, theirs)


def test_a_replaced_parameter_is_refused():
    model = build("Reassigned")
    with pytest.raises(fewsync.InputError, match=r"1\.weight was unfrozen, added or replaced"):
        train(model, LocalOptimizer(model, fewsync.FedAvg(), sync_every=1), DATA[0], 1)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("trains_at_first", [False, True])
def test_freezing_or_unfreezing_is_refused_until_there_is_a_new_optimizer(trains_at_first, way):
    model, options = make_mlp(), WAYS[way][0]
    layer = model[0].requires_grad_(trains_at_first)
    optimizer = LocalOptimizer(model, sync_every=4, **options(model))
    train(model, optimizer, DATA[0], 2)
    layer.requires_grad_(not trains_at_first)
    before = copy.deepcopy(model)
    with pytest.raises(fewsync.InputError, match=r"0\.weight was (un)?frozen"):
        train(model, optimizer, DATA[0], 1)
    optimizer.finish()
    assert_same_model(model, before, tolerance=1e-15)
    before = layer.weight.clone()
    train(model, LocalOptimizer(model, sync_every=1, **options(model)), DATA[0], 2)
    assert layer.weight.equal(before) == trains_at_first


def test_a_checkpoint_of_another_model_is_refused_by_the_tensors_name():
    old, new = (LocalOptimizer(nn.Linear(n, 2), fewsync.FedAvg(), sync_every=2) for n in (28, 33))
    with pytest.raises(fewsync.InputError, match=r"weight was \[2, 28\].* now \[2, 33\]"):
        new.load_state_dict(old.state_dict())


def test_a_buffer_whose_size_differs_between_ranks_is_named(two_ranks):
    def work(rank):
        model = make_mlp()
        model.register_buffer("cache", torch.zeros(1))
        optimizer = LocalOptimizer(model, fewsync.FedAvg(), sync_every=1)
        model.cache = torch.zeros(2 + rank)
        with pytest.raises(fewsync.InputError, match=r"buffer cache, \[2\] and \[3\]"):
            train(model, optimizer, DATA[rank], 1)

    two_ranks(work)


@pytest.mark.parametrize("way", WAYS)
def test_an_edit_of_half_precision_weights_reaches_their_master_copy(way):
    model = make_mlp().bfloat16()
    optimizer = LocalOptimizer(model, sync_every=9, **WAYS[way][0](model))
    train(model, optimizer, (DATA[0][0].bfloat16(), DATA[0][1]), 2)
    model[0].weight.data[0] = 0
    expected = copy.deepcopy(model)
    optimizer.finish()
    assert_same_model(model, expected, tolerance=0)


def test_a_sparse_buffer_stays_as_it_is(two_ranks):
    def work(rank):
        model = nn.Linear(4, 1)
        model.register_buffer("edges", torch.eye(4).to_sparse())
        optimizer = fewsync.LocalOptimizer(model, fewsync.FedAvg(), sync_every=1)
        model(model.edges @ torch.full((4, 4), rank + 1.0)).sum().backward()
        optimizer.step()
        optimizer.finish()
        return model.weight.detach(), model.edges.to_dense()

    first, second = two_ranks(work)
    torch.testing.assert_close(first, (second[0], torch.eye(4)))
