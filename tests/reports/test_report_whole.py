import json
import subprocess
import sys
from html.parser import HTMLParser

import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import fewsync
from fewsync.cli import app
from fewsync.reports import curves, write_report
from fewsync.reports.clients import client_tables
from fewsync.reports.paper import Paper
from tests.reports.folders import ACCURACY, method_of, methods_in, rows_of, write_run

pytestmark = pytest.mark.draws

ODD = r"=<b>_$\x{$ & 5%|"


def outcome(accuracies, measure="own test examples"):
    clients = [
        {"name": f"{ODD}{n}", "examples": 3 + n, "classes": [n, 3], "accuracy": a, "loss": 1.0}
        for n, a in enumerate(accuracies)
    ]
    return {"class_names": [ODD, "_no"], "client_measure": measure, "clients": clients}


class Parsed(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    root = tmp_path_factory.mktemp("comparison")
    (root / "comparison.toml").touch()
    for seed in range(2):
        for slug, label, last in (("a", "fedavg", 0.7), ("b", ODD, 0.8 + seed / 10)):
            folder, clients = root / f"runs/{slug}/seed-{seed}", outcome([0.5, last, None])
            write_run(folder, [0.3, 0.6, last], label=label, seed=seed, outcome=clients)
        folder, lost = root / f"runs/c/seed-{seed}", {"diverged": True}
        write_run(folder, [0.2], label="wild", seed=seed, rounds=3, outcome=lost)
    write_run(root / "tuning/a/trial-0", [0.99], label="a trial")
    trials = [{"settings": {"lr": 0.1}, "score": 0.25}, {"settings": {"lr": 1}, "score": None}]
    search = {"trials": trials, "winner": {"lr": 0.1}, "edges": ["lr"]}
    tuning = {"measure": "validation_loss", "rounds": 2, "methods": {"fedavg": search}}
    (root / "tuning.json").write_text(json.dumps(tuning))
    written = write_report([root], targets=["75%"], rounds=[2], link="1 Gbit/s, 5 ms")
    assert written.page == root / "report/index.html"
    return written


def test_the_page_stands_alone_and_names_stay_text(report):
    page = Parsed(report.page)
    assert not page.tags & {"script", "link", "b"}
    assert {link.split(",")[0].split("-")[0] for link in page.links} == {
        "data:image/png;base64",
        "#section",
    }
    assert ODD in page.text
    assert "1 Gbit/s, 5 ms" in page.text
    assert "a trial" not in page.text


def test_the_results_best_first(report):
    columns = ["Method", "Seeds", "Rounds to 75%", "At round 2 (%)", "Final accuracy (%)"]
    assert [[row[column] for column in columns] for row in rows_of(report, "results")] == [
        [f"'{ODD}", "2", "3 ± 0", "60.00 ± 0.00", "85.00 ± 7.07"],
        ["fedavg", "2", "3+", "60.00 ± 0.00", "70.00 ± 0.00"],
        ["wild", "2 (2 diverged)", "diverged", "diverged", "diverged"],
    ]
    gap = rows_of(report, "differences")[0]["Final accuracy (points): difference"]
    assert float(gap) == pytest.approx(15)
    assert "85.00 ± 7.07" in report.summary
    assert "Diverged runs: wild (2 of 2)." in report.summary


def test_tuning_is_shown_with_its_edges(report):
    (row,) = rows_of(report, "tuning")
    assert list(row.values())[:5] == ["fedavg", "lr=0.1", "lr", "2 (1 diverged)", "0.2500"]
    assert "edge of what was tried for fedavg (lr)" in report.summary


def test_every_table_and_figure_is_a_file(report):
    tables = ("results", "differences", "clients", "tuning", "trials", "settings", "runs")
    assert {path.name for path in report.page.parent.glob("tables/*")} == {
        f"{name}.{suffix}" for name in tables for suffix in ("csv", "md", "tex")
    }
    figures = {path.stem: path for path in report.page.parent.glob("figures/*.png")}
    assert {"rounds", "bytes", "gradients", "time", "partition", "clients"} <= set(figures)
    for path in figures.values():
        assert path.with_suffix(".pdf").exists()
        with Image.open(path) as image:
            assert image.width >= 900


def test_a_private_run_is_drawn_against_its_epsilon(tmp_path):
    privacy = {"privacy": "Privacy", "privacy.clip": 1.0, "privacy.delta": 1e-5}
    write_run(tmp_path / "run", [0.5, 1.5], key="epsilon", identity=privacy)
    with Image.open(write_report([tmp_path]).page.parent / "figures" / "epsilon.png") as image:
        assert image.width > 900


def test_a_few_natural_clients_have_a_column_each(report):
    row = rows_of(report, "clients")[0]
    assert (row["Worst tenth (%)"], row[f"'{ODD}1 (%)"]) == ("50.00 ± 0.00", "85.00 ± 7.07")


def test_the_worst_tenth_by_hand(tmp_path):
    clients = outcome([None] + [n / 100 for n in range(21, 0, -1)])
    (table,) = client_tables(
        methods_in(write_run(tmp_path / "a", [0.5], outcome=clients)), ACCURACY
    )
    assert [cell.text for cell in table.rows[0][1:]] == ["11.00", "2.00", "1.00"]


def test_a_curve_is_the_mean_of_sound_seeds_against_summed_costs(tmp_path):
    seeds = [None, 0.4, None, 0.6], [None, 0.2, None, 0.8], [None, 0.1]
    method = method_of(tmp_path, *seeds, diverged={2}, rounds=4)
    figure = curves.plot([method], ACCURACY, lambda run: run.history.costs["bytes_up"], "Bytes")
    mean, lost, cross = (line.get_xydata().tolist() for line in figure.axes[0].lines)
    assert mean == [[8000, 30], [16000, 70]]
    assert lost == cross == [[8000, 10]]
    assert figure.legends[0].get_texts()[0].get_text() == "a (1 diverged)"
    assert set(figure.axes[0].collections[0].get_paths()[0].vertices[:, 1]) == {20, 40, 60, 80}


def test_published_figures_stand_apart_from_measured_ones(tmp_path):
    paper = Paper(
        [method_of(tmp_path, [0.5, 0.72], label="fedavg", recipe="cifar-10-cnn")], ACCURACY
    )
    (table,) = paper.tables()
    assert paper.points("rounds_to") == [71, 78]
    assert [[cell.text for cell in row[1:]] for row in table.rows] == [
        ["measured", "2", "2+", "not run", "not run"],
        ["published, Table 6", "207", "906", "73.80", "78.42"],
    ]
    assert "Hou et al." in table.notes[0]
    assert "rounds is 2, and 1000 in the paper." in table.notes[1]
    for recipe in ("demo", "unheard-of"):
        assert not Paper(
            [method_of(tmp_path, [0.5], label=recipe, recipe=recipe)], ACCURACY
        ).tables()


def test_the_command_on_a_real_regression_from_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inputs = torch.linspace(-1, 1, 16).view(8, 2)
    data = (inputs, inputs.sum(1, keepdim=True))
    options = {"loss": torch.nn.MSELoss(), "test": data, "rounds": 4, "engine": "loop"}
    final = {}
    for name, lr in {"slow": 0.01, "quick": 0.3}.items():
        algorithm = fewsync.FedAvg(lr=lr)
        model = torch.nn.Linear(2, 1)
        result = fewsync.simulate(model, [data, data], algorithm, checkpoint=name, **options)
        final[name] = result.history[-1]["test_loss"]
    answer = CliRunner().invoke(app, ["report", "slow", "quick", "--baseline", "quick"])
    assert answer.exit_code == 0, answer.output
    assert "Against quick" in answer.output
    assert "not comparable" not in answer.output
    assert all(f"{loss:#.4g}" in answer.output for loss in final.values())
    assert (tmp_path / "report/index.html").is_file()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nowhere"], "does not exist"),
        (["run/run.json"], "not a folder"),
        (["empty"], "no run in"),
        (["new"], "finished a round"),
        (["run", "--target", "140"], "such as 0.71"),
        (["run", "--round", "0"], "from 1"),
        (["run", "--link", "100"], "with its unit"),
        (["run", "--baseline", "fedavgg"], "Did you mean 'fedavg'"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "run", [0.5])
    write_run(tmp_path / "new", [], rounds=5)
    (tmp_path / "empty").mkdir()
    answer = CliRunner().invoke(app, ["report", *arguments])
    assert (answer.exit_code, cause in answer.output) == (2, True)
    assert not list(tmp_path.rglob("report"))


def test_a_report_runs_no_code_of_the_users_and_loads_no_torch(tmp_path):
    (tmp_path / "mine.py").write_text("raise SystemExit(3)")
    write_run(tmp_path / "run", [None], algorithm="mine:Rule", model="mine:build", rounds=9)
    script = (
        "import sys, fewsync; fewsync.reports.write_report('run');"
        "assert not {'torch', 'matplotlib.pyplot'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
