import json
import shutil

import pytest

from fewsync.core.errors import InputError
from fewsync.reports.measures import Metric
from fewsync.reports.methods import choose_baseline, mismatch, pool
from fewsync.reports.runs import read_run
from fewsync.runs.discovery import find_runs
from tests.reports.folders import methods_in, write_run


def seeds_by_name(*folders):
    return {method.name: [run.seed for run in method.runs] for method in methods_in(*folders)}


def test_runs_pool_unless_a_setting_that_matters_differs(tmp_path):
    slow, quick = {"lr": 0.01}, {"lr": 0.1}
    folders = [
        write_run(tmp_path / "a", [0.5], hyperparameters=quick, data="/here"),
        write_run(tmp_path / "b", [0.5], hyperparameters=quick, seed=1, workers=8, engine="loop"),
        write_run(tmp_path / "c", [0.5], hyperparameters=slow, seed=2),
        write_run(tmp_path / "d", [0.5], hyperparameters=slow, label="mine"),
    ]
    assert seeds_by_name(*folders) == {
        "fedavg (lr=0.1)": [0, 1],
        "fedavg (lr=0.01)": [2],
        "mine": [0],
    }
    methods = methods_in(*folders)
    assert mismatch(methods) is None
    assert choose_baseline(methods, " Mine").name == "mine"
    with pytest.raises(InputError, match="several methods"):
        choose_baseline(methods, "fedavg")
    with pytest.raises(InputError, match="Did you mean 'mine'"):
        choose_baseline(methods, "mien")


def test_names_stay_short_when_much_differs(tmp_path):
    folders = [
        write_run(tmp_path / f"{n}", [0.5], dataset=None, data=f"/home/me/{n}/x.csv", a=n, b=n, c=n)
        for n in (2024, 2025)
    ]
    assert list(seeds_by_name(*folders)) == ["fedavg (data=2024/x.csv)", "fedavg (data=2025/x.csv)"]


def test_a_run_counts_once(tmp_path):
    run = write_run(tmp_path / "run", [0.5])
    (tmp_path / "link").symlink_to(run)
    assert find_runs([run, tmp_path, tmp_path / "link"]) == [run]
    copy = shutil.copytree(run, tmp_path / "copy")
    (method,), left_out = pool([read_run(run), read_run(copy)])
    assert len(method.runs) == 1
    assert left_out == ["Left out: copy has the settings and the seed of run."]


def test_runs_from_python_take_their_folders_names(tmp_path):
    places = {"adam-0": 0, "adam_seed1": 1, "sgd/seed-0": 0, "sgd/seed-1": 1, "wide-8": 0}
    folders = [
        write_run(tmp_path / place, [0.5] * (2 - seed), python=True, identity={"seed": seed})
        for place, seed in places.items()
    ]
    assert seeds_by_name(*folders) == {"adam": [0, 1], "sgd": [0, 1], "wide-8": [0]}
    assert [run.status for run in methods_in(*folders)[0].runs] == ["finished", "unfinished"]


def test_the_same_settings_on_other_data_are_not_pooled(tmp_path):
    folders = [
        write_run(tmp_path / place / "run", [0.5], python=True, identity={"the data": data})
        for place, data in {"old": 1, "new": 2}.items()
    ]
    assert list(seeds_by_name(*folders)) == ["run (in=old/run)", "run (in=new/run)"]
    assert "the clients' data" in mismatch(methods_in(*folders))


@pytest.mark.parametrize(
    "other",
    [{"dataset": "mnist"}, {"partition": "iid"}, {"model": "cnn"}, {"clients_per_round": 2}],
)
def test_other_problems_are_named(tmp_path, other):
    first = write_run(tmp_path / "a", [0.5])
    second = write_run(tmp_path / "b", [0.5], algorithm="fedadam", **other)
    assert f"differ in {next(iter(other))} (" in mismatch(methods_in(first, second))


def test_tuning_trials_are_never_results(tmp_path):
    (tmp_path / "comparison.toml").touch()
    result = write_run(tmp_path / "runs/a/seed-0", [0.5])
    trial = write_run(tmp_path / "tuning/a/trial-0", [0.5])
    assert find_runs([tmp_path]) == [result]
    with pytest.raises(InputError, match="tuning trials"):
        find_runs([trial])


def test_a_line_being_written_is_passed_over(tmp_path):
    path = write_run(tmp_path / "run", [0.5, 0.6, 0.7]) / "metrics.jsonl"
    path.write_text(path.read_text()[:-20])
    run = read_run(path.parent)
    assert (run.history.rounds, run.status) == (2, "unfinished")


def test_divergence_shows_without_an_outcome(tmp_path):
    path = write_run(tmp_path / "run", [0.5], python=True) / "metrics.jsonl"
    lost = {"train_loss": None, "participants": 0, "dropped": [0, 1]}
    for number in range(2, 7):
        assert not read_run(path.parent).diverged
        path.write_text(path.read_text() + json.dumps({"round": number} | lost) + "\n")
    assert read_run(path.parent).diverged


def test_the_metric_is_the_best_that_all_runs_have(tmp_path):
    classifier = read_run(write_run(tmp_path / "a", [0.5]))
    regression = read_run(write_run(tmp_path / "b", [0.5], key="test_loss"))
    untested = read_run(write_run(tmp_path / "c", [None]))
    assert Metric.shared_by([classifier, untested]).key == "test_accuracy"
    assert Metric.shared_by([classifier, regression]).key == "test_loss"
    assert Metric.shared_by([untested]).key == "train_loss"


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("metrics.jsonl", '{"rou\n{"round": 2}\n', "line 1"),
        ("metrics.jsonl", '{"round": 1}\n{"round": 1}\n', "in place of 2"),
        ("metrics.jsonl", '{"step": 1}\n', "'round' is missing"),
        ("metrics.jsonl", '{"round": 1, "test_loss": "low"}\n', "metrics.jsonl is damaged"),
        ("metrics.jsonl", "[1]\n", "metrics.jsonl is damaged"),
        ("config.toml", "rounds = ", "config.toml is damaged"),
        ("config.toml", "seed = 'one'", "damaged"),
        ("run.json", '{"format_version": 99}', "Upgrade"),
        ("outcome.json", '{"clients": [{"name": "a"}]}', "clients.0.examples"),
    ],
)
def test_damaged_files_are_named(tmp_path, name, text, cause):
    run = write_run(tmp_path / "run", [0.5])
    (run / name).write_text(text)
    with pytest.raises(InputError, match=cause):
        read_run(run)
