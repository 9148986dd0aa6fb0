"""Models of the kinds that other simulators get wrong."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint

import fewsync
from fewsync.adapters.batch import Batch
from fewsync.adapters.objective import Objective
from fewsync.algorithms.catalogue import ALGORITHMS
from tests.support import (
    ENGINES,
    Tables,
    assert_same_model,
    flat,
    make_clients,
    make_mlp,
    plain_fedavg,
)

every_engine = pytest.mark.parametrize("engine", ENGINES)
FULL = {"rounds": 2, "local_steps": 3, "batch_size": None}


def trained(model, clients, algorithm=None, **options):
    return fewsync.simulate(model, clients, algorithm or fewsync.FedAvg(), **FULL | options).model


@every_engine
def test_batchnorm_statistics_bypass_the_server_rule(engine):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)).double()
    clients = [(x * 0.01, y) for x, y in make_clients([5, 20, 20])]
    result = trained(model, clients, fewsync.FedAdam(server_lr=1), rounds=4, engine=engine)
    share = 1 - 0.9**12
    mean = sum(x.mean(0) * len(x) for x, _ in clients) / 45
    variance = sum(x.var(0) * len(x) for x, _ in clients) / 45
    torch.testing.assert_close(result[0].running_mean, share * mean)
    torch.testing.assert_close(result[0].running_var, share * variance + 1 - share)
    assert result[0].num_batches_tracked == 12


class OddBuffers(nn.Module):
    def __init__(self, momentum=None):
        super().__init__()
        self.norm, self.linear = nn.BatchNorm1d(4, momentum=momentum), nn.Linear(4, 3)
        self.register_buffer("count", torch.tensor(2**60))
        self.register_buffer("mask", torch.tensor([True, False, True, True]))
        self.register_buffer("barrier", torch.tensor([0.0, -torch.inf]))
        self.register_buffer("rotation", torch.tensor([0.6 + 0.8j]))
        self.register_buffer("scratch", torch.zeros(()), persistent=False)

    def forward(self, x):
        if self.training:
            self.count = self.count + 1
            self.scratch += 1
        return self.linear(self.norm(x) * self.mask * self.scratch)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_keeps_odd_buffers_valid(name):
    model = OddBuffers().double()
    result = trained(model, make_clients([6, 6, 9]), fewsync.algorithm(name))
    before, after = model.state_dict(), result.state_dict()
    assert [(n, t.shape, t.dtype) for n, t in before.items()] == [
        (n, t.shape, t.dtype) for n, t in after.items()
    ]
    assert result.count == 2**60 + (4 if name == "fafed" else 6)
    assert torch.equal(result.mask, model.mask)
    assert torch.equal(result.rotation, model.rotation)
    assert torch.equal(result.barrier, model.barrier)
    assert not torch.equal(flat(result), flat(model))


@every_engine
def test_replaced_and_unsaved_buffers_agree_across_engines(engine):
    model, clients = OddBuffers(momentum=0.1).double(), make_clients([6, 6, 9])
    del model.rotation  # No fast engine takes complex numbers.
    found = trained(model, clients, fewsync.FAFED(), engine=engine)
    assert_same_model(found, trained(model, clients, fewsync.FAFED(), engine="loop"))


class TiedLanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(100, 90), nn.Linear(90, 100, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.embedding(tokens).tanh() / 10).mT


@every_engine
@pytest.mark.parametrize("width", [4, 100])
def test_a_layer_used_twice(engine, width):
    layer = nn.Linear(width, width)
    model = nn.Sequential(layer, nn.ReLU(inplace=True), layer).double()
    before, clients = copy.deepcopy(model), make_clients([5, 7, 7], shape=(width,))
    result = trained(model, clients, engine=engine)
    assert_same_model(result, plain_fedavg(model, clients, 2, 3, lr=0.1))
    assert result[0] is result[2]
    assert_same_model(model, before, tolerance=0)


@every_engine
def test_a_tied_embedding_and_head(engine):
    model = TiedLanguageModel().double()
    clients = [(x, x.roll(1, 1)) for x in torch.randint(100, (12, 2)).split([3, 4, 5])]
    result = trained(model, clients, engine=engine)
    assert_same_model(result, plain_fedavg(model, clients, 2, 3, lr=0.1))
    assert result.head.weight is result.embedding.weight


@every_engine
def test_a_frozen_base_is_untouched_unsent_and_stateless(engine, tmp_path):
    from safetensors.torch import load_file

    model = make_mlp(width=50)
    model[0].requires_grad_(False)
    algorithm = fewsync.LocalAdam(weight_decay=0.1)
    options = {"engine": engine, "checkpoint": tmp_path, **FULL}
    result = fewsync.simulate(model, make_clients([5, 7]), algorithm, **options)
    assert torch.equal(result.model[0].weight, model[0].weight)
    assert not result.model[0].weight.requires_grad
    assert result.history[0]["bytes_up"] == result.history[0]["bytes_down"] == 2 * 3 * 153 * 8
    assert {t.numel() for t in load_file(tmp_path / "checkpoint.safetensors").values()} == {153}


@every_engine
def test_a_parameter_without_a_gradient(engine):
    model, clients = make_mlp(), make_clients([5, 7])
    model[0].unused = nn.Linear(100, 100).double()
    found = trained(model, clients, engine=engine)
    assert_same_model(found, plain_fedavg(model, clients, 2, 3, lr=0.1))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(4, 3), nn.Linear(4, 3)

    def forward(self, x):
        return self.left(x) if x.sum() > 0 else self.right(x)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 5, batch_first=True), nn.Linear(5, 3)

    def forward(self, x):
        return self.head(self.lstm(x[..., None])[0][:, -1])


@pytest.mark.parametrize("kind", [Branching, Recurrent])
def test_what_cannot_be_batched_takes_the_loop_and_says_so_once(kind, caplog):
    model, clients = kind().double(), make_clients([5, 7, 9, 4])
    result = fewsync.simulate(model, clients, fewsync.FedAvg(), **FULL)
    assert_same_model(result.model, plain_fedavg(model, clients, 2, 3, lr=0.1))
    assert result.engine == "loop"
    (line,) = caplog.messages
    assert "loop" in line
    assert "\n" not in line


def test_forcing_an_engine_that_cannot_run_is_an_error():
    with pytest.raises(fewsync.InputError, match="cannot be batched"):
        trained(Branching().double(), make_clients([5, 7]), engine="batched")


class Noise(nn.Module):
    def forward(self, x):
        return x + 0.1 * (torch.randn_like(x) + random.random() + np.random.rand())


class CheckpointedDropout(nn.Module):
    def forward(self, x):
        return checkpoint(lambda x: F.dropout(x, 0.5).square(), x, use_reentrant=False)


@pytest.mark.parametrize(
    ("layer", "engine"),
    [*((nn.Dropout(), e) for e in ENGINES), (Noise(), "auto"), (CheckpointedDropout(), "auto")],
)
def test_draws_differ_between_clients_and_repeat_by_seed(layer, engine):
    model, twins = make_mlp(layer), make_clients([1]) * 2

    def run(seed, workers):
        options = {"engine": engine, "seed": seed, "workers": workers, "diagnostics": True}
        return fewsync.simulate(model, twins, fewsync.FedAvg(), **FULL | options)

    first = run(0, workers=1)
    assert first.history[0]["drift"] > 1e-6
    assert_same_model(run(0, workers=2).model, first.model, tolerance=1e-12)
    assert not torch.equal(flat(run(1, workers=1).model), flat(first.model))


def test_dropout_masks_are_the_same_on_every_engine():
    model = make_mlp(nn.Dropout(0.3), nn.Dropout(0.2, inplace=True))
    clients, options = make_clients([3, 9, 14]), {"batch_size": 4, "local_steps": None}
    found = trained(model, clients, engine="batched", **options)
    assert_same_model(found, trained(model, clients, engine="loop", **options))


@pytest.mark.parametrize("layer", [nn.Dropout(), Noise()])
def test_two_gradients_of_one_step_share_their_draws(layer):
    gaps = []

    class Twice(fewsync.FedAvg):
        def step(self, worker, gradient):
            gaps.append((gradient(worker.y).clone() - gradient(worker.y)).abs().max())

    trained(make_mlp(layer), make_clients([5, 5, 5]), Twice())
    assert max(gaps) == 0


def test_global_generators_neither_matter_nor_move():
    model, clients = make_mlp(Noise()), make_clients([9, 9, 9, 9])

    def run(disturbance, **options):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(disturbance)
        result = trained(model, clients, rounds=4, clients_per_round=2, test=clients[0], **options)
        return flat(result), (torch.rand(1).item(), random.random(), np.random.rand())

    first, draws = run(1, eval_every=1)
    assert torch.equal(first, run(2, eval_every=3)[0])
    untouched = torch.rand(1, generator=torch.Generator().manual_seed(1)).item()
    assert draws == (untouched, random.Random(1).random(), np.random.RandomState(1).rand())


def test_fedadamom_leaves_the_model_alone_when_every_update_is_zero():
    model = make_mlp()
    result = trained(
        model, make_clients([5, 5]), fewsync.FedAdamom(), loss=lambda o, _: 0 * o.sum()
    )
    assert_same_model(result, model, tolerance=0)


def test_a_layer_put_in_eval_mode_stays_so_but_a_whole_model_trains():
    model, clients = make_mlp(nn.BatchNorm1d(8)), make_clients([5, 5])
    model[1].eval()
    assert not trained(model, clients)[1].running_mean.any()
    assert trained(model.eval(), clients)[1].running_mean.all()


@every_engine
@pytest.mark.falls_back
def test_half_precision_models_keep_their_dtype_and_their_small_steps(engine):
    model = nn.Linear(1, 1, bias=False).bfloat16()
    nn.init.ones_(model.weight)
    clients = [(torch.ones(2, 1).bfloat16(), torch.ones(2))] * 2
    options = {"loss": lambda output, _: output.mean(), "local_steps": 10, "rounds": 10}
    result = trained(model, clients, fewsync.FedAvg(lr=1e-4), engine=engine, **options)
    assert torch.equal(result.weight, torch.tensor([[0.99]]).bfloat16())


@every_engine
@pytest.mark.falls_back
def test_autocast_is_close_to_float32_and_not_equal(engine):
    model = make_mlp(nn.Linear(100, 100), width=100).float()
    clients = make_clients([5, 7, 9], dtype=torch.float32)
    exact, coarse = (
        flat(trained(model, clients, engine=engine, autocast=a)) for a in (False, True)
    )
    assert 1e-4 < (coarse - exact).norm() / (exact - flat(model)).norm() < 0.05


def test_simulating_inside_no_grad_still_trains():
    model, clients = make_mlp(), make_clients([5, 7, 9])
    with torch.no_grad():
        found = trained(model, clients)
    assert_same_model(found, plain_fedavg(model, clients, 2, 3, lr=0.1))


@pytest.mark.parametrize("start", [torch.zeros(0), None], ids=["resized", "made"])
def test_stale_clients_do_not_add_a_new_buffer_to_itself(start):
    model, algorithm = make_mlp(Tables(start)), fewsync.FedBuff(concurrency=6)
    result = fewsync.simulate(
        model, make_clients([4] * 8), algorithm, clients_per_round=2, rounds=6
    )
    assert result.history[1]["staleness"] == 1
    torch.testing.assert_close(result.model[1].order, torch.arange(8))
    torch.testing.assert_close(result.model[1].scale, torch.arange(8) / 2)


def test_a_way_of_calling_the_model_that_fails_draws_nothing():
    class Noisy(nn.Linear):
        def forward(self, x, **unused):
            return {"logits": super().forward(x) + torch.randn(len(x), 3)}

    model, ((x, y),) = Noisy(4, 3).double(), make_clients([5])
    torch.manual_seed(0)
    expected = F.cross_entropy(model(x)["logits"], y)
    torch.manual_seed(0)
    assert Objective(F.cross_entropy)(model, F.cross_entropy, Batch.of(x, y))[1] == expected


@pytest.mark.parametrize("kind", ["logits", "own loss"])
def test_a_model_whose_signature_is_clear_is_called_once(kind):
    class Wrapped(nn.Linear):
        def forward(self, x):
            return {"logits": super().forward(x)}

    class OwnLoss(nn.Linear):
        def forward(self, x, labels=None):
            return {"loss": F.cross_entropy(super().forward(x), labels)}

    model, calls = (Wrapped if kind == "logits" else OwnLoss)(4, 3).double(), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    ((x, y),) = make_clients([5])
    found = Objective(F.cross_entropy)(model, F.cross_entropy, Batch.of(x, y))[1]
    assert (found, calls) == (F.cross_entropy(F.linear(x, model.weight, model.bias), y), [1])


@pytest.mark.parametrize("only_in_training", [False, True])
def test_a_model_that_returns_logits_without_labels_trains_on_its_own_loss(only_in_training):
    def smoothed(output, target):
        return F.cross_entropy(output, target, label_smoothing=0.3)

    class Either(nn.Sequential):
        def forward(self, x, labels=None):
            logits = super().forward(x)
            has_loss = labels is not None and (self.training or not only_in_training)
            return smoothed(logits, labels) if has_loss else logits

    clients = make_clients([5, 7])
    options = {"test": clients[0], "engine": "loop", **FULL}
    result = fewsync.simulate(Either(*make_mlp()), clients, fewsync.FedAvg(), **options)
    expected = plain_fedavg(make_mlp(), clients, 2, 3, smoothed, lr=0.1)
    assert_same_model(result.model, expected)
    logits, targets = expected(clients[0][0]), clients[0][1]
    loss = (F.cross_entropy if only_in_training else smoothed)(logits, targets)
    assert result.history[-1]["test_loss"] == pytest.approx(loss.item())
    right = (logits.argmax(1) == targets).double().mean()
    assert result.history[-1]["test_accuracy"] == pytest.approx(right.item())


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_a_sparse_buffer(layout, tmp_path):
    class Mixes(nn.Module):
        def __init__(self, edges):
            super().__init__()
            self.register_buffer("edges", edges)

        def forward(self, x):
            return (self.edges @ x.T).T

    edges, clients = torch.ones(8, 8).tril(), make_clients([5, 7])
    sparse = make_mlp(Mixes(edges.to_sparse(layout=layout)))
    found = trained(sparse, clients, test=clients[0], checkpoint=tmp_path)
    torch.testing.assert_close(flat(found), flat(trained(make_mlp(Mixes(edges)), clients)))
    assert load_file(tmp_path / "model.safetensors").keys() >= dict(found.named_parameters()).keys()


@every_engine
def test_a_model_with_marks_for_the_profiler(engine):
    model, clients = make_mlp(), make_clients([5, 7])
    found = trained(nn.DataParallel(model), clients, engine=engine)
    assert_same_model(found.module, trained(model, clients))
