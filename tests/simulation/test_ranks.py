"""One simulation shared among real processes."""

import sys
from collections import UserList
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import fewsync
from benchmarks.slow_link import slow_link
from tests import command
from tests.ranks import can_make_namespaces, started
from tests.support import Tables, assert_same_history, assert_same_model, make_clients, make_mlp


def run(algorithm, model_seed=0, spoil=False, **options):
    test, *clients = make_clients([9, 4, 6, 8, 10, 12, 0, 4])
    if spoil:
        clients[1][0].fill_(torch.nan)
    model = make_mlp(nn.BatchNorm1d(60), nn.Dropout(0.2), width=60, seed=model_seed)
    cohort = None if algorithm.needs_everyone else 3
    defaults = {"rounds": 6, "clients_per_round": cohort, "batch_size": 4, "diagnostics": True}
    return fewsync.simulate(model, clients, algorithm, test=test, **defaults | options)


def assert_same_run(found, expected):
    assert_same_model(found.model, expected.model)
    assert_same_history(found.history, expected.history)


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (fewsync.FedAdamom(clip_value=0.05), {}),
        (fewsync.LocalAdam(), {"spoil": True}),
        (fewsync.SCAFFOLD(), {"drop_rate": 0.4}),
        (fewsync.DiLoCo(), {"compression": "int8"}),
        (fewsync.DESLOC(u_every=2, v_every=3), {}),
        (fewsync.FAFED(), {"clients_per_round": 1}),
        (fewsync.FADAS(concurrency=5), {}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else type(value).__name__,
)
def test_two_ranks_equal_one_process(algorithm, options, two_ranks):
    expected = run(algorithm, **options)
    for found in two_ranks(lambda rank: run(algorithm, model_seed=rank, **options)):
        assert_same_run(found, expected)


@pytest.mark.parametrize("form", ["tensors", "datasets", "lazy"])
def test_ranks_that_hold_different_data_are_refused(form, two_ranks):
    def work(rank):
        clients = make_clients([6] * 7)
        clients[-1][0][3] += rank
        if form == "datasets":
            clients = [list(zip(*client, strict=True)) for client in clients]
        with pytest.raises(fewsync.InputError, match="checksum of the clients' data"):
            fewsync.simulate(
                make_mlp(), UserList(clients) if form == "lazy" else clients, fewsync.FedAvg()
            )

    two_ranks(work)


def test_a_checkpoint_knows_the_examples_that_every_rank_read(two_ranks, tmp_path):
    def train(change):
        clients = make_clients([6] * 8)
        clients[7][0][3] += change  # The second rank trains this client.
        clients = UserList(list(zip(*client, strict=True)) for client in clients)
        job = {"rounds": 1, "checkpoint": tmp_path, "resume": True, "engine": "loop"}
        return fewsync.simulate(make_mlp(), clients, fewsync.FedAvg(), **job).round

    assert two_ranks(lambda _: train(0)) == [train(0)] * 2
    with pytest.raises(fewsync.InputError, match="client 7"):
        train(1)


def test_ranks_share_the_work_reduce_once_a_round_and_only_the_first_writes(two_ranks, tmp_path):
    def work(rank):
        steps, calls = [], []

        class Counting(fewsync.FedAvg):
            def step(self, worker, gradient):
                steps.append(worker.round.lr == 0.1)  # A rehearsal has another rate.
                super().step(worker, gradient)

        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce:
            options = {"engine": "loop", "callbacks": [lambda *_: calls.append(1)]}
            run(Counting(), clients_per_round=None, checkpoint=tmp_path / str(rank), **options)
        return sum(steps), reduce.call_count, len(calls)

    assert two_ranks(work) == [(36, 6, 6), (36, 6, 0)]
    assert [path.name for path in tmp_path.iterdir()] == ["0"]


def test_a_run_resumes_on_another_number_of_ranks(two_ranks, four_ranks, tmp_path):
    def part(rounds):
        return run(fewsync.SCAFFOLD(), rounds=rounds, checkpoint=tmp_path, resume=True)

    two_ranks(lambda _: part(3))
    four_ranks(lambda _: part(6))
    assert_same_run(part(9), run(fewsync.SCAFFOLD(), rounds=9))


def test_every_rank_hears_of_a_refusal(two_ranks, tmp_path):
    run(fewsync.FedAvg(), checkpoint=tmp_path)

    def work(rank):
        with pytest.raises(fewsync.InputError, match="already holds a run"):
            run(fewsync.FedAvg(), checkpoint=tmp_path)
        with pytest.raises(fewsync.InputError, match="seed is 0 on rank 0 and 1 on rank 1"):
            run(fewsync.FedAvg(), seed=rank)
        return run(fewsync.FedAvg(), seed=rank, distributed=False)

    assert_same_run(two_ranks(work)[1], run(fewsync.FedAvg(), seed=1))


@pytest.mark.slow
@pytest.mark.skipif(not can_make_namespaces(), reason="needs Linux, root and iproute2")
def test_the_command_across_two_network_namespaces(tmp_path):
    with slow_link() as hosts, ExitStack() as stack:
        launchers = [
            host.command(
                *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2"),
                *(f"--node-rank={rank}", f"--master-addr={hosts[0].address}"),
                *(
                    "-m",
                    "fewsync",
                    "run",
                    "--algorithm=scaffold",
                    "--rounds=5",
                    f"--out=rank{rank}",
                ),
            )
            for rank, host in enumerate(hosts)
        ]
        processes = [stack.enter_context(started(each, cwd=tmp_path)) for each in launchers]
        outputs = [process.communicate(timeout=200)[0] for process in processes]
        assert [process.returncode for process in processes] == [0, 0], outputs
        assert hosts[1].bytes_sent() > 5 * 2 * 55_210 * 4

    assert ["saved in" in output for output in outputs] == [True, False]
    assert [path.name for path in tmp_path.iterdir()] == ["rank0"]
    command.fewsync(f"run --algorithm scaffold --rounds 5 --out {tmp_path / 'alone'}")
    found, alone = (load_file(tmp_path / run / "model.safetensors") for run in ("rank0", "alone"))
    torch.testing.assert_close(found, alone, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("algorithm", [fewsync.FedAvg(), fewsync.FedBuff(concurrency=4)])
def test_a_buffer_that_only_one_rank_has_made(algorithm, two_ranks):
    def work(rank):
        model, clients = make_mlp(Tables(None)), make_clients([4] * 5)
        return fewsync.simulate(model, clients, algorithm, clients_per_round=1, rounds=4)

    for found in two_ranks(work):
        assert_same_run(found, work(0))
