import io
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from fewsync import FewsyncError, InputError, Predictor, load
from fewsync.data.holdout import held_out
from tests.command import assert_same_weights, fewsync, history, read

STORED = Path(__file__).parents[1] / "stored"
QUICK = "--model linear --clients 2 --rounds 2 --set engine=loop --algorithm fedavg"


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(50, 9, 100), "colour": rng.choice([*"rgb"], 100)})
    table["price"] = 1000 + 20 * table.x + 100 * (table.colour == "r")
    table["size"] = np.where(table.x > 50, "groß", "klein")
    table.to_csv("table.csv", index=False)
    return table


def train(target, more="", out="a", data="table.csv", code=0):
    return fewsync(f"run --data {data} --target {target} {QUICK} --out {out} {more}", code)


def test_predictions_reproduce_the_test_scores_without_the_data(table):
    train("size")
    Path("table.csv").unlink()
    test = table[held_out(100, 0.2)]
    new, predictor = test[["price", "colour", "x"]], load("a")
    chances = predictor.predict_proba(new)
    loss = -np.log([chances.at[row, label] for row, label in test["size"].items()]).mean()
    assert loss == pytest.approx(history("a")[-1]["test_loss"], rel=1e-5)
    right = predictor.predict(new) == test["size"]
    assert right.mean() == pytest.approx(history("a")[-1]["test_accuracy"])

    new.to_csv("new.csv", index=False)
    for _ in range(2):
        fewsync("predict a new.csv --probabilities --out out/p.csv")
    written = pd.read_csv("out/p.csv")
    assert list(written) == ["line", "prediction", "P(groß)", "P(klein)"]
    assert list(written.line) == list(range(2, 22))
    assert list(written.prediction) == list(predictor.predict(new))
    np.testing.assert_allclose(written.iloc[:, 2:], chances)
    assert "holds no predictions" in fewsync("predict a new.csv --out new.csv", code=2)


def test_a_regression_answers_in_its_own_units(table):
    train("price", "--rounds 40 --set lr=0.3 --set ignore=size")
    Path("new.csv").write_text("colour,x\nr,40\nb,60\n")
    printed = pd.read_csv(io.StringIO(fewsync("predict a new.csv")))
    assert list(printed.prediction) == pytest.approx([1900, 2200], abs=1)
    assert "no probabilities" in fewsync("predict a new.csv --probabilities", code=2)


def test_dropout_is_off_and_the_model_is_left_as_it_was(table):
    train("size")
    plain = load("a")
    model = torch.nn.Sequential(torch.nn.Dropout(), plain.model, torch.nn.Dropout().eval())
    assert Predictor(model, plain.encoder).predict_proba(table).equals(plain.predict_proba(table))
    assert [part.training for part in model] == [True, True, False]
    plain.model[1].bias.data[0] = torch.nan
    with pytest.raises(FewsyncError, match="row 1 is not finite"):
        plain.predict(table)


def test_a_run_of_format_1_says_what_it_needs():
    from sklearn.datasets import load_digits

    shutil.copytree(STORED / "format-1", "old")
    np.save("new.npy", load_digits().data)
    assert "fewsync run --resume old/run" in fewsync("predict old/run new.npy", code=2)
    fewsync("run --resume old/run")
    assert_same_weights("old/run", STORED / "format-1" / "run")
    assert (load("old/run").predict("new.npy") == load_digits().target).mean() > 0.5
    assert "Name one of its runs" in fewsync("predict old/comparison new.npy", code=2)


def test_a_stored_encoder_gives_the_answers_that_it_gave():
    folder = STORED / "encoder-1"
    found = load(folder / "run").predict_proba(folder / "new.csv")
    np.testing.assert_allclose(found, pd.read_csv(folder / "predictions.csv").iloc[:, 2:], 1e-5)


