"""What a report takes from a comparison's plan, and how it shows references and further numbers."""

import json

import pytest
import tomli_w
import torch
from torch import nn

import fewsync
from fewsync.core.errors import InputError
from fewsync.core.version import FORMAT
from fewsync.reports import figures, write_report
from fewsync.runs.discovery import find_rebuildable_runs, find_runs
from tests import command
from tests.reports.folders import rows_of, write_run


@pytest.fixture(autouse=True)
def drawn(monkeypatch):
    """The figures of the last report, by name. They are kept and not rendered, which is slow."""
    kept = {}

    def keep(name, figure, dpi):
        kept[name] = figure
        return {f"{name}.png": b""}

    monkeypatch.setattr(figures, "figure_files", keep)
    return kept


def plan(folder, labels, seeds=(0,)):
    folder.mkdir(exist_ok=True)
    values = {"format_version": FORMAT, "seeds": list(seeds), "methods": {n: {} for n in labels}}
    (folder / "comparison.toml").write_text(tomli_w.dumps(values))


def final(folder, label, scores, seed=0, identity=(), **columns):
    """A final run made from Python. Each of `columns` gives a further key's value in each round."""
    identity = {"algorithm": "Mine", "seed": seed, "the data": seed} | dict(identity)
    run = write_run(folder / f"runs/{label}/seed-{seed}", scores, python=True, identity=identity)
    records = command.history(run)
    for key, values in columns.items():
        for record, value in zip(records, values, strict=True):
            record[key] = value
    (run / "metrics.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    return run


def vary(folder, values):
    settings = [{"folder": f"alpha={value}", "values": {"alpha": value}} for value in values]
    (folder / "vary.json").write_text(json.dumps(settings))


def colours(figure):
    legend = figure.legends[0]
    pairs = zip(legend.get_texts(), legend.legend_handles, strict=True)
    return {text.get_text(): line.get_color() for text, line in pairs}


def test_only_what_the_plan_lists_is_found_unless_its_folder_is_named(tmp_path):
    plan(tmp_path, ["zeta", "alpha"], seeds=[1, 0])
    runs = {
        (n, s): final(tmp_path, n, [0.5], s) for n in ("alpha", "old", "zeta") for s in range(3)
    }
    aside = final(tmp_path / "set-aside/1", "zeta", [0.9])
    for place in ("tuning/zeta/confirm-1", "set-aside/1/tuning/zeta/trial-1"):
        write_run(tmp_path / place, [0.99])
    planned = [runs[label, seed] for label in ("zeta", "alpha") for seed in (1, 0)]
    assert find_runs([tmp_path]) == find_runs([tmp_path / "runs"]) == planned
    assert find_runs([tmp_path / "runs/old"]) == [runs["old", seed] for seed in range(3)]
    assert find_runs([runs["zeta", 2]]) == [runs["zeta", 2]]
    assert find_runs([tmp_path / "set-aside"]) == [aside]


def test_a_plan_of_the_users_own_hides_no_run(tmp_path):
    (tmp_path / "comparison.toml").write_text("[methods.fedavg]")
    run = final(tmp_path, "other", [0.5])
    assert find_runs([tmp_path / "runs"]) == [run]


def test_an_ablation_has_panels_in_which_a_method_keeps_its_colour(tmp_path, drawn):
    plan(tmp_path, ["zeta", "alpha"])
    vary(tmp_path, [2, 1])
    for value, lead in {1: 0.1, 2: -0.1, 3: 0}.items():
        plan(folder := tmp_path / f"alpha={value}", ["zeta", "alpha"])
        final(folder, "zeta", [0.2, 0.5 + lead], drift=[1.0, 2.0])
        final(folder, "alpha", [0.2, 0.5], drift=[3.0, 4.0])
    report = write_report(tmp_path)
    assert [row["Method"] for row in rows_of(report, "by-setting")] == ["zeta", "alpha"]
    assert [row["Method"] for row in rows_of(report, "differences-by-setting")] == ["alpha"]
    panels = drawn["rounds-by-setting"].axes
    assert [axes.get_title() for axes in panels] == ["alpha=2", "alpha=1"]
    expected = colours(drawn["by-setting"])
    ends = [{line.get_color(): line.get_ydata()[-1] for line in axes.lines} for axes in panels]
    assert [end[expected["zeta"]] for end in ends] == pytest.approx([40, 60])
    assert len(drawn["history-drift-by-setting"].axes) == 2
    for value in (1, 2):
        assert "Against zeta" in write_report(tmp_path / f"alpha={value}").summary
        assert list(colours(drawn["rounds"]).items()) == list(expected.items())


def test_an_ablation_is_reported_before_its_baseline_has_begun_everywhere(tmp_path):
    plan(tmp_path, ["a", "b"])
    vary(tmp_path, [1, 2])
    for value, labels in {1: "b", 2: "ab"}.items():
        plan(tmp_path / f"alpha={value}", ["a", "b"])
        for label in labels:
            final(tmp_path / f"alpha={value}", label, [0.5])
    (row,) = rows_of(write_report(tmp_path), "differences-by-setting")
    assert (row["Method"], row["alpha=1"]) == ("b", "no verdict (no seed in common)")


def test_references_are_shown_but_do_not_compete(tmp_path, drawn):
    plan(tmp_path, ["pooled", "alone", "a", "b"], seeds=[0, 1])
    for seed in (0, 1):
        for name, last in {"Pooled": 0.9, "Alone": 0.3}.items():
            own = {"algorithm": name, "clients": 1, "the data": 7, "local_steps": 5 + seed}
            final(
                tmp_path, name.lower(), [0.8, last], seed, own, bytes_up=[0, 0], bytes_down=[0, 0]
            )
        final(tmp_path, "a", [0.4, 0.6], seed)
        final(tmp_path, "b", [0.4, 0.7 + seed / 100], seed)
    report = write_report(tmp_path, targets=[50])
    assert "Best final test accuracy: b" in report.summary
    assert "Against a" in report.summary
    assert "not comparable" not in report.page.read_text()
    assert [(row["Method"], row["Rounds to 50%"]) for row in rows_of(report, "results")] == [
        ("b", "2 ± 0"),
        ("a", "2 ± 0"),
        ("pooled (reference)", "n/a"),
        ("alone (reference)", "n/a"),
    ]
    table = (report.page.parent / "tables/results.md").read_text()
    assert "**70.50" in table
    assert "**90.00" not in table
    assert rows_of(report, "settings")[0]["Method"] == "Unless given below"
    levels = [line for line in drawn["rounds"].axes[0].lines if line.get_marker() == "None"]
    assert [(line.get_ydata()[0], line.is_dashed()) for line in levels] == [(90, True), (30, True)]
    assert list(colours(drawn["bytes"])) == list(colours(drawn["time"])) == ["a", "b"]


def test_one_plans_methods_may_have_their_own_model_and_sampler(tmp_path):
    final(tmp_path, "a", [0.5])
    final(tmp_path, "b", [0.6], identity={"sampler": "given", "the model's structure": 2})
    assert "not comparable" in write_report(tmp_path).summary
    plan(tmp_path, ["a", "b"])
    assert "Best final test accuracy: b" in write_report(tmp_path).summary


def test_the_user_chooses_the_score_and_further_numbers_are_drawn(tmp_path, drawn):
    odd = r"$\x/ gain"
    final(tmp_path, "a", [0.5, 0.9], test_perplexity=[30, 20.0], clipped=[0, 0], **{odd: [1, 2]})
    final(tmp_path, "b", [0.5, 0.6], test_perplexity=[30, 10.0], drift=[0.5, 0.25], **{odd: [1, 1]})
    report = write_report(tmp_path, rank_by="perplexity", targets=[15])
    assert "Best final test perplexity: b, at 10.00" in report.summary
    assert [row["Rounds to perplexity 15"] for row in rows_of(report, "results")] == ["2", "2+"]
    assert rows_of(report, "metrics")[0]["Final test accuracy (%)"] == "60.00"
    further = {name for name in drawn if name.startswith("history-")}
    assert further == {"history-test-accuracy", "history-x-gain", "history-drift"}
    assert list(drawn["history-drift"].axes[0].lines[0].get_ydata()) == [0.5, 0.25]
    drawn["history-x-gain"].draw_without_rendering()  # The dollar must not start a formula.
    assert "gain: a, at 2" in command.fewsync(
        f"report {tmp_path} --rank-by '{odd}' --rank-goal max"
    )
    for arguments, cause in [
        ({"rank_by": odd}, "low or high"),
        ({"rank_by": "test_perplexty"}, "Did you mean 'test_perplexity'"),
        ({"rank_by": "drift", "rank_goal": "least"}, "rank_goal"),
        ({"rank_goal": "min"}, "needs rank_by"),
    ]:
        with pytest.raises(InputError, match=cause):
            write_report(tmp_path, **arguments)


@pytest.mark.parametrize(("delays", "expected"), [("mild", [1.5, 7.5]), ("large", [1.5, 61.5])])
def test_synchronous_methods_are_timed_with_the_asynchronous_ones(
    tmp_path, drawn, delays, expected
):
    final(tmp_path, "sync", [0.5, 0.9], virtual_time=[1.5, 7.5])
    own = {"algorithm.delays": delays}
    final(tmp_path, "async", [0.5, 0.6], identity=own, virtual_time=[6, 12], staleness=[0, 1])
    final(tmp_path, "old", [0.5, 0.5])
    assert "No virtual time was recorded for old" in write_report(tmp_path).page.read_text()
    times = [list(line.get_xdata()) for line in drawn["virtual-time"].axes[0].lines]
    assert times == [expected, [6, 12]]


def test_tuning_shows_what_was_stopped_confirmed_and_never_tried(tmp_path):
    plan(tmp_path, ["a"])
    final(tmp_path, "a", [0.5])
    ends = {
        0.1: {"score": 0.3, "confirmed": 0.2},
        0.3: {"score": 0.25, "confirmed": 0.4},
        1: {"score": None, "stopped_at": 4},
        3: {"score": None},
    }
    trials = [{"settings": {"lr": lr, "server_lr": 1}} | end for lr, end in ends.items()]
    search = {"trials": trials, "winner": trials[0]["settings"]}
    tuning = {"measure": "validation_loss", "rounds": 9, "methods": {"old": search, "a": search}}
    (tmp_path / "tuning.json").write_text(json.dumps(tuning))
    report = write_report(tmp_path)
    (row,) = rows_of(report, "tuning")
    assert row["Winner"] == "lr=0.1 (not tuned: server_lr=1)"
    assert (row["Trials"], row["Confirmed"]) == ("4 (1 diverged, 1 stopped)", "0.2000")
    assert [(row["Validation loss"], row["Confirmed"]) for row in rows_of(report, "trials")] == [
        ("0.3000", "0.2000"),
        ("0.2500", "0.4000"),
        ("stopped at round 4", ""),
        ("diverged", ""),
    ]
    assert "were not tuned: a (server_lr)" in report.summary


def test_a_comparison_that_cannot_be_rebuilt_names_the_real_obstacle(tmp_path):
    plan(python := tmp_path / "python", ["a"])
    final(python, "a", [0.5])
    with pytest.raises(InputError, match="made from Python"):
        find_rebuildable_runs(python)
    with pytest.raises(InputError, match="is a comparison"):
        fewsync.load(python, nn.Linear(1, 1))
    plan(varied := tmp_path / "varied", ["a"])
    vary(varied, [1])
    plan(inner := varied / "alpha=1", ["a"])
    kept, _ = (write_run(inner / f"runs/{label}/seed-0", [0.5]) for label in ("a", "dropped"))
    with pytest.raises(InputError, match=r"such as .*alpha=1\.$"):
        find_rebuildable_runs(varied)
    assert find_rebuildable_runs(inner) == [kept]


def test_a_run_from_python_loads_into_a_model_and_says_that_it_has_no_encoder(tmp_path):
    clients = [(torch.eye(3), torch.arange(3))]
    options = {"rounds": 1, "engine": "loop", "checkpoint": tmp_path}
    result = fewsync.simulate(nn.Linear(3, 3), clients, fewsync.FedAvg(), **options)
    predictor = fewsync.load(tmp_path, nn.Linear(3, 3))
    assert torch.equal(predictor.model.weight, result.model.weight)
    with pytest.raises(InputError, match="has no encoder"):
        predictor.predict(torch.eye(3))
    with pytest.raises(InputError, match="give the module"):
        fewsync.load(tmp_path)


def test_a_private_score_ranks_only_the_private_page(tmp_path):
    identity = {"privacy": "Privacy", "privacy.clip": 1}
    run = write_run(tmp_path / "a", [0.5], python=True, identity=identity)
    write_run(run / "private", [0.5], python=True, identity=identity | {"the data": 1})
    for folder, own in {run: {}, run / "private": {"test_f1": 0.625}}.items():
        (record,) = command.history(folder)
        (folder / "metrics.jsonl").write_text(json.dumps(record | own | {"epsilon": 1}) + "\n")
    report = write_report(tmp_path, rank_by="f1")
    assert "The final test f1 of a is 0.6250" in report.summary
    assert "cannot rank the methods by f1" in report.page.read_text()
    assert "0.625" not in report.page.read_text()
