"""Privacy, aggregators and personal models, from the command and in its report."""

import csv
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fewsync as library
from fewsync.experiments.comparison.reading import config_of, read_plan
from fewsync.experiments.comparison.search import samples
from fewsync.experiments.problem import build_problem
from fewsync.experiments.resolving import resolve
from fewsync.reports import write_report
from tests.command import assert_same_weights, fewsync, history, read
from tests.support import make_clients, make_mlp

pytest.importorskip("dp_accounting")

SMALL = "--clients 8 --rounds 3 --model linear --set engine=loop"
OWN = """
from dataclasses import dataclass
import fewsync

@dataclass(frozen=True, kw_only=True)
class Mine(fewsync.FedAvg):
    {name}: float = 0.25

def midrange(updates):
    return (updates.amin(0) + updates.amax(0)) / 2
"""


def table(folder, name):
    with Path(folder, "report", "tables", f"{name}.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        (
            "privacy_noise_multiplier=0.5 privacy_clip=0.2 privacy_adaptive=true "
            "privacy_repeatable=true",
            {"privacy": library.Privacy(0.2, 0.5, adaptive=True, repeatable=True)},
        ),
        (
            "aggregator=krum aggregator_faulty=1 aggregator_keep=2 aggregator_bucket=2 "
            "attack=sign-flip attack_clients=2 attack_scale=3",
            {
                "aggregator": library.robust.Krum(1, 2, bucket=2),
                "attack": library.robust.SignFlip([0, 1], 3),
            },
        ),
        (
            "aggregator=own.py:midrange attack=little-is-enough attack_clients=[1,5] attack_z=1",
            {
                "aggregator": lambda updates: (updates.amin(0) + updates.amax(0)) / 2,
                "attack": library.robust.LittleIsEnough([1, 5], 1),
            },
        ),
    ],
    ids=["private", "robust", "own"],
)
def test_the_command_is_the_library_and_resumes(settings, options):
    Path("own.py").write_text(OWN.format(name="unused"))
    fewsync(f"run {SMALL} --rounds 2 --out a --set " + " --set ".join(settings.split()))
    fewsync("run --resume a --rounds 3")
    problem = build_problem(resolve({"clients": 8, "model": "linear"}))
    algorithm = library.FedAdamom()
    result = library.simulate(
        problem.model, problem.clients, algorithm, rounds=3, engine="loop", **options
    )
    torch.testing.assert_close(load_file("a/model.safetensors"), result.model.state_dict())
    fewsync("run a/config.toml --out b")
    assert_same_weights("a", "b")


def test_trials_have_the_full_runs_noise_and_the_report_has_epsilon():
    said = fewsync(
        f"compare {SMALL} --algorithms fedavg --seeds 1 --set tuning_rounds=1 --out a "
        "--set privacy_epsilon=3 --set privacy_clip=[0.1,1] --clients-per-round 4"
    )
    multipliers = [read(path)["noise_multiplier"] for path in Path("a").glob("*/*/*/run.json")]
    assert (len(multipliers), len(set(multipliers))) == (5, 1)  # Each trial is also confirmed.
    (row,) = table("a", "privacy")
    assert row["ε"] == "3 (not private)"
    assert 2.99 < float(row["ε: value"]) <= 3
    assert float(row["Noise multiplier"]) == multipliers[0]
    assert "not private: tuning chose its settings" in said
    assert Path("a/report/figures/epsilon.png").exists()
    assert "spends its ε in 3 rounds" in fewsync("compare --resume a --rounds 4", code=2)


def test_a_private_run_on_a_table_shares_no_name_or_path_and_still_predicts():
    rows = [f"patient-{n % 9},{n * 7 % 11 / 3},{'ab'[n % 2]}" for n in range(90)]
    Path("ward-7").mkdir()
    Path("ward-7/rare.csv").write_text("\n".join(["who,x,y", *rows]))
    Path("ward-7/own.py").write_text(OWN.format(name="unused"))
    data = "ward-7/rare.csv --target y --client-column who"
    fewsync(f"schema {data} --out ward-7/schema.toml")
    run = f"run --data {data} --algorithm ward-7/own.py:Mine --rounds 2 --set privacy_epsilon=2"
    run += " --set schema=ward-7/schema.toml --set validation_share=0.3 --set engine=loop"
    assert "would not cover" in fewsync(f"{run} --set patience=2", code=2)
    assert "not private" in fewsync(f"{run} --set privacy_repeatable=true --out study")
    assert "not private" not in fewsync(f"{run} --out a")
    fewsync("run --resume a")
    fewsync("report a")
    assert read("a/private/outcome.json")["clients"][0]["name"] == "patient-0"
    shutil.rmtree("a/private")
    shared = b"".join(path.read_bytes() for path in Path("a").rglob("*") if path.is_file())
    assert not [word for word in (b"patient-", b"ward-7", b"rare", b"_loss") if word in shared]
    assert fewsync("predict a ward-7/rare.csv").count("\n") > 90
    assert "without its private folder" in fewsync("run --resume a", code=2)


