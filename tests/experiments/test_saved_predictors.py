import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from fewsync import InputError, Predictor, data, load, models
from fewsync.data.encoder import Arrays, Categories, Characters, Encoder
from tests.command import fewsync

OWN = """
from torch import nn

class Own(nn.Module):
    def __init__(self, power=1):
        super().__init__()
        self.first, self.last, self.power = nn.Linear(2, 2), nn.Linear(2, 2), power
        self.last.weight = self.first.weight

    def forward(self, x):
        return self.last(self.first(x) ** self.power)
"""
TABLE = pd.DataFrame({"a": [1.5, 2, 7, 8] * 5, "b": [3, 1, 4, 2] * 5, "y": [*"yynn"] * 5})
IMAGES = Encoder(Arrays((1, 16, 16), (0.0,), (1.0,)), Categories("", (0, 1)))
TEXT = Encoder(Characters((4,)), Categories("", ("a", "b")))


@pytest.fixture
def encoder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    return data.read(TABLE, target="y").encoder


def own(**settings):
    exec(OWN, namespace := {"__name__": "__main__"})
    return namespace["Own"](**settings)


def changed_mlp():
    model = models.build("mlp", (2,), 2)
    model[2] = nn.LeakyReLU(0.3)
    return model


def tied():
    layer, norm = nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2, eps=0.5)
    norm(torch.randn(9, 2))
    return nn.Sequential(layer, nn.Sequential(norm, nn.GELU("tanh"), nn.Dropout()), layer)


def test_built_in_and_sequential_models_load_by_themselves(encoder):
    images = np.random.default_rng(0).normal(size=(3, 1, 16, 16))
    cases = [
        (changed_mlp(), encoder, TABLE),
        (tied().double(), encoder, TABLE),
        (nn.DataParallel(nn.Sequential(nn.DataParallel(tied()))).bfloat16(), encoder, TABLE),
        (models.build("celeba-cnn", (1, 16, 16), 2), IMAGES, images),
        (models.build("lstm", (4,), 2), TEXT, ["abba", "baab"]),
    ]
    for at, (model, known, examples) in enumerate(cases):
        state = torch.get_rng_state()
        Predictor(model, known).save(f"m{at}")
        loaded = load(f"m{at}")
        assert model.training
        assert torch.equal(state, torch.get_rng_state())
        assert loaded.encoder == known
        expected = Predictor(model, known).predict_proba(examples)
        pd.testing.assert_frame_equal(loaded.predict_proba(examples), expected, check_exact=True)
    again = load("m1").model
    assert again[0].weight is again[2].weight


def test_a_model_that_its_layers_do_not_describe_needs_its_code(encoder):
    hooked, patched, subclassed = changed_mlp(), changed_mlp(), changed_mlp()
    hooked[1].register_forward_hook(lambda *call: -call[2])
    patched[2].forward = torch.sin
    subclassed[4] = type("ReLU", (nn.ReLU,), {"forward": lambda _, x: x.cos()})()
    for at, model in enumerate([hooked, patched, subclassed]):
        Predictor(model, encoder).save(f"m{at}")
        with pytest.raises(InputError, match="runs no code"):
            load(f"m{at}")
        with pytest.raises(InputError, match="gives other outputs"):
            load(f"m{at}", changed_mlp())


def test_a_class_of_ones_own_reaches_the_command(encoder):
    predictor = Predictor(own().double(), encoder)
    predictor.save("m")
    Path("own_class.py").write_text(OWN)
    TABLE.to_csv("t.csv", index=False)
    assert "__main__:Own" in fewsync("predict m t.csv", code=2)
    fewsync("predict m t.csv --model own_class.py:Own --probabilities --out p.csv")
    np.testing.assert_allclose(
        pd.read_csv("p.csv").iloc[:, 2:], predictor.predict_proba(TABLE), 1e-9
    )
    with pytest.raises(InputError, match="gives other outputs"):
        load("m", own(power=2))
    with pytest.raises(InputError, match="does not fit"):
        load("m", changed_mlp())


def test_saving_loses_no_file(encoder):
    TABLE.assign(a=TABLE.a + 1).to_csv("t.csv", index=False)
    first, second = (Predictor(models.build("linear", (2,), 2), encoder) for _ in range(2))
    first.save("m")
    first.save("m")
    with pytest.raises(InputError, match="holds another predictor"):
        second.save("m")
    second.save("m", overwrite=True)
    assert load("m").model[1].weight.equal(second.model[1].weight)

    quick = "--model linear --clients 2 --rounds 1 --set engine=loop"
    fewsync(f"run --data t.csv {quick} --set start_from=m --out run")
    assert load("run").encoder == encoder
    with pytest.raises(InputError, match="holds a run"):
        first.save("run", overwrite=True)
    save_file({"mine": torch.ones(1)}, "model.safetensors")
    with pytest.raises(InputError, match="is no saved predictor"):
        first.save(".", overwrite=True)
    with pytest.raises(InputError, match="does not take the encoder's inputs"):
        Predictor(nn.Linear(3, 2), encoder).save("other")


def test_ranks_share_a_folder_and_the_first_one_keeps_its_buffers(encoder, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    model = tied()
    for rank in "102":
        monkeypatch.setenv("RANK", rank)
        model[1][0].running_mean.fill_(int(rank))
        Predictor(model, encoder).save("m")
    assert not load("m").model[1][0].running_mean.any()
    with pytest.raises(InputError, match="finish"):
        Predictor(tied(), encoder).save("m")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(Predictor(model, None).save, ["at once"] * 3))
    assert load("at once").model[0].weight.equal(model[0].weight)


@pytest.mark.parametrize(
    "layer",
    [
        {"type": "DataParallel", "settings": {}},
        {"type": "Linear", "settings": {"in_features": 2, "out_features": 2, "device": "cpu"}},
        {"type": "Linear", "settings": {"in_features": 10**6, "out_features": 10**6}},
        {"built_in": "own.py:Own", "shape": [2], "outputs": 2},
    ],
)
def test_an_edited_file_builds_only_plain_layers_of_its_own_size(encoder, layer):
    Predictor(nn.Linear(2, 2), encoder).save(".")
    with safe_open("model.safetensors", "pt") as file:
        saved = json.loads(file.metadata()["predictor"]) | {"architecture": layer}
    weights = {name: x.clone() for name, x in load_file("model.safetensors").items()}
    save_file(weights, "model.safetensors", {"predictor": json.dumps(saved)})
    with pytest.raises(InputError):
        load(".")
