import json
import math

import numpy as np
import pytest
import torch

import fewsync
from fewsync.reports import write_report
from fewsync.runs.folder import RunFolder
from fewsync.runs.history import read_history
from tests.reports.folders import methods_in, rows_of, write_run

RECALL = [0.5, math.nan, -math.inf]


def strictly(line):
    return json.loads(line, parse_constant=pytest.fail)


@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor])
def test_a_value_for_each_class_is_strict_json_and_reads_back(tmp_path, kind):
    record = {"round": 1, "test_recall": kind(RECALL), "test_confusion": kind([RECALL, RECALL])}
    RunFolder(tmp_path).append(record)
    stored = strictly((tmp_path / "metrics.jsonl").read_text())
    assert stored["test_confusion"] == [stored["test_recall"]] * 2 == [[0.5, None, None]] * 2
    (read,) = read_history(tmp_path)
    np.testing.assert_equal(read["test_confusion"], [[0.5, math.nan, math.nan]] * 2)


def test_a_run_with_lists_resumes_and_is_reported(tmp_path):
    torch.manual_seed(0)
    data = torch.eye(3), torch.arange(3)
    model, run = torch.nn.Linear(3, 3), tmp_path / "run"
    options = {"test": data, "checkpoint": run, "progress": True, "resume": True}
    options["callbacks"] = [lambda record, _: record.update(test_recall=RECALL)]
    fewsync.simulate(model, [data], fewsync.FedAvg(lr=5), rounds=1, **options)
    history = fewsync.simulate(model, [data], fewsync.FedAvg(lr=5), rounds=2, **options).history
    np.testing.assert_equal(history[0]["test_recall"], [0.5, math.nan, math.nan])
    (row,) = rows_of(write_report([run]), "results")
    final = float(row["Final accuracy (%): mean"])
    assert final == pytest.approx(100 * history[-1]["test_accuracy"])
    assert final > 0


def test_an_algorithms_seed_is_not_taken_for_the_runs(tmp_path):
    runs = [
        write_run(
            tmp_path / f"a-{n}", [0.5], python=True, identity={"seed": n, "algorithm.seed": 7}
        )
        for n in (0, 1)
    ]
    (method,) = methods_in(*runs)
    assert [run.seed for run in method.runs] == [0, 1]