@pytest.mark.parametrize(
    ("name", "old", "new", "said"),
    [
        ("encoder.json", '"mean"', '"median"', "encoder.json is damaged"),
        ("encoder.json", '"format_version": 1', '"format_version": 3', "Upgrade fewsync"),
        ("config.toml", '"linear"', '"mlp"', "does not fit the model"),
        ("config.toml", "rounds = 2", "rounds = 3", "is unfinished"),
        ("outcome.json", '"diverged": false', '"diverged": true', "diverged"),
        ("run.json", '"seed"', '"personal"', "untrained.*--resume"),
        ("run.json", '"seed"', '"personal": 1, "privacy"', "stayed with the clients"),
    ],
)
def test_runs_that_cannot_predict(name, old, new, said):
    file = Path(shutil.copytree(STORED / "encoder-1" / "run", "a"), name)
    file.write_text(file.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
    with pytest.raises(InputError, match=said):
        load("a")


def test_a_run_starts_from_another_and_keeps_its_encoding(table):
    train("size")
    # Fewer categories, other means and another order of columns.
    other = table[table.colour != "b"].iloc[:, ::-1]
    other.to_csv("other.csv", index=False)
    train("size", "--set start_from=a --set lr=1e-30", "b", "other.csv")
    assert_same_weights("a", "b")
    assert read("a/encoder.json") == read("b/encoder.json")
    assert read("b/config.toml")["start_from"] == str(Path("a").absolute())
    test = other[held_out(len(other), 0.2)]
    chances = load("a").predict_proba(test)
    loss = -np.log([chances.at[row, label] for row, label in test["size"].items()]).mean()
    assert loss == pytest.approx(history("b")[-1]["test_loss"], rel=1e-5)
    fewsync("run --resume b --rounds 3")

    other.replace("klein", "winzig").to_csv("other.csv", index=False)
    assert "class 'winzig'" in train("size", "--set start_from=a", "c", "other.csv", code=2)
    assert "no such run" in train("size", "--set start_from=z", "c", code=2)


def test_two_runs_in_a_row_are_one_long_run(table):
    whole = "--set batch_size=full"
    train("size", whole)
    train("size", f"{whole} --set start_from=a/model.safetensors", "b")
    train("size", f"{whole} --rounds 4", "c")
    torch.testing.assert_close(*(load_file(f"{run}/model.safetensors") for run in "bc"))


def test_a_comparison_notices_that_its_start_has_changed(table):
    train("size")
    problem = "--data table.csv --target size --model linear --clients 2 --rounds 1 --jobs 1"
    start = "--algorithms fedavg --seeds 1 --trials 0 --set engine=loop --set start_from=a"
    fewsync(f"compare {problem} {start} --out c")
    assert read("c/runs/fedavg/seed-0/encoder.json") == read("a/encoder.json")
    fewsync("run --resume a --rounds 3")
    assert "start_from names changed" in fewsync("compare --resume c --seeds 2", code=2)


def test_an_algorithms_own_start_from_stays_its_own(table):
    Path("warm.py").write_text(
        "import dataclasses, fewsync\n"
        "@dataclasses.dataclass(frozen=True, kw_only=True)\n"
        "class Warm(fewsync.FedAvg):\n"
        "    start_from: str = 'zero'\n"
    )
    train("size", "--algorithm warm.py:Warm --set start_from=mean")
    fewsync("run --resume a --rounds 3")
    assert read("a/run.json")["identity"]["algorithm.start_from"] == "mean"
    Path("warm.py").unlink()
    assert len(load("a").predict(table)) == 100


def test_code_that_a_run_names_runs_only_if_the_user_passes_it(table):
    train("size")
    expected, config = fewsync("predict a table.csv"), Path("a/config.toml")
    text = config.read_text().replace('"linear"', '"planted.py:build"')
    config.write_text(text.replace('"fedavg"', '"planted.py:Rule"'))
    code = "import fewsync\nbuild = lambda shape, n: fewsync.models.build('linear', shape, n)\n"
    Path("mine.py").write_text(code)
    Path("a/planted.py").write_text(f"{code}open('ran', 'w').close()\n")
    landscape = "landscape a --points 3 --probes 2"
    for command in ("predict a table.csv", landscape):
        assert "--model" in fewsync(command, code=2)
    with pytest.raises(InputError, match="runs no code"):
        load("a")
    assert fewsync("predict a table.csv --model mine.py:build") == expected
    fewsync(f"{landscape} --model mine.py:build")
    assert not Path("ran").exists()


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_model_of_any_precision_answers(table, dtype):
    train("size")
    predictor = load("a")
    expected = predictor.predict_proba(table)
    predictor.model.to(dtype)
    np.testing.assert_allclose(predictor.predict_proba(table), expected, atol=0.02)
