"""What `train` does with batches, inputs and randomness."""

import copy

import pytest
import torch
from torch import nn

import fewsync
from fewsync.flower import train
from tests.flower.support import STEPS, Grid, federate, fewsync_grid, simulate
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
