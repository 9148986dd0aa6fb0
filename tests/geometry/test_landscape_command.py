"""`fewsync landscape`, on small real runs."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from typer.testing import CliRunner

from fewsync import DivergedError, data, models
from fewsync.cli import app
from fewsync.experiments.problem import build_problem
from fewsync.experiments.resolving import resolve
from fewsync.experiments.runner import prepared
from fewsync.geometry.findings import verdict
from fewsync.geometry.runs import find_methods
from fewsync.geometry.survey import Pools
from fewsync.reports.figures import save_pdf

SMALL = {"model": "linear", "clients": 3, "rounds": 2, "batch_size": "full", "engine": "loop"}
QUICK = "--points", "3", "--probes", "2", "--batch-size", "2000"
FORMULA = "=1+1, $x$ [bold]"


def train(folder, **settings):
    prepared(build_problem(resolve(SMALL | settings))).train(Path(folder), resume=False)


def landscape(*arguments, code=0):
    line = ["landscape", "--out", "landscape", *QUICK, *map(str, arguments)]
    result = CliRunner().invoke(app, line, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    folder = tmp_path_factory.mktemp("comparison")
    for seed in (10, 2):
        train(folder / f"runs/a/seed-{seed}", algorithm="fedadamom", seed=seed)
        train(folder / f"runs/b/seed-{seed}", algorithm="fedavg", label=FORMULA, seed=seed)
    train(folder / "tuning/a/seed-0", algorithm="fedavgm")
    (folder / "comparison.toml").touch()
    return folder


@pytest.fixture
def run(comparison):
    return Path(shutil.copytree(comparison / "runs/a/seed-2", "run"))


@pytest.mark.draws
def test_a_comparison_is_measured_by_method(comparison, monkeypatch):
    monkeypatch.setattr("fewsync.reports.figures.save_pdf", save_pdf)
    output = landscape(comparison, "--examples", 2000)
    runs = pd.read_csv("landscape/sharpness.csv")
    assert runs["method"].tolist() == ["fedadamom"] * 2 + [f"'{FORMULA}"] * 2
    assert runs["seed"].tolist() == [2, 10, 2, 10]

    # The digits are fewer than the sample, so all of them count.
    inputs, targets = data.load("digits").train
    model = models.build("linear", inputs.shape[1:], 10)
    for folder, loss in zip(runs["folder"], runs["loss"], strict=True):
        model.load_state_dict(load_file(f"{folder}/model.safetensors"))
        assert loss == pytest.approx(F.cross_entropy(model(inputs), targets).item(), rel=1e-5)

    first = pd.read_csv("landscape/sharpness-by-method.csv").iloc[0]
    assert first["trace_mean"] == pytest.approx(np.mean(runs["trace"][:2]))
    assert first["trace_sd"] == pytest.approx(abs(runs["trace"][0] - runs["trace"][1]) / 2**0.5)
    centres = pd.read_csv("landscape/landscape.csv").query("direction_1 == direction_2 == 0")
    assert centres["loss"].tolist() == pytest.approx(runs["loss"][::2].tolist())

    assert f"{first['loss_mean']:.3g} ± {first['loss_sd']:.2g}" in output
    assert output.count(FORMULA) == 2
    assert "predict" in output
    assert "Warning" not in output
    for view in ("3d", "contours", "slice"):
        with Image.open(f"landscape/landscape-{view}.png") as image:
            assert image.width > 600
        assert Path(f"landscape/landscape-{view}.pdf").read_bytes().startswith(b"%PDF")


def test_only_its_own_files_are_replaced(run):
    landscape(run)
    landscape(run, "--examples", 50)
    table = Path("landscape/sharpness.csv")
    assert pd.read_csv(table)["examples"].tolist() == [50]
    table.write_text("my notes")
    assert "sharpness.csv was not written by this command" in landscape(run, code=2)
    assert table.read_text() == "my notes"
    assert "Cannot write to the folder" in landscape(run, "--out", table, code=2)


def test_only_seeds_of_one_setting_are_pooled(run, comparison):
    train("faster", algorithm="fedadamom", lr=0.5, seed=3)
    shutil.copytree(run, "twin")
    folders = [run, run.resolve(), comparison / "runs/a/seed-10", Path("faster"), Path("twin")]
    methods = find_methods(folders, None, pytest.fail)
    assert {name: [one.config.seed for one in runs] for name, runs in methods.items()} == {
        "fedadamom (run)": [2, 10],
        "fedadamom (faster)": [3],
        "fedadamom (twin)": [2],
    }


def test_an_unfinished_run_is_refused_alone_and_left_out_of_a_comparison(comparison):
    method = Path(shutil.copytree(comparison / "runs/a", "a"))
    (method / "seed-2/outcome.json").unlink()
    assert "seed-2 is unfinished" in landscape(method / "seed-2", code=2)
    notes = []
    (kept,) = find_methods([method], None, notes.append)["fedadamom"]
    assert kept.config.seed == 10
    assert "seed-2, which is unfinished" in notes[0]


def test_a_run_that_diverged_is_refused():
    with pytest.raises(DivergedError):
        train("wild", algorithm="fedavg", lr=1e38, local_steps=9, weight_decay=1.0, rounds=9)
    assert "wild diverged" in landscape("wild", code=2)


def test_tuning_trials_are_refused(comparison):
    assert "tuning trials" in landscape(comparison / "tuning/a", code=2)


def test_a_regression_on_a_table_that_has_moved():
    x = np.random.default_rng(0).normal(size=60)
    pd.DataFrame({"x": x, "y": 2 * x + 1}).to_csv("old.csv", index=False)
    train("fit", data="old.csv", target="y", task="regression", validation_share=0.02)
    Path("old.csv").rename("new.csv")
    assert "old.csv" in landscape("fit", code=2)
    assert "Warning" not in landscape("fit", "--data", "new.csv")
    # On one standardised feature, the Hessian of the squared error is twice the identity.
    assert pd.read_csv("landscape/sharpness.csv")["top_eigenvalue"][0] == pytest.approx(2, rel=0.1)
    pd.DataFrame({"x": x, "y": x**2}).to_csv("old.csv", index=False)
    assert "the data is not exactly what fit was trained on" in landscape("fit")


def test_models_of_different_shapes_are_refused(run):
    train("deep", model="mlp", label="deep")
    assert "fedadamom and deep differ in shape" in landscape(run, "deep", code=2)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda run: (run / "config.toml").unlink(), "made from Python"),
        (lambda run: (run / "model.safetensors").unlink(), "model.safetensors is missing"),
        (lambda run: (run / "model.safetensors").write_text("?"), "missing or damaged"),
        (lambda run: [path.unlink() for path in run.iterdir()], "no trained run in run"),
        (shutil.rmtree, "run is not a folder"),
    ],
)
def test_a_folder_that_cannot_be_used_is_named(run, spoil, message):
    spoil(run)
    assert message in landscape(run, code=2)


@pytest.mark.parametrize("flag", ["--examples", "--points", "--radius", "--probes", "--batch-size"])
def test_a_bad_flag_is_refused_before_anything_is_written(run, flag):
    assert "must be" in landscape(run, flag, 0, code=2)
    assert not Path("landscape").exists()


def test_the_sample_is_of_examples_that_every_seed_trained_on():
    problems = [build_problem(resolve(SMALL, {"seed": s, "validation_share": 0.3})) for s in (0, 1)]
    pools = Pools()
    (pool,) = {pools.add(problem.config) for problem in problems}
    sample = pool.sample(200, seed=0)[0].flatten(1)
    assert len(sample.unique(dim=0)) == 200
    for problem in problems:
        assert torch.cdist(sample, problem.validation[0].flatten(1), p=1).min() > 0


@pytest.mark.parametrize(
    ("values", "rivals", "expected"),
    [
        ([1.0, 1.1, 1.2], [2.0, 2.1, 2.2], "1.1 against 2.1: flatter"),
        ([2.0, 2.1, 2.2], [1.0, 1.1, 1.2], "sharper"),
        ([1.0, 2.0, 3.0], [1.5, 2.5, 3.5], "no clear difference"),
        ([1.0], [2000.0, 2001.0], "1 against 2000: one seed cannot tell"),
    ],
)
def test_the_verdict_allows_for_the_spread(values, rivals, expected):
    assert expected in verdict(values, rivals)
