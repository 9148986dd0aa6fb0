"""What a callback changes acts from the next round, lasts through resuming, or is refused."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

import fewsync
from tests.support import assert_same_model, flat, make_clients, make_mlp, plain_fedavg

CLIENTS = make_clients([5, 7, 7])
engines = pytest.mark.parametrize("engine", ["loop", "batched", "compiled"])


def run(model, **options):
    defaults = {"rounds": 3, "local_steps": 2, "batch_size": None}
    return fewsync.simulate(model, CLIENTS, fewsync.FedAvg(), **defaults | options)


@dataclass
class Config:
    scale: float = 1.0


@dataclass(slots=True)
class Slotted:
    scale: float = 1.0


class Scaled(nn.Module):
    default = 1.0

    def __init__(self):
        super().__init__()
        self.tensor, self.array, self.long = torch.ones(()), np.ones(2000), [1.0] * 2000
        self.config, self.slotted = Config(), Slotted()
        self.frozen = nn.Parameter(torch.ones(()), requires_grad=False)
        self.register_buffer("sent", torch.ones(()))
        self.register_buffer("unsent", torch.ones(()), persistent=False)

    def forward(self, x):
        plain = self.default * self.array[-1].item() * self.long[-1]
        plain *= self.config.scale * self.slotted.scale
        return x * plain * self.tensor * self.frozen * self.sent * self.unsent


CHANGES = {
    "class default": lambda layer, v: setattr(layer, "default", v),
    "tensor": lambda layer, v: layer.tensor.data.fill_(v),
    "array": lambda layer, v: layer.array.fill(v),
    "long list": lambda layer, v: layer.long.__setitem__(-1, v),
    "config": lambda layer, v: setattr(layer.config, "scale", v),
    "slot": lambda layer, v: setattr(layer.slotted, "scale", v),
    "frozen weight": lambda layer, v: layer.frozen.fill_(v),
    "buffer": lambda layer, v: setattr(layer, "sent", torch.tensor(v).double()),
    "unsent buffer": lambda layer, v: layer.unsent.data.fill_(v),
}


def by_hand(model, change, loss=F.cross_entropy):
    for number in (1, 2, 3):
        model = plain_fedavg(model, CLIENTS, 1, 2, loss, lr=0.1)
        change(model, number)
    return model


@engines
@pytest.mark.parametrize("whose", ["shown", "caller's"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_value_acts(name, whose, engine):
    model, change = make_mlp(Scaled()), CHANGES[name]

    def callback(record, shown):
        change((shown if whose == "shown" else model)[1], 1.0 + record["round"])

    expected = by_hand(make_mlp(Scaled()), lambda m, number: change(m[1], 1.0 + number))
    found = run(model, callbacks=[callback], engine=engine).model
    torch.testing.assert_close(flat(found), flat(expected))


@engines
def test_changes_to_the_loss_and_to_the_shown_model_both_act(engine):
    def change(model, loss, number):
        loss.weight[0] += 1
        if number == 1:
            model[1].default = 3.0

    mine, theirs = (nn.CrossEntropyLoss(torch.ones(3).double()) for _ in range(2))
    expected = by_hand(make_mlp(Scaled()), lambda m, number: change(m, theirs, number), theirs)
    callbacks = [lambda record, model: change(model, mine, record["round"])]
    found = run(make_mlp(Scaled()), loss=mine, callbacks=callbacks, engine=engine)
    assert_same_model(found.model, expected)


@engines
def test_changed_weights_act(engine):
    def clamp(model, _):
        model[0].weight.data.clamp_(-0.2, 0.2)

    found = run(make_mlp(), callbacks=[lambda _, model: clamp(model, _)], engine=engine)
    assert_same_model(found.model, by_hand(make_mlp(), clamp))


def test_a_callback_may_copy_the_weights_into_the_callers_model():
    model = make_mlp(nn.BatchNorm1d(8), Scaled())

    def keep(record, shown):
        if record["round"] == 1:
            model.load_state_dict(shown.state_dict())

    expected = run(make_mlp(nn.BatchNorm1d(8), Scaled())).model
    assert_same_model(run(model, callbacks=[keep]).model, expected)


@engines
@pytest.mark.parametrize("whose", ["shown", "caller's"])
@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[1].requires_grad_(True),
        lambda model: model[0].requires_grad_(False),
        lambda model: (model[1].requires_grad_(True), model[2].requires_grad_(False)),
        lambda model: prune.l1_unstructured(model[0], "weight", 0.5),
        lambda model: model.__setitem__(4, nn.Linear(8, 5).double()),
    ],
    ids=["unfreeze", "freeze", "swap", "prune", "resize"],
)
def test_a_change_in_what_trains_is_refused(change, whose, engine, tmp_path):
    model = make_mlp(nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8))
    callbacks = [lambda record, shown: change(shown if whose == "shown" else model)]
    with pytest.raises(fewsync.InputError, match=r"\d\.(weight|bias) has been frozen.*in stages"):
        run(model, callbacks=callbacks, engine=engine, checkpoint=tmp_path)


def test_a_change_to_a_personal_tensor_is_refused():
    with pytest.raises(fewsync.InputError, match="changed a personal tensor"):
        run(make_mlp(), personal=["2.*"], callbacks=[lambda _, m: m[2].bias.data.zero_()])


@pytest.mark.parametrize("name", sorted(CHANGES.keys() - {"slot"}))
def test_resuming_restores_a_changed_value(name, tmp_path):
    callbacks = [lambda record, model: CHANGES[name](model[1], 1.0 + record["round"])]
    job = {"callbacks": callbacks, "engine": "loop"}
    for rounds in (2, 3, 4):
        resumed = run(make_mlp(Scaled()), rounds=rounds, checkpoint=tmp_path, resume=True, **job)
    assert_same_model(resumed.model, run(make_mlp(Scaled()), rounds=4, **job).model, tolerance=0)


def test_resuming_after_an_interrupt_undoes_the_changes_of_the_lost_round(tmp_path):
    def interrupt(record, model):
        if record["round"] == 3 and not (tmp_path / "seen").exists():
            (tmp_path / "seen").touch()
            raise KeyboardInterrupt

    job = {"rounds": 4, "callbacks": [anneal, interrupt], "engine": "loop"}
    with pytest.raises(KeyboardInterrupt):
        run(make_mlp(Scaled()), checkpoint=tmp_path / "run", **job)
    resumed = run(make_mlp(Scaled()), checkpoint=tmp_path / "run", resume=True, **job)
    assert_same_model(resumed.model, run(make_mlp(Scaled()), **job).model, tolerance=0)


@pytest.mark.parametrize("what", ["schedule", "hook"])
def test_resuming_is_refused_after_a_change_that_cannot_be_stored(what, tmp_path):
    def start(rounds):
        factor = [1.0]

        def callback(record, model):
            if what == "schedule":
                factor[0] /= 2
            else:
                model[0].register_forward_hook(lambda module, inputs, output: output / 2)

        job = {"lr_schedule": lambda round: factor[0], "callbacks": [callback], "resume": True}
        return run(make_mlp(), rounds=rounds, checkpoint=tmp_path, **job)

    start(2)
    with pytest.raises(fewsync.InputError, match="checkpoint cannot hold"):
        start(4)


@pytest.mark.parametrize("what", ["number", "class weights", "buffer"])
def test_a_callback_goes_on_from_the_value_that_it_left_in_the_callers_objects(what, tmp_path):
    def start(rounds, **options):
        model, loss = make_mlp(Scaled()), nn.CrossEntropyLoss(torch.ones(3).double())

        def callback(record, shown):
            if what == "number":
                loss.label_smoothing += 0.1
            else:
                (model[1].sent if what == "buffer" else loss.weight[0]).add_(0.5)

        return run(model, loss=loss, callbacks=[callback], rounds=rounds, **options).model

    start(2, checkpoint=tmp_path)
    assert_same_model(start(4, checkpoint=tmp_path, resume=True), start(4), tolerance=0)


class Momentum:
    mean = 0

    def __call__(self, updates):
        self.mean = 0.9 * self.mean + updates.mean(0)
        return self.mean


class Annealer:
    value = 1.0

    def __call__(self, record, model):
        model[1].default = self.value = self.value * 0.9


def own_sampler():
    generator = np.random.default_rng(0)
    return lambda round, _: [generator.integers(3)]


def counting_loss():
    calls = [0]

    def loss(output, target):
        calls[0] += 1
        return F.cross_entropy(output, target) * min(1, calls[0] / 50)

    return loss


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"aggregator": Momentum()},
        lambda: {"callbacks": [Annealer()]},
        lambda: {"sampler": own_sampler()},
        lambda: {"loss": counting_loss()},
    ],
)
def test_state_that_a_new_process_would_lose_refuses_to_train_on(options, tmp_path):
    first = run(make_mlp(Scaled()), checkpoint=tmp_path, **options())
    again = run(make_mlp(Scaled()), checkpoint=tmp_path, resume=True, **options())
    assert_same_model(again.model, first.model, tolerance=0)
    with pytest.raises(fewsync.InputError, match="changed while the run trained"):
        run(make_mlp(Scaled()), rounds=5, checkpoint=tmp_path, resume=True, **options())


def test_activations_that_a_hook_keeps_are_no_state(tmp_path):
    def start(rounds, **options):
        model, kept = make_mlp(), {}
        model[0].register_forward_hook(lambda module, inputs, output: kept.update(h=output))

        def loss(output, target):
            return F.cross_entropy(output, target) + kept["h"].square().mean()

        return run(model, loss=loss, rounds=rounds, test=CLIENTS[0], **options).model

    start(2, checkpoint=tmp_path)
    assert_same_model(start(4, checkpoint=tmp_path, resume=True), start(4), tolerance=0)


def anneal(record, model):
    model[1].default = 1.0 + record["round"]


@pytest.mark.parametrize(("before", "after"), [([], [anneal]), ([anneal], [])])
def test_a_callback_that_acts_cannot_be_added_or_left_out(before, after, tmp_path):
    run(make_mlp(Scaled()), checkpoint=tmp_path, callbacks=before)
    with pytest.raises(fewsync.InputError, match="callback"):
        run(make_mlp(Scaled()), checkpoint=tmp_path, callbacks=after, resume=True)


def test_a_callback_that_watches_may_be_added_beside_one_that_acts(tmp_path):
    seen = []
    run(make_mlp(Scaled()), rounds=2, checkpoint=tmp_path, callbacks=[anneal])
    callbacks = [lambda record, model: seen.append(record["round"]), anneal]
    run(make_mlp(Scaled()), checkpoint=tmp_path, callbacks=callbacks, resume=True)
    assert seen == [3]


@engines
def test_a_teacher_that_a_callback_averages(engine):
    def trained(engine):
        teacher = make_mlp(seed=1)

        def loss(output, target):
            return F.cross_entropy(output + teacher[2].bias.detach(), target)

        def average(record, model):
            teacher[2].bias.data = 0.5 * teacher[2].bias.data + model[2].bias.data

        return run(make_mlp(), loss=loss, callbacks=[average], engine=engine, rounds=6).model

    assert_same_model(trained(engine), trained("loop"))


def test_a_change_to_the_clients_is_neither_ignored_nor_undone(tmp_path):
    def start(change, **options):
        clients = make_clients([5, 7])
        callbacks = [lambda record, model: change(clients)]
        return fewsync.simulate(
            make_mlp(), clients, fewsync.FedAvg(), callbacks=callbacks, **options
        )

    with pytest.raises(fewsync.InputError, match="UserList"):
        start(list.reverse)
    start(lambda clients: clients[0][1].zero_(), rounds=2, checkpoint=tmp_path)
    with pytest.raises(fewsync.InputError, match="the clients' data"):
        start(lambda clients: None, rounds=4, checkpoint=tmp_path, resume=True)


def test_runs_of_a_comparison_cannot_hand_on_a_changed_loss(tmp_path):
    loss = nn.CrossEntropyLoss()
    job = {"test": CLIENTS[0], "rounds": 2, "seeds": 1, "trials": 0, "jobs": 1, "out": tmp_path}
    callbacks = [lambda record, model: setattr(loss, "label_smoothing", 0.1)]
    with pytest.raises(fewsync.InputError, match="all runs of this comparison share"):
        fewsync.compare(make_mlp, CLIENTS, ["fedavg"], loss=loss, callbacks=callbacks, **job)


def test_a_comparison_refuses_an_added_callback_that_acts(tmp_path):
    job = {"test": CLIENTS[0], "rounds": 2, "seeds": 1, "trials": 0, "jobs": 1, "out": tmp_path}
    compare = partial(fewsync.compare, lambda: make_mlp(Scaled()), CLIENTS, ["fedavg"], **job)
    compare()
    with pytest.raises(fewsync.InputError, match="a callback changed"):
        compare(callbacks=[anneal])


def test_every_rank_follows_what_a_callback_changes(two_ranks):
    def callback(record, model):
        model[1].default = 1.0 + record["round"]
        model[0].weight.data.mul_(0.9)

    def work(rank):
        return flat(run(make_mlp(Scaled()), callbacks=[callback], engine="loop").model)

    for found in two_ranks(work):
        torch.testing.assert_close(found, work(0))
