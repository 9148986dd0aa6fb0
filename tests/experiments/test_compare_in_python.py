"""`fewsync.compare` gives the numbers that `simulate` does, and never mixes two comparisons."""

import copy
import json
import subprocess
import sys
from collections import Counter, UserList
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import fewsync
from fewsync import reports
from fewsync.adapters.examples import Reader
from fewsync.experiments.comparison.held_out import hold_out, pooled
from fewsync.experiments.comparison.tuning import Curve, clear_winner
from tests.command import history, read

X = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)
CLIENTS = [(X[n : n + 40], Y[n : n + 40]) for n in range(0, 160, 40)]
SMALL = {"test": (X[160:], Y[160:]), "rounds": 2, "engine": "loop", "workers": 1}


@pytest.fixture(autouse=True)
def in_a_folder_without_reports(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "report" not in request.node.name:
        nothing = SimpleNamespace(summary="", page="")
        monkeypatch.setattr(reports, "write_report", lambda folders, **_: nothing)


def model():
    return nn.Linear(4, 3)


def margin(outputs, targets):
    return outputs.gather(1, targets[:, None]).mean()


def compare(methods=("fedavg",), model=model, clients=CLIENTS, **options):
    quiet = {"seeds": 1, "trials": 0, "out": "a", "jobs": 1, "progress": False}
    return fewsync.compare(model, clients, methods, **SMALL | quiet | options)


def test_the_table_and_the_report_have_simulates_numbers_by_setting():
    def clients(seed, count):
        return CLIENTS[seed : seed + count]

    net, methods = model(), {"Plain SGD": fewsync.FedAvg(), "mine": fewsync.FedAdamom(lr=0.5)}
    vary, metrics = {"local_steps": [1, 3], "count": [2]}, {"margin": margin}
    found = compare(methods, net, clients, seeds=2, vary=vary, metrics=metrics)
    assert list(found.table.columns[:3]) == ["method", "local_steps", "count"]
    assert len(found.table) == 4
    scores = {}
    for row in found.table.itertuples():
        options = SMALL | {"local_steps": row.local_steps, "metrics": metrics}
        lasts = [
            fewsync.simulate(net, clients(s, 2), methods[row.method], seed=s, **options).history[-1]
            for s in (0, 1)
        ]
        for key in ("test_accuracy", "test_margin"):
            assert getattr(row, key) == pytest.approx(fmean(last[key] for last in lasts))
        scores[row.method, row.local_steps] = 100 * row.test_accuracy
    tables = found.report.parent / "tables"
    gaps = pd.read_csv(tables / "differences-by-setting.csv").set_index("Method")
    for steps in (1, 3):
        gap = gaps.loc["mine", f"local_steps={steps}, count=2: difference"]
        assert gap == pytest.approx(scores["mine", steps] - scores["Plain SGD", steps])
    assert "Final test margin" in found.report.read_text(encoding="utf-8")
    assert "<table" in found._repr_html_()


@pytest.mark.parametrize(("goal", "best"), [("max", max), ("min", min)])
def test_a_metric_decides_the_tuning_which_never_sees_the_test_set(goal, best):
    tuning = {"tuning_measure": "validation_margin", "tuning_goal": goal, "trials": 3}
    tuning["confirm_rounds"] = 0
    compare([fewsync.FedAvg(lr=0.2)], metrics={"margin": margin}, **tuning)
    found = read("a/tuning.json")["methods"]["FedAvg"]
    trials = [history(f"a/tuning/fedavg/trial-{number}") for number in (1, 2, 3)]
    assert not any("test_loss" in record for trial in trials for record in trial)
    scores = [fmean(record["validation_margin"] for record in trial) for trial in trials]
    assert found["trials"][0]["settings"]["lr"] == 0.2
    assert found["winner"] == found["trials"][scores.index(best(scores))]["settings"]
    assert (
        read("a/runs/fedavg/seed-0/run.json")["identity"]["algorithm.lr"] == found["winner"]["lr"]
    )


class Lazy:
    def __len__(self):
        return len(CLIENTS)

    def __getitem__(self, index):
        return CLIENTS[index]


FORMS = {
    "pairs": CLIENTS,
    "lists": [list(zip(*client, strict=True)) for client in CLIENTS],
    "loaders": [
        DataLoader(Subset(TensorDataset(X, Y), range(n, n + 40)), 16, drop_last=True)
        for n in range(0, 160, 40)
    ],
    "lazy": Lazy(),
}


@pytest.mark.parametrize("form", FORMS)
def test_trials_are_judged_on_examples_that_they_never_train_on(form):
    reader = Reader(model())
    clients, parts = hold_out(FORMS[form], reader, 0.25, seed=0)

    def rows(data):
        examples = reader(data, "", is_scored=True)
        return examples.take(torch.arange(examples.size), 0).tensors[0][:, 0].tolist()

    held, kept = rows(pooled(parts)), [x for n in range(4) for x in rows(clients[n])]
    assert len(held) == 40
    assert sorted(held + kept) == sorted(X[:160, 0].tolist())
    assert compare(clients=FORMS[form], trials=2).table["test_loss"].notna().all()


def test_a_hopeless_trial_is_stopped_and_the_best_run_again_for_longer_on_another_seed():
    rates = {"fedavg": {"lr": [0.3, 1e-4, 0.2]}}
    compare(rates, trials=3, rounds=20, tuning_rounds=12, eval_every=20)
    trials = read("a/tuning.json")["methods"]["fedavg"]["trials"]
    assert [trial["stopped_at"] for trial in trials] == [None, 4, None]
    assert len(history("a/tuning/fedavg/trial-2")) == 4
    longer = history("a/tuning/fedavg/confirm-3")
    assert (len(longer), read("a/tuning/fedavg/confirm-3/run.json")["identity"]["seed"]) == (20, 1)
    assert trials[2]["confirmed"] == pytest.approx(fmean(r["validation_loss"] for r in longer[-3:]))
    assert not any("test_loss" in record for record in longer)


@pytest.mark.parametrize(
    ("challenger", "wins"),
    [
        ([3, 2, 0.9, 0.9, 0.9, 0.9], True),
        ([3, 2, 0.5, 0.5, 0.5, 2.2], False),  # Its gain is within its noise.
        ([3, 4, 0.5, 0.5, 0.5, 0.5], False),  # It lost all that it had learnt.
        ([3, 2, 1.1, 1.1, 1.1, 1.1], False),
        ([], False),
    ],
)
def test_the_defaults_lose_only_to_a_clear_gain(challenger, wins):
    curves = [Curve(dict(enumerate(losses))) for losses in ([3, 2, 1, 1, 1, 1], challenger)]
    assert clear_winner(curves) == wins
    assert clear_winner([Curve({}), curves[0]]) == 1


def test_personal_methods_are_tuned_on_each_clients_own_share():
    table = compare(["ditto"], client_test=CLIENTS, trials=1).table
    score = fmean(record["client_loss"] for record in history("a/tuning/ditto/trial-1"))
    assert read("a/tuning.json")["methods"]["ditto"]["trials"][0]["score"] == pytest.approx(score)
    assert table["client_accuracy"].notna().all()


def test_each_client_is_scored_on_the_test_set_by_its_mix_of_classes():
    compare()
    net, (inputs, labels) = model(), SMALL["test"]
    net.load_state_dict(load_file("a/runs/fedavg/seed-0/model.safetensors"))
    hits = net(inputs).argmax(1) == labels
    recall = torch.stack([hits[labels == label].float().mean() for label in range(3)])
    clients = read("a/runs/fedavg/seed-0/outcome.json")["clients"]
    assert [each["classes"] for each in clients] == [y.bincount().tolist() for _, y in CLIENTS]
    expected = [recall[y].mean().item() for _, y in CLIENTS]
    assert [each["accuracy"] for each in clients] == pytest.approx(expected)


class OwnLoss(nn.Linear):
    def forward(self, x, labels=None):
        logits = super().forward(x)
        return logits if labels is None else 5 * nn.functional.cross_entropy(logits, labels)


def test_clients_get_no_scores_that_disagree_with_the_runs_own():
    compare(model=lambda: OwnLoss(4, 3))
    assert {each["loss"] for each in read("a/runs/fedavg/seed-0/outcome.json")["clients"]} == {None}


def test_a_method_may_have_its_own_clip_but_not_its_own_noise():
    pytest.importorskip("dp_accounting")
    privacy = fewsync.Privacy(noise_multiplier=1, repeatable=True)
    compare({"fedavg": {"privacy_clip": 0.25}}, privacy=privacy)
    assert read("a/runs/fedavg/seed-0/run.json")["identity"]["privacy.clip"] == 0.25
    with pytest.raises(fewsync.InputError, match="privacy_noise_multiplier"):
        compare({"fedavg": {"privacy_noise_multiplier": 0}}, privacy=privacy, out="b")


def test_only_an_edited_method_runs_again_and_a_dropped_one_may_come_back(caplog):
    def written(name):
        return Path(f"a/runs/{name}/seed-0/metrics.jsonl").stat().st_mtime_ns

    first = compare({"kept": "fedavg", "mine": fewsync.FedAvg(lr=0.2)}).table
    before = written("kept")
    edited = compare({"mine": fewsync.FedAvg(lr=0.7)}).table
    assert "run again: mine" in caplog.text
    assert history("a/set-aside/1/runs/mine/seed-0")[-1]["test_loss"] == first.test_loss[1]
    assert edited.test_loss[0] == compare([fewsync.FedAvg(lr=0.7)], out="b").table.test_loss[0]
    compare({"kept": "fedavg", "mine": fewsync.FedAvg(lr=0.7)})
    assert (written("kept"), Path("a/set-aside/2").exists()) == (before, False)
    # An edit is noticed even if the method was out of the plan in between.
    compare({"mine": fewsync.FedAvg(lr=0.7)})
    assert compare({"kept": fewsync.FedAvg(lr=0.7)}).table.test_loss[0] == edited.test_loss[0]


@pytest.mark.parametrize("method", [{}, {"lr": {"low": 0.001, "high": 1}}])
def test_more_trials_give_what_that_budget_gives_at_once(method):
    for trials in (0, 2, 5) if not method else (1, 5):
        table = compare({"fedavg": method}, trials=trials).table
    assert table.equals(compare({"fedavg": method}, trials=5, out="b").table)
    assert read("a/tuning.json") == read("b/tuning.json")


def test_vary_reaches_the_model_the_data_and_the_hyperparameters():
    def net(width, count=7):  # Its optional `count` is not the one that is varied.
        return nn.Sequential(nn.Linear(4, width), nn.Linear(width, count))

    def clients(seed, count):
        return CLIENTS[:count]

    def test(seed):
        return CLIENTS[3 - seed]

    vary = {"width": [2], "count": [3], "mu": [0.5, 5]}
    found = compare(["fedprox"], net, clients, test=test, seeds=2, vary=vary, local_steps=3)
    trained = found.model("fedprox", 1, width=2, count=3, mu=5)
    assert trained[1].weight.shape == (7, 2)
    last = found.history.query("mu == 5 and seed == 1").iloc[-1]
    loss = nn.functional.cross_entropy(trained(CLIENTS[2][0]), CLIENTS[2][1])
    assert (last["round"], last.participants) == (2, 3)
    assert last.test_loss == pytest.approx(loss.item())
    assert found.table.test_loss.nunique() == 2
    with pytest.raises(fewsync.InputError, match="No run of fedprox"):
        found.model("fedprox")


def test_a_method_may_have_its_own_model_and_loss():
    net, loss = nn.Linear(4, 5), nn.CrossEntropyLoss(label_smoothing=0.5)
    found = compare({"fedavg": {}, "own": {"algorithm": "fedavg", "model": net, "loss": loss}})
    alone = fewsync.simulate(net, CLIENTS, fewsync.FedAvg(), loss=loss, **SMALL).model
    assert found.model("own").weight.equal(alone.weight)
    assert found.model("fedavg").out_features == 3


def test_callbacks_can_tell_the_runs_apart():
    pytest.importorskip("tensorboard")
    seen = set()
    callbacks = [lambda record, _: seen.add(record["run"]), fewsync.TensorBoard("board")]
    compare(seeds=2, callbacks=callbacks)
    assert seen == {"fedavg/seed-0", "fedavg/seed-1"}
    assert {str(file.parent.relative_to("board")) for file in Path("board").rglob("event*")} == seen


def sgd(net, batches):
    net = copy.deepcopy(net)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for inputs, targets in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(inputs), targets).backward()
        optimizer.step()
    return net.eval()


