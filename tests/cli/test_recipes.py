"""The paper's settings by name."""

import pytest

from fewsync.experiments.comparison.reading import config_of, read_plan
from fewsync.experiments.recipes import RECIPES, departures, published
from fewsync.experiments.resolving import algorithm_of
from tests.command import fewsync, history, read
from tests.tiny_data import write_tiny


@pytest.mark.parametrize("name", [name for name in RECIPES if name != "demo"])
def test_each_recipe_runs_a_round(name, tmp_path):
    settings = RECIPES[name].settings
    path = write_tiny(settings["dataset"], tmp_path)
    clients = "--clients 2" if "clients" in settings else ""
    # Building a ResNet-18 takes a while, so only one recipe of each data set does so.
    is_repeat = settings.get("model") == "resnet18" and not name.endswith("moderate-0.3")
    model = "--model linear" if is_repeat else ""
    small = "--set local_steps=1 --set batch_size=1 --set engine=loop --set evaluate_test=false"
    method = next(iter(settings["methods"]))
    flags = f"--algorithm {method} {clients} --clients-per-round 1 --rounds 1 {small}"
    fewsync(f"run {name} --data {path} {model} {flags} --out a")
    assert history("a")[0]["participants"] == 1
    assert "rounds is 1, and 1000 in the paper." in departures(name, read("a/config.toml"))


@pytest.mark.parametrize("name", RECIPES)
def test_published_figures_belong_to_the_recipes_methods(name):
    plan = read_plan(RECIPES[name].settings)
    assert {cell.label for cell in published(name)} in (set(), {m.label for m in plan.methods})
    config = config_of(plan, plan.methods[0], {}, seed=0).as_written()
    assert departures(name, config) == list(RECIPES[name].assumed)


def test_the_moderate_setting_is_the_papers():
    plan = read_plan(RECIPES["cifar-100-moderate-0.6"].settings)
    configs = {m.label: config_of(plan, m, {}, seed=0) for m in plan.methods}
    fadas = configs["fadas"]
    assert (len(configs), len(plan.seeds), plan.tuning.trials) == (9, 4, 0)
    assert (fadas.clients, fadas.clients_per_round, fadas.batch_size) == (100, 5, 50)
    assert (fadas.rounds, fadas.local_epochs, fadas.dirichlet_alpha) == (1000, 5, 0.6)
    algorithm = algorithm_of(fadas)
    assert (algorithm.lr, algorithm.server_lr, algorithm.clip_norm) == (0.1, 0.01, 10)


def test_figures_are_found_as_printed():
    assert (6, "fedadamom", "rounds_to", 0.71, "153") in published("cifar-10-cnn")
    assert (9, "fedavg", "top_accuracy", None, "87.20 ± 0.33") in published("cifar-10-moderate-0.3")
    assert (None, "server_lr=3", "top_accuracy", None, "45.9") in published("sweep-server-lr")
    assert published("cifar-10-moderate-iid") == published("from-a-later-release") == []
