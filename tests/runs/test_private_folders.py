"""What a private run shares, and how it counts the ε that it has spent."""

import json
import shutil

import pytest
import torch
from torch import nn

import fewsync
from fewsync.reports import write_report

dp_accounting = pytest.importorskip("dp_accounting")

CLIENTS = [(torch.randn(6, 4), torch.randint(3, (6,))) for _ in range(8)]
SHARED = {"metrics.jsonl", "model.safetensors", "run.json", "privacy-ledger.txt", ".lock"}


def train(folder, privacy=None, **options):
    privacy = privacy or fewsync.Privacy(noise_multiplier=2.0)
    job = {"rounds": 6, "test": CLIENTS[0], "engine": "loop", "resume": True} | options
    model, algorithm = nn.Linear(4, 3), fewsync.SCAFFOLD()
    return fewsync.simulate(model, CLIENTS, algorithm, privacy=privacy, checkpoint=folder, **job)


def exact_epsilon(releases):
    """With every client in every round, the releases make one Gaussian mechanism."""
    return dp_accounting.get_epsilon_gaussian(2.0 / releases**0.5, 1e-5)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def killed(folder, copy, at, **options):
    """Leave in `copy` what a kill in round `at` would, with a checkpoint every three rounds."""

    def snapshot(record, _):
        if record["round"] == at:
            shutil.copytree(folder, copy)

    train(folder, checkpoint_every=3, callbacks=[snapshot], **options)
    return copy


def test_only_listed_entries_lie_outside_the_private_folder(tmp_path):
    def note(record, _):
        record["a patient"] = "Ann"

    run = tmp_path / "run"
    result = train(run, diagnostics=True, client_test=CLIENTS, callbacks=[note])
    assert {path.name for path in run.iterdir()} == SHARED | {"private"}
    assert (run / "private").stat().st_mode & 0o777 == 0o700
    assert lines(run / "private/metrics.jsonl") == result.history
    shared = [{"round": r["round"], "epsilon": r["epsilon"]} for r in result.history]
    assert lines(run / "metrics.jsonl") == shared
    assert "data" not in (run / "run.json").read_text()

    report = write_report(run)
    assert report.summary.endswith(str(private_page := run / "private/report/index.html"))
    assert "accuracy" in private_page.read_text()
    assert "accuracy" not in report.page.read_text()
    assert "not private" not in report.page.read_text()
    page = report.page.read_bytes()
    shutil.rmtree(run / "private")
    assert write_report(run).page.read_bytes() == page
    with pytest.raises(fewsync.InputError, match="not its private/checkpoint"):
        train(run, rounds=9)


def test_rounds_that_a_crash_undid_are_charged_again(tmp_path):
    once = killed(tmp_path / "run", tmp_path / "once", at=5)
    twice = killed(once, tmp_path / "twice", at=4)
    assert lines(once / "metrics.jsonl")[-1]["epsilon"] == pytest.approx(exact_epsilon(8), 1e-3)
    spent = [record["epsilon"] for record in train(twice).history]
    assert spent == pytest.approx([exact_epsilon(n) for n in (1, 2, 6, 7, 8, 9)], 1e-3)
    assert train(twice, rounds=7).history[-1]["epsilon"] == pytest.approx(exact_epsilon(10), 1e-3)


def test_a_crash_leaves_a_run_with_a_target_fewer_rounds(tmp_path):
    privacy = fewsync.Privacy(epsilon=3.0)
    crashed = killed(tmp_path / "run", tmp_path / "crashed", at=5, privacy=privacy)
    with pytest.raises(fewsync.InputError, match="Resume it with rounds=4"):
        train(crashed, privacy)
    assert 2.99 < train(crashed, privacy, rounds=4).history[-1]["epsilon"] <= 3


def test_no_lost_file_lowers_the_epsilon(tmp_path):
    crashed = killed(tmp_path / "run", tmp_path / "crashed", at=5)
    outcomes = set()
    for number, file in enumerate(path for path in crashed.rglob("*") if path.is_file()):
        copy = shutil.copytree(crashed, tmp_path / str(number))
        (copy / file.relative_to(crashed)).unlink()
        try:
            outcomes.add(round(train(copy).history[-1]["epsilon"], 2))
        except fewsync.InputError:
            outcomes.add("refused")
    assert outcomes == {"refused", round(exact_epsilon(8), 2)}
    (crashed / "privacy-ledger.txt").write_text("1\n2\n3\n")
    with pytest.raises(fewsync.InputError, match="missing or cut short"):
        train(crashed)


def test_a_repeatable_run_is_labelled_wherever_its_epsilon_is(tmp_path):
    result = train(tmp_path, fewsync.Privacy(noise_multiplier=2.0, repeatable=True))
    for record in (*result.history, *lines(tmp_path / "metrics.jsonl")):
        assert record["privacy"] == "not private"
    shutil.rmtree(tmp_path / "private")
    report = write_report(tmp_path)
    for text in (report.summary, (tmp_path / "report/tables/privacy.csv").read_text()):
        assert "(not private)" in text


def test_a_short_private_run_of_noise_alone_has_diverged():
    clients = [(torch.full((4, 4), torch.nan), torch.zeros(4, dtype=torch.long))] * 3
    privacy = fewsync.Privacy(noise_multiplier=2.0)
    with pytest.raises(fewsync.DivergedError):
        fewsync.simulate(nn.Linear(4, 3), clients, fewsync.FedAvg(), rounds=2, privacy=privacy)


@pytest.mark.parametrize("trials", [0, 1])
def test_a_comparison_shares_no_score_and_tuning_voids_its_epsilon(trials, tmp_path):
    def compare():
        return fewsync.compare(
            lambda: nn.Linear(4, 3), CLIENTS, ["fedavg"], test=CLIENTS[0], rounds=2, seeds=2,
            trials=trials, privacy=fewsync.Privacy(noise_multiplier=2.0), engine="loop",
            out=tmp_path, jobs=1, progress=False,
        )  # fmt: skip

    comparison = compare()
    assert comparison.table.test_loss.notna().all()
    assert (tmp_path / "private/report/index.html").is_file()
    assert ("not private" in comparison.report.read_text()) == bool(trials)
    assert ("Releasing all 2 runs" in comparison.summary) != bool(trials)
    for folder in list(tmp_path.rglob("private")):
        assert folder.stat().st_mode & 0o777 == 0o700
        shutil.rmtree(folder)
    shared = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert not [word for word in (b"_loss", b'"score"', b"the data", b"seconds") if word in shared]
    with pytest.raises(fewsync.InputError, match="without its private folder"):
        compare()