def loss_of(net, data):
    return nn.functional.cross_entropy(net(data[0]), data[1]).item()


def test_pooled_is_sgd_on_all_the_data_with_as_many_passes():
    net = model()
    work = {"batch_size": "full", "local_epochs": 6, "clients_per_round": 2}
    found = compare(["pooled"], net, client_test=CLIENTS, **work)
    expected = sgd(net, [(X[:160], Y[:160])] * 6)  # Half of the clients, 6 times, in 2 rounds.
    assert found.table.test_loss[0] == pytest.approx(loss_of(expected, SMALL["test"]))
    own = fmean(loss_of(expected, client) for client in CLIENTS)
    assert found.table.client_loss[0] == pytest.approx(own)
    assert found.history.bytes_up.sum() == 0


@pytest.mark.parametrize("engine", ["loop", "compiled"])
def test_alone_is_the_mean_score_of_each_clients_own_sgd(engine):
    net = nn.Sequential(nn.Linear(4, 3))
    net.register_buffer("scale[0]", torch.ones(()))
    work = {"batch_size": "full", "local_epochs": 2, "clients_per_round": 2, "diagnostics": True}
    found = compare(["alone"], net, **work, rounds=4, engine=engine).history
    for done in (1, 4):
        turns = Counter(client for cohort in found.cohort[:done] for client in cohort)
        nets = [sgd(net, [CLIENTS[client]] * 2 * count) for client, count in turns.items()]
        expected = fmean(loss_of(each, SMALL["test"]) for each in nets)
        assert found.test_loss[done - 1] == pytest.approx(expected, rel=1e-5)


