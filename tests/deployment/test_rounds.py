"""A study against the simulation of the same files, in one process."""

import json
import random
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from scipy.stats import chisquare

import fewsync as library
from tests.command import fewsync, history, read
from tests.deployment.support import SETTINGS, SITES, assert_close_weights, deploy, run_study

PLAIN = "--no-secure-sums"
DP_SGD = "--set privacy_unit=example --set privacy_noise_multiplier=3 --set schema=schema.toml"
OWN_CODE = {
    "layers.py": "from torch import nn\ndef block(n): return nn.Sequential("
    "nn.Linear(n, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(0.2))",
    "net.py": "from torch import nn\ndef make(shape, outputs):\n    from layers import block\n"
    "    return nn.Sequential(block(shape[0]), nn.Linear(6, outputs))",
    "lab/__init__.py": "",
    "lab/sizes.py": "STEP = 0.5",
    "lab/rules.py": "import fewsync\nfrom .sizes import STEP\nclass Half(fewsync.FedAvg):\n"
    "    def finish(self, w): return {'d': (w.y - w.x) * (1 + w.client)}\n"
    "    asks_for = ('client',)\n"
    "    def apply(self, x, state, mean, round): x += STEP * mean['d']",
}


def simulate(settings):
    if "schema.toml" in settings:
        fewsync("schema data --target ill --out schema.toml")
    fewsync(f"run --data data {settings.replace(PLAIN, '')} --out simulated")


def assert_same_history(but=()):
    found, expected = (
        history(f"{run}/private" if Path(run, "private").exists() else run)
        for run in ("real", "simulated")
    )
    assert len(found) == len(expected)
    for one, other in zip(found, expected, strict=True):
        for name in other.keys() - {"seconds", "bytes_up", "bytes_down"}:
            if not name.startswith(but):
                assert one[name] == pytest.approx(other[name], abs=1e-5), name


@pytest.mark.parametrize(
    "settings",
    [
        "--algorithm local-adam --set lr_decay=0.9 --set diagnostics=true",
        "--algorithm ditto --set finetune_epochs=1 --set local_steps=[1,2,3] --seed 7",
        "--algorithm qfedavg --set compression=int8 --set eval_every=3",
        "--target dose --algorithm feddyn --set lr=0.3 --rounds 12 --set validation_share=0.3 "
        "--set patience=1",
        "--set privacy_noise_multiplier=3 --set privacy_repeatable=true --set schema=schema.toml",
        f"--algorithm fedvarp --set clients_per_round=2 --set drop_rate=0.2 {PLAIN}",
        f"--algorithm fedbuff --set clients_per_round=1 --set concurrency=3 {PLAIN}",
        f"--algorithm scaffold --set aggregator=median --set diagnostics=true {PLAIN}",
        f"--set sampler=power-of-choice --set clients_per_round=1 {PLAIN}",
    ],
)
def test_a_study_repeats_the_simulation(settings):
    simulate(settings := f"{SETTINGS} {settings}")
    deploy(settings)
    run_study()
    assert_close_weights("real", "simulated")
    assert_same_history()


def test_own_code_travels_with_the_study_and_its_run_predicts():
    for name, text in OWN_CODE.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    Path("unused.py").write_text("SECRET = 1")
    simulate(f"{SETTINGS} --model net.py:make --algorithm lab.rules:Half --set drop_last=true")
    deploy("simulated")
    copied = {path.name for path in Path("study/cork/code").rglob("*.py")}
    assert copied == {Path(name).name for name in OWN_CODE}
    for name in OWN_CODE:
        Path(name).unlink()
    run_study()
    assert_close_weights("real", "simulated")
    assert_close_weights("real", "study/oslo/model", tolerance=0)
    assert_same_history()
    found, expected = (read(run, "outcome.json")["clients"] for run in ("real", "simulated"))
    for one, other in zip(found, expected, strict=True):
        assert one | {"classes": None} == pytest.approx(other | {"classes": None}, abs=1e-5)
    output = fewsync("predict real data/york.csv --model study/server/code/model/net.py:make")
    assert output.count("yes") + output.count("no") >= 110
    assert "fewsync serve" in fewsync("run --resume real", code=2)
    fewsync("report real simulated --out report")


def test_arrays_at_the_sites():
    rng = np.random.default_rng(0)
    Path("arrays").mkdir()
    for site in SITES:
        np.savez(f"arrays/{site}.npz", x=rng.normal(3, 2, (50, 1, 4, 4)), y=np.arange(50) % 3)
    settings = "--rounds 2 --model linear --set augment=true --set crop_padding=1"
    fewsync(f"run --data arrays {settings} --out simulated")
    deploy(settings)
    run_study(files="arrays/{}.npz")
    assert_close_weights("real", "simulated")


def test_personal_tensors_stay_at_the_sites():
    simulate(settings := f"{SETTINGS} --set personal=*bias")
    deploy(settings)
    run_study()
    assert_same_history(but="test_")
    assert "stayed at the sites" in fewsync("predict real data/cork.csv", code=2)
    models = [load_file(f"study/{site}/model/model.safetensors") for site in SITES]
    assert not torch.equal(*(next(v for n, v in m.items() if "bias" in n) for m in models[:2]))
    mean = {name: sum(model[name] for model in models) / 3 for name in models[0]}
    torch.testing.assert_close(mean, load_file("simulated/model.safetensors"), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        "--algorithm scaffold --set compression=int8",
        f"--algorithm feddyn --set clients_per_round=2 {PLAIN}",
    ],
)
def test_crashes_at_random_moments_change_nothing(settings):
    deploy(f"{SETTINGS} {settings}")
    shutil.copytree("study", "calm")
    run_study("calm", "simulated")
    rng, replies = random.Random(0), Counter()
    fatal = {(site, n) for site in SITES for n in rng.sample(range(1, 14), 2)}
    fatal |= {("server", n) for n in rng.sample(range(1, 50), 3)}

    def crashes(who):
        replies[who] += 1
        return (who, replies[who]) in fatal

    run_study(crashes=crashes)
    assert all(replies[who] > n for who, n in fatal)
    assert_close_weights("real", "simulated", tolerance=0)
    assert_same_history()


