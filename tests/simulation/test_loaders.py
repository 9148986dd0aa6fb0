"""DataLoaders, `collate_fn`, `drop_last`, and examples that are dicts."""

import pytest
import torch
from torch import nn
from torch.utils import data

import fewsync
from tests.support import ENGINES, assert_same_model, make_clients, make_mlp, plain_fedavg

every_engine = pytest.mark.parametrize("engine", ENGINES)


def run(model, clients, **options):
    return fewsync.simulate(model, clients, fewsync.FedAvg(), **{"rounds": 2} | options)


def steps(clients, **options):
    return run(make_mlp(), clients, **options).history[0]["gradient_evaluations"]


def test_a_loader_gives_its_settings_unless_they_are_given():
    loader = data.DataLoader(data.TensorDataset(*make_clients([103])[0]), 10, drop_last=True)
    assert steps([loader]) == 10
    assert steps([loader], drop_last=False) == 11
    assert steps([loader], batch_size=50) == 2


def test_a_shuffling_loader_of_a_subset_equals_its_rows():
    ((inputs, targets),), rows = make_clients([20]), [3, 5, 8, 9, 11, 19]
    sampler = data.SubsetRandomSampler(rows)
    loader = data.DataLoader(data.TensorDataset(inputs, targets), 4, sampler=sampler)
    expected = run(make_mlp(), [(inputs[rows], targets[rows])], batch_size=4)
    assert_same_model(run(make_mlp(), [loader]).model, expected.model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": data.WeightedRandomSampler([1] * 6, 6)}, "WeightedRandomSampler"),
        ({"sampler": data.RandomSampler(range(6), replacement=True)}, "RandomSampler"),
        ({"batch_sampler": [[0, 1], [2, 3]]}, "batch_sampler"),
    ],
)
def test_a_sampler_that_cannot_be_followed_is_refused(options, message):
    with pytest.raises(fewsync.InputError, match=message):
        steps([data.DataLoader(data.TensorDataset(*make_clients([6])[0]), **options)])


def pad(items):
    sentences, labels = zip(*items, strict=True)
    return nn.utils.rnn.pad_sequence(sentences, batch_first=True), torch.tensor(labels)


class Bag(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens).sum(1)


@every_engine
def test_sentences_of_unequal_length(engine):
    torch.manual_seed(0)
    model = Bag(9, 3, padding_idx=0).double()
    clients = [[(torch.randint(1, 9, (2 + i,)), i % 3) for i in range(n)] for n in (5, 7, 7)]
    expected = run(model, list(map(pad, clients)), batch_size=3, test=pad(clients[1]))
    found = run(model, clients, batch_size=3, collate_fn=pad, test=clients[1], engine=engine)
    assert_same_model(found.model, expected.model)
    assert found.history[-1]["test_loss"] == pytest.approx(expected.history[-1]["test_loss"])
    with pytest.raises(fewsync.InputError, match="collate_fn"):
        run(model, clients)


@pytest.mark.parametrize("keys", [("img", "label"), ("features", "species"), ("x", "y")])
def test_dict_examples_under_any_names(keys):
    clients = make_clients([5, 9])
    rows = [
        [{keys[0]: x.tolist(), keys[1]: int(y), "note": "text"} for x, y in zip(*pair, strict=True)]
        for pair in clients
    ]
    assert_same_model(*(run(make_mlp(), each, batch_size=4).model for each in (rows, clients)))


@every_engine
def test_drop_last_serves_batchnorm(engine, caplog):
    model, clients = make_mlp(nn.BatchNorm1d(8)), make_clients([8, 9, 3])
    with pytest.raises(fewsync.InputError, match=r"client 1 .*drop_last=True"):
        run(model, clients, batch_size=4)
    record = run(model, clients, batch_size=4, drop_last=True, engine=engine).history[0]
    assert (record["participants"], record["gradient_evaluations"]) == (2, 4)
    assert "leaves out client 2" in caplog.text


def test_drop_last_cannot_change_on_resuming(tmp_path):
    run(make_mlp(), make_clients([9]), batch_size=4, checkpoint=tmp_path)
    with pytest.raises(fewsync.InputError, match="drop_last changed"):
        run(
            make_mlp(),
            make_clients([9]),
            batch_size=4,
            checkpoint=tmp_path,
            resume=True,
            drop_last=True,
        )


class Graph(nn.Linear):
    def forward(self, pair):
        features, links = pair
        hidden = super().forward(features)
        if links.is_floating_point():
            return links @ hidden
        return hidden.index_add(0, links[0], hidden[links[1]])


@every_engine
@pytest.mark.parametrize("form", ["adjacency", "edges"])
def test_a_full_batch_keeps_its_order(form, engine):
    torch.manual_seed(0)
    links = {
        "adjacency": lambda n: torch.rand(n, n).double(),
        "edges": lambda n: torch.randint(n, (2, 15)),
    }
    model = Graph(4, 3).double()
    clients = [((x, links[form](len(x))), y) for x, y in make_clients([6, 9])]
    found = run(model, clients, batch_size=None, engine=engine, test=clients[0])
    assert_same_model(found.model, plain_fedavg(model, clients, 2, 1, lr=0.1))


@every_engine
def test_a_bad_label_in_a_data_set_is_named_and_no_round_is_lost(engine, tmp_path):
    clients = [list(zip(*pair, strict=True)) for pair in make_clients([9, 9, 8])]
    clients[2][7] = clients[2][7][0], torch.tensor(3)
    options = {"sampler": lambda number, _: [0, number], "checkpoint": tmp_path, "engine": engine}
    with pytest.raises(fewsync.InputError, match="label 3 in client 2"):
        run(make_mlp(), clients, **options)
    assert run(make_mlp(), clients, rounds=1, resume=True, **options).round == 1


@every_engine
@pytest.mark.parametrize("token", [9, -1])
@pytest.mark.falls_back
def test_a_token_out_of_range_is_named(token, engine):
    clients = [(torch.randint(9, (12, 2)), torch.randint(3, (12,))) for _ in range(3)]
    clients[1][0][11, 0] = token
    with pytest.raises(fewsync.InputError, match="client 1 is out of"):
        run(Bag(9, 3), clients, engine=engine)