def test_alone_is_tuned_by_accuracy_and_a_baseline_with_a_fixed_rate_is_not_tuned():
    # Each client lacks a class, on which its loss grows the more that it trains.
    clients = [(x[y != n % 3], y[y != n % 3]) for n, (x, y) in enumerate(CLIENTS)]
    methods = {"alone": {"lr": [1e-4, 3]}, "pooled": {"lr": 0.1}}
    compare(methods, clients=clients, validation=SMALL["test"], trials=2, local_epochs=20)
    searches = read("a/tuning.json")["methods"]
    idle, trained = (history(f"a/tuning/alone/trial-{number}")[-1] for number in (1, 2))
    assert idle["validation_loss"] < trained["validation_loss"]
    assert (searches["alone"]["winner"], list(searches)) == ({"lr": 3}, ["alone"])


def test_a_second_call_keeps_what_is_done_and_may_add_to_it():
    compare(vary={"local_steps": [1]})
    written = {path: path.stat().st_mtime_ns for path in Path("a").glob("*/runs/*/*/*")}
    table = compare(["fedavg", "scaffold"], seeds=2, vary={"local_steps": [1, 2]}).table
    assert written
    assert written == {path: path.stat().st_mtime_ns for path in written}
    assert table["seeds"].tolist() == [2] * 4
    compare(["fedavg", "scaffold"], seeds=2, vary={"local_steps": [1, 2]}, rounds=3)
    assert len(history("a/local_steps=1/runs/fedavg/seed-0")) == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": lambda: nn.Linear(4, 3, bias=False)}, "the model of seed 0"),
        ({"clients": CLIENTS[::-1]}, "the data of seed 0"),
        ({"test": CLIENTS[0]}, "the test data"),
        ({"lr_schedule": lambda round: 0.25}, "the lr_schedule option"),
        ({"local_steps": 3}, "local_steps changed"),
        ({"rounds": 1}, "is at round 2"),
        ({"vary": {"local_steps": [1]}}, "without vary"),
    ],
)
def test_a_change_is_refused_and_changes_nothing(change, message):
    first = {"lr_schedule": lambda round: 0.5}
    compare(**first)
    before = {path: path.read_bytes() for path in Path("a").rglob("*.*") if path.is_file()}
    with pytest.raises(fewsync.InputError, match=message):
        compare(**first | change)
    assert before == {path: path.read_bytes() for path in Path("a").rglob("*.*") if path.is_file()}