def test_the_server_receives_only_noise_and_no_mask_twice():
    deploy(f"{SETTINGS} --model mlp --rounds 2 --set lr=0")  # Every update is exactly zero.
    uploads = iter(range(10**6))
    link, _ = run_study(crashes=lambda who: who == "oslo" and next(uploads) == 7)
    sent = [(site, reply) for site, reply in link.replies if reply.tensors]
    assert {name for _, reply in sent for name in reply.tensors} == {"masked"}
    assert all(set(reply.fields) <= {"forms"} for _, reply in sent)
    for site in SITES:
        words = np.concatenate([r.tensors["masked"].numpy() for s, r in sent if s == site])
        assert len(np.unique(words)) == len(words) > 50_000
        assert chisquare(np.bincount(words.view(np.uint8), minlength=256)).pvalue > 1e-9
        logged = Path("study", site, "sent.jsonl").read_text().splitlines()
        kinds = [reply.kind for name, reply in link.replies if name == site]
        assert [json.loads(line)["kind"] for line in logged] == kinds
    assert len({line for line in link.said if "fingerprint" in line}) == 1


def test_dp_sgd_repeats_the_simulation_and_sends_nothing_else():
    simulate(settings := f"{SETTINGS} {DP_SGD} --set privacy_repeatable=true")
    deploy(f"{settings} {PLAIN}")
    link, _ = run_study()
    assert_close_weights("real", "simulated")
    assert_same_history(but=("test_", "gradient_evaluations"))
    for _, reply in link.replies:
        assert not reply.fields.get("scores")
        assert not reply.fields.get("examples")
        assert np.isnan(reply.fields.get("stats", [np.nan] * 2)[1])
    fewsync("report real --out report")
    assert "prediction" in fewsync("predict real data/cork.csv")


def test_a_crash_spends_no_privacy_and_a_second_run_is_refused():
    fewsync("schema data --target ill --out schema.toml")
    deploy(f"{SETTINGS} {DP_SGD.replace('noise_multiplier=3', 'epsilon=0.5')} --rounds 2")
    replies = iter(range(10**6))
    link, _ = run_study(crashes=lambda who: who == "cork" and next(replies) == 2)
    assert [r.kind for site, r in link.replies if site == "cork"].count("train") == 3
    assert 0.49 < history("real")[-1]["epsilon"] <= 0.5
    assert "has spent the study's ε" in run_study(out="again", code=2)[1]


def test_a_site_that_diverges_ends_the_study_for_everyone():
    deploy(f"{SETTINGS} --target dose --set lr=1e4")
    link, output = run_study(code=1)
    assert "a secure sum cannot leave a site out" in output
    assert all("stopped the study" in str(site.ending) for site in link.sites.values())
    assert read("real", "outcome.json")["diverged"]


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def test_a_site_refuses_what_would_change_the_result_silently():
    deploy(SETTINGS)
    replies = iter(range(10**6))

    def until_round_two(who):
        if who == "server" and next(replies) == 30:
            raise library.FewsyncError("Halted.")

    run_study(code=1, crashes=until_round_two)
    shutil.copytree("study", "whole")

    def refusal():
        output = run_study(code=2)[1]
        shutil.copytree("whole", "study", dirs_exist_ok=True)
        return output

    edit("study/oslo/settings.toml", "batch_size = 16", "batch_size = 8")
    assert "differs from" in refusal()
    Path("study/oslo/private/checkpoint.safetensors").unlink()
    assert "does not hold that round" in refusal()
    Path("study/oslo/private/mask-key.json").unlink()
    assert "a new key for oslo" in refusal()
    rows = Path("data/oslo.csv").read_text()
    pd.read_csv("data/oslo.csv")[1:].to_csv("data/oslo.csv", index=False)
    assert "not those with which it began" in refusal()
    Path("data/oslo.csv").write_text(rows)
    deploy(SETTINGS, out="other")
    assert "holds another run" in run_study("other", code=2)[1]

    run_study()
    run_study(out="again")
    assert_close_weights("real", "again", tolerance=0)
    assert_close_weights("study/cork/model", "study/cork/model-2", tolerance=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.drop(columns="dose"), "lacks the column 'dose'"),
        (lambda table: table.assign(bed=1), "has a column 'bed' that most sites lack"),
    ],
)
def test_the_site_whose_columns_differ_is_told_before_it_sends_a_statistic(change, message, caplog):
    change(pd.read_csv("data/york.csv")).to_csv("data/york.csv", index=False)
    deploy(SETTINGS)
    link, output = run_study(code=2)
    assert message in output
    assert [site for site, reply in link.replies if reply.kind == "summarise"] == ["cork", "oslo"]
    assert "york" in caplog.text


@pytest.mark.parametrize("rows", [45, 46, 49])
def test_a_summary_is_the_same_however_many_rows_a_withheld_class_has(rows):
    deploy(SETTINGS)
    table, previews = pd.read_csv("data/cork.csv")[:rows], set()
    for rare in (1, 2, 4):
        table.assign(ill=["no"] * rare + ["yes"] * (rows - rare)).to_csv("few.csv", index=False)
        previews.add(fewsync("join study/cork --data few.csv --check"))
    (preview,) = previews
    assert '"yes"' in preview
    assert '"no"' not in preview
