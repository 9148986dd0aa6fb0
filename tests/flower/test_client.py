"""What `train` does with batches, inputs and randomness."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fewsync
from fewsync.flower import to_record, train
from tests.flower.support import (
    STEPS,
    Grid,
    federate,
    fewsync_grid,
    first_messages,
    simulate,
    strategy_for,
)
from tests.support import assert_same_model, make_clients, make_mlp


def run_node(model, batches, algorithm=None, rounds=1, **options):
    algorithm = algorithm or fewsync.FedAvg()

    def app(message, context):
        local = copy.deepcopy(model)
        return train(message, context, algorithm, local, batches, **{"examples": 9} | options)

    return federate(algorithm, model, Grid([app]), rounds)


@pytest.mark.parametrize(
    ("options", "sizes"),
    [({}, [4, 3, 2]), ({"local_epochs": 2}, [4, 3, 2] * 2), ({"local_steps": 4}, [4, 3, 2, 4])],
)
def test_each_batch_is_one_step(options, sizes):
    model, seen = make_mlp(), []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    run_node(model, make_clients([4, 3, 2]), **options)
    assert seen == sizes


def test_both_of_a_steps_gradients_see_one_dropout_mask():
    model, masks = make_mlp(nn.Dropout(0.5)).eval(), []
    model[1].register_forward_hook(lambda _, inputs, output: masks.append(output == 0))
    run_node(model, make_clients([9]), fewsync.FAFED(), rounds=2, local_steps=2)
    _start_up, first, first_again, second, second_again = masks
    assert first.equal(first_again)
    assert second.equal(second_again)
    assert not first.equal(second)


def plain_sgd(model, batches, loss_of):
    model = copy.deepcopy(model).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
    return model


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def test_dropout_draws_what_a_plain_loop_draws():
    model, batches = make_mlp(nn.Dropout(0.5)), make_clients([4, 5])
    torch.manual_seed(1)
    found = run_node(model, batches)
    torch.manual_seed(1)
    assert_same_model(found, plain_sgd(model, batches, cross_entropy))


@pytest.mark.parametrize(("inputs", "targets"), [("img", "label"), ("pixels", "digit")])
def test_a_batch_may_be_a_dict(inputs, targets):
    model, batches = make_mlp(), make_clients([4, 5])
    found = run_node(model, [{targets: y, inputs: x, "name": ["a"] * len(y)} for x, y in batches])
    assert_same_model(found, plain_sgd(model, batches, cross_entropy))


def test_a_hugging_face_model_needs_no_adapter():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 11, "n_positions": 6, "n_embd": 8, "n_layer": 1, "n_head": 2}
    rates = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **rates)).eval()
    batches = [{"input_ids": ids, "labels": ids} for ids in torch.randint(11, (2, 3, 6))]
    expected = plain_sgd(model, batches, lambda model, batch: model(**batch).loss)
    assert_same_model(run_node(model, batches), expected, tolerance=1e-6)


def test_a_loss_may_take_the_model():
    def loss(output, target, model):
        return F.cross_entropy(output, target) + model[0].weight.abs().sum()

    model, batches = make_mlp(), make_clients([4, 5])
    expected = plain_sgd(model, batches, lambda model, b: loss(model(b[0]), b[1], model))
    assert_same_model(run_node(model, batches, loss=loss), expected)


def test_a_batch_without_labels_is_left_out_of_the_loss():
    model, (unlabelled, labelled) = make_mlp(), make_clients([4, 5])
    unlabelled[1].fill_(-100)
    algorithm, expected = fewsync.FedAvg(), cross_entropy(model, labelled).item()
    grid = Grid([lambda *call: train(*call, algorithm, model, [unlabelled, labelled], examples=9)])
    result = strategy_for(algorithm, model).start(grid, to_record(model.state_dict()), 1)
    assert result.train_metrics_clientapp[1]["train_loss"] == pytest.approx(expected)


def test_the_model_ends_as_the_local_one_in_its_own_memory():
    model, batches, algorithm = make_mlp(), make_clients([4, 5]), fewsync.FedAvg()
    expected, view = plain_sgd(model, batches, cross_entropy), model[0].weight.detach()
    grid = Grid([lambda *call: train(*call, algorithm, model, batches, examples=9)])
    grid.send_and_receive(first_messages(strategy_for(algorithm, model), model, nodes=1))
    assert_same_model(model, expected)
    assert view.equal(model[0].weight)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.dense = nn.Embedding(3, 3, sparse=True), nn.Linear(4, 3)
        self.unused = nn.Parameter(torch.ones(2))

    def forward(self, values, words):
        return self.dense(values) + self.words(words)


@pytest.mark.parametrize("pack", [tuple, lambda pair: {"words": pair[1], "values": pair[0]}])
def test_several_inputs_sparse_gradients_and_unused_parameters(pack):
    algorithm, model = fewsync.FedProx(), TwoInputs().double()
    clients = [(pack([x, y.roll(1)]), y) for x, y in make_clients([5, 8])]
    found = federate(algorithm, model, fewsync_grid(algorithm, model, clients), 2)
    assert_same_model(found, simulate(algorithm, model, clients, 2).model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"local_epochs": 1, "local_steps": 1}, "not both"),
        ({"local_epochs": 0}, "local_epochs must be at least 1"),
        ({"examples": -1}, "examples must be at least 0"),
        ({"local_steps": STEPS}, "Pass 2 over batches gave none"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(fewsync.InputError, match=message):
        run_node(make_mlp(), iter(make_clients([9])), **options)