def test_clients_are_scored_on_rows_of_their_own_that_no_trial_has_seen():
    def rows(sets):
        return {row.numpy().tobytes() for inputs, _ in sets for row in inputs}

    settings = {"client_test": True, "dirichlet_alpha": 0.1, "clients": 5}
    final, other = (build_problem(resolve(settings | {"seed": seed})) for seed in (0, 1))
    trial = build_problem(resolve(settings | {"validation_share": 0.1, "evaluate_test": False}))
    tested = rows(final.client_test)
    assert len(tested) == round(0.2 * len(final.splits.train[1]))
    assert tested == rows(other.client_test)
    assert not tested & rows([*final.clients, *trial.clients, *trial.client_test, trial.validation])
    assert not rows(trial.client_test) & rows(trial.clients)
    for (_, trained), (_, held) in zip(final.clients, final.client_test, strict=True):
        assert torch.isin(held, trained).double().mean() > 0.9


def test_natural_clients_keep_their_own_test_rows():
    lines = [f"{'ab'[n % 2]},{n * 7 % 11 / 3},{n % 2}" for n in range(40)]
    Path("t.csv").write_text("\n".join(["site,x,y", *lines]))
    settings = {"data": "t.csv", "target": "y", "client_column": "site", "finetune_epochs": 1}
    problem = build_problem(resolve(settings))
    assert [labels.tolist() for _, labels in problem.client_test] == [[0] * 4, [1] * 4]
    assert [len(labels) for _, labels in problem.clients] == [16, 16]


def test_a_comparison_with_a_personal_method_scores_all_by_client():
    Path("p.toml").write_text(
        "lr = [0.01, 0.1]\n[methods.fedavg]\n"
        '[methods.fedper]\nalgorithm = "fedavg"\npersonal = ["*.bias"]\n'
    )
    said = fewsync(f"compare p.toml {SMALL} --seeds 1 --out a")
    assert "Best final client accuracy" in said
    assert "not comparable" not in said
    for row in table("a", "clients"):
        (folder,) = Path("a").glob(f"**/{row['Method']}/seed*0")
        last = history(folder)[-1]
        accuracies = [client["accuracy"] for client in read(folder, "outcome.json")["clients"]]
        assert last["client_accuracy"] == pytest.approx(sum(accuracies) / 8)
        spread = next(value for name, value in row.items() if name.startswith("Standard"))
        assert float(spread) == pytest.approx(100 * last["client_accuracy_std"], abs=0.01)
    fewsync("compare --resume a")


def test_a_report_of_runs_made_from_python():
    clients = make_clients([6] * 4)
    for name, options in {"plain": {}, "private": {"privacy": library.Privacy(1, 0)}}.items():
        options |= {"rounds": 2, "client_test": clients, "checkpoint": f"a/{name}"}
        library.simulate(make_mlp(), clients, library.FedAvg(), engine="loop", **options)
    summary = write_report("a").summary
    assert "they differ in privacy.noise_multiplier" in summary
    assert "ε is above ∞" in summary
    assert len(table("a", "clients")) == 2


@pytest.mark.parametrize("name", ["personal", "attack", "privacy_epsilon"])
def test_an_algorithms_own_setting_of_such_a_name_is_still_its_own(name, caplog):
    Path("own.py").write_text(OWN.format(name=name))
    fewsync(f"run {SMALL} --rounds 1 --algorithm own.py:Mine --set {name}=0.5 --out a")
    fewsync("run --resume a --rounds 2")
    assert read("a/run.json")["identity"][f"algorithm.{name}"] == 0.5
    assert "setting called" not in caplog.text
    plan = read_plan(
        {"algorithms": "own.py:Mine,fedavg", name: [0.1, 0.2], "lr": [1, 2], "search": "random"}
    )
    mine, other = (config_of(plan, m, samples(m.space)[0], 0) for m in plan.methods)
    assert mine.hyperparameters[name] in (0.1, 0.2)
    assert name not in mine.as_written() | other.as_written()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run --set privacy_clip=1", "either privacy_epsilon or"),
        ("run --set aggregator=krum", "needs aggregator_faulty"),
        ("run --set aggregator=medain", "Did you mean 'median'"),
        ("run --set aggregator_bucket=2", "has no aggregator_bucket"),
        ("run --set attack=mimic", "needs attack_clients"),
        ("run --set attack=mimic --set attack_clients=9", "attack_clients must be"),
        ("run --set personal=head", "Unknown personal tensor"),
        ("run --algorithm local-adam --set privacy_epsilon=1", "such as FedAdam"),
        ("compare --set fedavg.privacy_epsilon=1", "must be the same for all"),
        ("compare --set privacy_noise_multiplier=1 --set aggregator=median", "do not combine"),
    ],
)
def test_refusals_come_before_any_file(command, message):
    assert message in fewsync(f"{command} {SMALL} --out a", code=2)
    assert not Path("a").exists()
