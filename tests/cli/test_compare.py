"""`fewsync compare` is fair, and loses nothing."""

import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import psutil
import pytest

from fewsync import reports
from tests.command import (
    assert_same_weights,
    fewsync,
    fewsync_process,
    history,
    read,
    wait_for_rounds,
)

SMALL = "--model linear --clients 6 --clients-per-round 2 --rounds 3 --jobs 1 --set workers=1"


@pytest.fixture(autouse=True)
def without_reports(request, monkeypatch):
    """Drawing takes longer than these comparisons do."""
    if "report" not in request.node.name:
        nothing = SimpleNamespace(summary="", page="")
        monkeypatch.setattr(reports, "write_report", lambda folders, **_: nothing)


def test_the_demo_ends_in_a_report():
    output = fewsync("compare demo --rounds 4 --trials 2 --set tuning_rounds=2 --jobs 1 --out a")
    page = Path(output.split("Report: ")[1].strip()).read_text(encoding="utf-8")
    assert all(label in page and label in output for label in ("fedavg", "fedadamom", "local-adam"))


def test_one_seed_gives_every_method_the_same_clients_weights_and_cohorts():
    names = ["fedavg", "fadas", "local-adam", "scaffold"]
    # At rate 0 the weights stay as they began.
    flags = "--seeds 2 --trials 0 --set lr=0 --set diagnostics=true"
    fewsync(f"compare {SMALL} --algorithms {','.join(names)} {flags} --out a")

    def draws(name, seed):
        folder = f"a/runs/{name}/seed-{seed}"
        mixes = [client["classes"] for client in read(folder, "outcome.json")["clients"]]
        return mixes, [record["cohort"] for record in history(folder)]

    for name in names[1:]:
        assert draws(name, 1) == draws("fedavg", 1)
        assert_same_weights(f"a/runs/{name}/seed-1", "a/runs/fedavg/seed-1")
    assert all(map(list.__ne__, draws("fedavg", 0), draws("fedavg", 1)))


def test_repeating_the_command_with_more_rounds_extends_the_finals_and_not_the_trials():
    command = f"compare {SMALL} --algorithms fedavg --trials 1 --seeds 1 --out a"
    fewsync(command)
    fewsync(f"{command} --rounds 5")
    lengths = [len(history(f"a/{run}")) for run in ("tuning/fedavg/trial-1", "runs/fedavg/seed-0")]
    assert lengths == [3, 5]
    assert "patience changed" in fewsync(
        f"{command} --rounds 5 --set patience=9 --set validation_share=0.1", code=2
    )


def test_tuning_is_equal_and_never_sees_the_test_set():
    fewsync(f"compare {SMALL} --algorithms fedavg,minibatch-sgd --trials 4 --seeds 1 --out a")
    for label, found in read("a/tuning.json")["methods"].items():
        trials = [history(f"a/tuning/{label}/trial-{number}") for number in range(1, 5)]
        assert not any("test_loss" in record for trial in trials for record in trial)
        scores = [fmean(record["validation_loss"] for record in trial) for trial in trials]
        assert [trial["score"] for trial in found["trials"]] == pytest.approx(scores)
        confirmed = [trial for trial in found["trials"] if trial["confirmed"] is not None]
        assert found["trials"][scores.index(min(scores))] in confirmed
        assert found["winner"] in [trial["settings"] for trial in confirmed]
        used = read(f"a/runs/{label}/seed-0/config.toml")["hyperparameters"]
        assert found["winner"].items() <= used.items()


@pytest.mark.parametrize("search", ["grid", "random"])
def test_the_defaults_are_a_trial_and_a_deleted_trial_is_redone_as_it_was(search):
    fewsync(f"compare {SMALL} --algorithms fedprox --trials 5 --search {search} --seeds 1 --out a")
    before = read("a/tuning.json")
    trials = [trial["settings"] for trial in before["methods"]["fedprox"]["trials"]]
    assert trials[0] == {"lr": 0.1, "mu": 0.01, "server_lr": 1.0}
    assert len({str(trial) for trial in trials}) == 5
    shutil.rmtree("a/tuning/fedprox/trial-2")
    fewsync("compare --resume a --jobs 1")
    assert read("a/tuning.json") == before
    for number, settings in enumerate(trials, 1):
        used = read(f"a/tuning/fedprox/trial-{number}/config.toml")["hyperparameters"]
        assert settings.items() <= used.items()


def test_a_winner_at_the_edge_is_flagged_and_divergence_stops_nothing():
    Path("my.toml").write_text(
        'seeds = 1\ntuning_measure = "validation_accuracy"\n'
        '[methods.inside]\nalgorithm = "fedavg"\nlr = [1e-6, 0.3, 1e38]\n'
        '[methods.edge]\nalgorithm = "fedavg"\nlr = [1e-6, 1e-3, 0.3]\n'
        '[methods.hopeless]\nalgorithm = "fedavg"\nlr = [1e36, 1e37, 1e38]\n'
    )
    fewsync(f"compare my.toml {SMALL} --rounds 6 --out a")
    methods = read("a/tuning.json")["methods"]
    assert methods["inside"]["winner"] == methods["edge"]["winner"] == {"lr": 0.3}
    assert (methods["inside"]["edges"], methods["edge"]["edges"]) == ([], ["lr"])
    assert methods["inside"]["trials"][2]["score"] is None
    assert read("a/runs/hopeless/seed-0/outcome.json")["diverged"]
    assert not read("a/runs/edge/seed-0/outcome.json")["diverged"]