class Scaled(fewsync.FedAvg):
    def __init__(self, scale=1.0, **settings):
        super().__init__(**settings)
        self.scale, self.twice = scale, 2 * self.lr

    def step(self, worker, gradient):
        worker.y -= self.twice * self.scale * gradient(worker.y)


class NeedsScale(fewsync.FedAvg):
    def __init__(self, scale, **settings):
        super().__init__(**settings)
        self.scale = scale

    def step(self, worker, gradient):
        worker.y -= worker.round.lr * 2 * self.scale * gradient(worker.y)


def test_what_an_algorithm_sets_in_its_init_survives_other_settings():
    methods = {
        "plain": fewsync.FedAvg(lr=0.1),
        "as given": Scaled(0.25, lr=0.2),
        "derived": {"algorithm": Scaled(0.125), "lr": 0.4},
        "required": {"algorithm": NeedsScale(0.125), "lr": 0.4},
    }
    losses = compare(methods=methods, trials=0, seeds=1).table.test_loss.tolist()
    assert losses == pytest.approx([losses[0]] * 4, rel=1e-5)

    entangled = Scaled()
    entangled.twice = 7.0
    with pytest.raises(fewsync.InputError, match="Cannot change the lr of Scaled"):
        compare(methods={"mine": {"algorithm": entangled, "lr": 0.4}}, trials=0)


