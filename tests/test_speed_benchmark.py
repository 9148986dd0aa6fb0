"""The speed benchmark gives every contender the work that its method describes."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.speed import arrays
from benchmarks.speed.contenders import TITLES, line_up
from benchmarks.speed.runners import torch_models, torch_setup, with_plain
from benchmarks.speed.runners.job import Clock, Job
from benchmarks.speed.workloads import WORKLOADS


def small_job(name, folder, **changes):
    sizes = {"clients": 2, "cohort": 2, "mean_size": 8, "rounds": 1, "test_size": 4}
    workload = replace(WORKLOADS[name], **sizes, **changes)
    return Job(workload, arrays.prepare(workload, folder, folder, None), "cpu")


@pytest.mark.parametrize("name", WORKLOADS)
def test_every_library_has_a_row_for_every_workload(name):
    workload = WORKLOADS[name]
    contenders = line_up(workload, TITLES, "cpu", all_variants=False, engines=False)
    assert {contender.library for contender in contenders} == set(TITLES)
    assert workload.model in torch_models.MODELS


def test_the_plain_loop_averages_batch_statistics(tmp_path, monkeypatch):
    model = nn.Sequential(nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(3 * 32 * 32, 10))
    monkeypatch.setitem(torch_models.MODELS, "resnet18-bn", lambda: model)
    monkeypatch.setattr(Clock, "report", lambda *_: None)
    with_plain.run(job := small_job("resnet18-bn", tmp_path))
    images = torch.from_numpy(arrays.load(job.arrays, "train")[0])
    torch.testing.assert_close(model[0].running_mean, 0.1 * images.mean((0, 2, 3)))
    assert model[0].num_batches_tracked == 1


def test_bert_masks_its_padding_and_shares_only_what_trains(tmp_path):
    pytest.importorskip("peft")
    job = small_job("bert-lora", tmp_path)
    model = torch_setup.without_frozen_state(torch_setup.initial_model(job)).eval()
    # Two adapters of rank 8 in each of two layers, and the classifier.
    assert sum(map(torch.numel, model.state_dict().values())) == 4 * 2 * 8 * 128 + 129 * 10

    tokens, _ = arrays.load(job.arrays, "train")
    lengths = np.count_nonzero(tokens != arrays.PADDING, axis=1)
    shortest = torch.from_numpy(tokens[lengths.argmin()])[None]
    assert lengths.min() < lengths.max()
    torch.testing.assert_close(model(shortest), model(shortest[:, : lengths.min()]))