def test_each_setting_of_vary_is_the_comparison_that_it_names():
    command = f"compare {SMALL} --algorithms fedavg --seeds 1 --trials 2 --set engine=loop"
    fewsync(f"{command} --vary local_steps=1 --vary compression=none,int8 --out a")
    fewsync("compare --resume a --vary local_steps=1,2 --jobs 1")
    fewsync(f"{command} --set local_steps=2 --out b")
    setting = "a/compression=none,local_steps=2"
    assert len(read("a/vary.json")) == 4
    assert read(setting, "tuning.json") == read("b/tuning.json")
    assert_same_weights(f"{setting}/runs/fedavg/seed-0", "b/runs/fedavg/seed-0")
    assert "also has" in fewsync("compare --resume a --vary local_steps=2", code=2)
    assert "holds other work" in fewsync(f"{command} --out a", code=2)


def test_a_final_run_equals_fewsync_run():
    fewsync(f"compare {SMALL} --algorithms fedadam --seeds 4,7 --trials 0 --out a")
    fewsync("run a/runs/fedadam/seed-7/config.toml --out b")
    assert_same_weights("a/runs/fedadam/seed-7", "b")


def test_a_restart_skips_what_has_finished_and_may_add_to_it():
    command = f"compare {SMALL} --trials 2 --set local_epochs=2 --set weight_decay=0.01"
    fewsync(f"{command} --algorithms fedavg --seeds 1 --out a")
    written = {path: path.stat().st_mtime_ns for path in Path("a").glob("*/*/*/*")}
    fewsync(f"{command} --algorithms fedavg --seeds 1 --out a")
    fewsync("compare --resume a --algorithms fedavg,fedadam --seeds 2 --jobs 1")
    assert written == {path: path.stat().st_mtime_ns for path in written}

    fewsync("compare --resume a --rounds 5 --jobs 1")
    short = "--set tuning_rounds=3 --set confirm_rounds=3"
    fewsync(f"{command} --algorithms fedadam --seeds 2 --rounds 5 {short} --out b")
    assert_same_weights("a/runs/fedadam/seed-1", "b/runs/fedadam/seed-1")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("--clients 7", "clients changed"),
        ("--set tuning_share=0.3", "tuning_share changed"),
        ("--seeds 5,6", "has seeds [0]"),
        ("--rounds 2", "is at round 3"),
    ],
)
def test_a_folder_never_mixes_two_comparisons(change, message):
    fewsync(f"compare {SMALL} --algorithms fedavg --seeds 1 --trials 0 --out a")
    before = Path("a/comparison.toml").read_text()
    assert message in fewsync(f"compare --resume a {change}", code=2)
    assert Path("a/comparison.toml").read_text() == before


def test_a_users_own_rule_is_compared_and_an_edit_of_it_is_noticed():
    source = "import fewsync\nrule = fewsync.Composed(server=fewsync.rules.Nesterov())\n"
    Path("invention.py").write_text(source)
    command = (
        f"compare {SMALL} --algorithms invention.py:rule,fedadamom --seeds 1 --trials 2 --out a"
    )
    fewsync(command)
    assert read("a/runs/invention.py-rule/seed-0/config.toml")["label"] == "invention.py:rule"
    fewsync("compare --resume a")
    Path("invention.py").write_text(source.replace("Nesterov", "Adam"))
    written = {path: path.stat().st_mtime_ns for path in Path("a").glob("*/fedadamom/*/*")}
    assert "run again: invention.py:rule." in fewsync(command)
    assert written == {path: path.stat().st_mtime_ns for path in written}
    old, new = (
        read(f"a/{at}runs/invention.py-rule/seed-0/run.json") for at in ("set-aside/1/", "")
    )
    assert [run["identity"]["algorithm.server"] for run in (old, new)] == ["Nesterov", "Adam"]


def test_resuming_keeps_the_trials_of_a_grid_with_a_range_before_a_list():
    Path("my.toml").write_text("[methods.fedavg]\nlr = {low = 0.01, high = 1}\nserver_lr = [1, 2]")
    fewsync(f"compare my.toml {SMALL} --trials 4 --seeds 1 --out a")
    before = read("a/tuning.json")
    assert "run again" not in fewsync("compare --resume a --jobs 1")
    assert read("a/tuning.json") == before