def test_callbacks_may_change_unless_they_change_the_model():
    def cooling(factor):
        return [lambda record, model: setattr(model[1], "negative_slope", factor / record["round"])]

    def model():
        return nn.Sequential(nn.Linear(4, 3), nn.LeakyReLU())

    clients = [(torch.randn(8, 4), torch.randint(3, (8,)))]
    job = {"model": model, "clients": clients, "test": clients[0], "methods": ["fedavg"]}
    job |= {"seeds": 1, "trials": 0}
    for callbacks in ([], [lambda *_: None]):
        compare(**job, out="watched", callbacks=callbacks)
    for _ in range(2):
        compare(**job, out="cooled", callbacks=cooling(0.5))
    with pytest.raises(fewsync.InputError, match="a callback changed"):
        compare(**job, out="cooled", callbacks=cooling(0.25))


@pytest.mark.parametrize("lazy", [False, True])
def test_an_edit_to_any_example_that_was_read_is_refused(lazy):
    rows = [[(torch.randn(4), n % 3) for n in range(40)] for _ in range(6)]
    job = {"clients": UserList(rows) if lazy else rows, "test": rows[0], "out": "a", "seeds": 1}
    job |= {"model": lambda: nn.Linear(4, 3), "methods": ["fedavg"], "trials": 1}
    assert compare(**job).table.equals(compare(**job).table)
    rows[5][15][0][2] += 1
    with pytest.raises(fewsync.InputError, match=r"the data.* changed"):
        compare(**job)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": [fewsync.FedAvg(), fewsync.FedAvg(lr=1)]}, "Two methods"),
        ({"methods": {"fedavg": {"drop_rate": 0.5}}}, "same for all"),
        ({"local_step": 1}, "Did you mean 'local_steps'"),
        ({"seed": 1}, "Did you mean 'seeds'"),
        ({"vary": {"alpha": [1]}}, "must be a function with a parameter called alpha"),
        ({"baseline": "fedavgg"}, "Did you mean 'fedavg'"),
        ({"vary": {"lr": [1]}, "methods": {"fedavg": {"lr": 2}}}, "vary decides lr"),
        ({"vary": {"lr": [1]}, "clients": lambda **_: CLIENTS}, "could be meant for"),
        ({"methods": ["pooled"], "clients": Lazy()}, "as a list"),
        ({"methods": ["alone"], "privacy": fewsync.Privacy(noise_multiplier=1)}, "without noise"),
        ({"vary": {"local_steps": 3}}, "give values"),
        ({"vary": {"clients_per_round": [2, 9]}}, "only 4 clients"),
        ({"tuning_measure": "validation_f1"}, "tuning_goal"),
        (
            {"tuning_measure": "validation_f1", "tuning_goal": "max", "trials": 1},
            "no single number",
        ),
    ],
)
def test_bad_input_is_refused_before_any_file(options, message):
    with pytest.raises(fewsync.InputError, match=message):
        compare(**options)
    assert not Path("a").exists()


SCRIPT = """
from dataclasses import dataclass
from types import SimpleNamespace
import torch, fewsync, fewsync.reports
fewsync.reports.write_report = lambda folders, **_: SimpleNamespace(summary="", page="")

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()

@dataclass(frozen=True, kw_only=True)
class Mine(fewsync.FedAvg):
    def server_rule(self):
        return fewsync.rules.Nesterov()

x = torch.randn(60, 4)
clients = [(part, part.argmax(1)) for part in x.split(20)]
for jobs in (2, 1):
    print(fewsync.compare(
        lambda: Net(4, 4), clients, [Mine()], test=clients[0], rounds=2, seeds=2, trials=3,
        engine="loop", workers=1, out=str(jobs), jobs=jobs, progress=False,
    ).table.to_json(double_precision=15))
"""


@pytest.mark.slow
def test_what_a_script_defines_runs_in_other_processes_with_the_same_result():
    Path("script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    shared, alone = map(json.loads, done.stdout.splitlines())
    assert shared == alone
    assert read("2/tuning.json") == read("1/tuning.json")