def test_a_method_may_have_its_own_model_and_the_baselines_leave_the_others_data_alone():
    command = f"compare {SMALL} --seeds 1 --trials 0 --algorithms fedavg"
    fewsync(f"{command} --out a")
    fewsync(f"{command},fedprox,pooled,alone --set fedprox.model=mlp --out b")
    assert_same_weights("a/runs/fedavg/seed-0", "b/runs/fedavg/seed-0")
    assert read("b/runs/fedprox/seed-0/config.toml")["model"] == "mlp"
    fewsync("run b/runs/pooled/seed-0/config.toml --out c")
    assert_same_weights("b/runs/pooled/seed-0", "c")
    assert "each client trained alone" in fewsync("predict b/runs/alone/seed-0 x.npy", code=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--algorithms fedavg,fedadamon", "Did you mean 'fedadamom'?"),
        ("--algorithms fedavg,des-loc", "every client"),
        ("--set fedavg.clients=3", "clients must be the same for all"),
        ("--set fedavgg.lr=1", "Did you mean 'fedavg'?"),
        ("--set fedavg.beta1=0.5", "fedavg has no beta1"),
        ("--set trails=3", "Did you mean 'trials'?"),
        ("--set beta2=[0.5,1.5]", "beta2 must be in"),
        ("--set lr=[]", "To search lr"),
        ("--set fedavg.lr=[1,2] --set fedadam.lr=[1,2,3]", "Every method gets 2 trials"),
        ("--set lr=[1,2] --trials 0", "trials cannot be 0"),
        ("--set fedavg.lr=1 --set fedavg.server_lr=1", "fedavg has nothing left to search"),
        ("--vary rounds=1,2", "rounds cannot be varied"),
        ("--vary local_steps", "To vary local_steps"),
        ("--vary local_step=1,2", "Did you mean 'local_steps'?"),
        ("--vary local_steps=1,2 --set fedavg.local_epochs=2", "vary decides local_steps"),
        ("--seeds 0", "1 to 1000 seeds"),
        ("--seeds 99999999999", "1 to 1000 seeds"),
        ("--seeds two", "seeds must be a whole number"),
        ("--trials 99999999", "trials must be in"),
        ("--search gird", "Did you mean 'grid'?"),
        ("--rounds 0", "rounds must be"),
        ("--clients-per-round 7", "only 6 clients"),
    ],
)
def test_bad_input_gets_one_line_before_any_training(arguments, message):
    output = fewsync(f"compare {SMALL} {arguments}", code=2)
    assert message in output
    assert output.count("\n") == 1
    assert not Path("runs").exists()


@pytest.mark.slow
def test_two_commands_share_a_folder_and_get_the_result_of_one():
    command = f"compare {SMALL} --algorithms fedavg,fedadam --trials 2 --seeds 2 --set engine=loop"
    with fewsync_process(f"{command} --out a") as other:
        while other.poll() is None and not Path("a/comparison.toml").exists():
            time.sleep(0.01)
        fewsync(f"{command} --out a")
        output = other.communicate(timeout=120)[0]
    assert other.returncode == 0, output
    fewsync(f"{command} --out b")
    assert read("a/tuning.json") == read("b/tuning.json")
    for run in ("fedavg/seed-0", "fedadam/seed-1"):
        assert len(history(f"a/runs/{run}")) == 3
        assert_same_weights(f"a/runs/{run}", f"b/runs/{run}")


def test_a_runs_folder_is_not_taken_over():
    fewsync("run --rounds 1 --out a")
    assert "holds other work" in fewsync(f"compare {SMALL} --out a", code=2)


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_processes_share_the_runs_and_end_with_the_command(ending):
    settings = f"compare {SMALL} --algorithms fedadamom,scaffold --seeds 1 --trials 0"
    settings += " --set engine=loop"  # The length of the job would choose one.
    with fewsync_process(f"{settings} --jobs 2 --rounds 99999 --out a") as process:
        for name in ("fedadamom", "scaffold"):
            wait_for_rounds(process, Path(f"a/runs/{name}/seed-0/metrics.jsonl"))
        children = psutil.Process(process.pid).children()
        assert "Another process" in fewsync("compare --resume a --seeds 2", code=2)
        process.send_signal(ending)
        # As a scheduler does, and again and again, so that some signal falls within a save.
        while ending == signal.SIGTERM and process.poll() is None:
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.terminate()
            time.sleep(0.001)
        output = process.communicate(timeout=60)[0]  # It ends once no child holds the pipe.
    assert len(children) >= 2
    assert "Traceback" not in output
    assert ("compare --resume a" in output) == (ending != signal.SIGKILL)
    saved = list(Path("a").rglob("model.safetensors"))
    assert len(saved) == 2 or ending == signal.SIGKILL

    rounds = 2 + max(path.read_text().count("\n") for path in Path("a").rglob("metrics.jsonl"))
    fewsync(f"compare --resume a --rounds {rounds} --jobs 1")
    fewsync(f"{settings} --rounds {rounds} --out b")
    for name in ("fedadamom", "scaffold"):
        assert_same_weights(f"a/runs/{name}/seed-0", f"b/runs/{name}/seed-0")
