"""A resumed run is the unbroken run, bit for bit."""

import json
import multiprocessing
import os
import resource
import signal
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fewsync
from fewsync.algorithms.catalogue import ALGORITHMS
from fewsync.core import storage
from tests.support import assert_same_model, make_clients, make_mlp, without_seconds


def run(folder, algorithm=None, **options):
    algorithm = algorithm or fewsync.SCAFFOLD()
    test, *clients = make_clients([9, 4, 6, 8, 10, 12])
    job = {
        "model": make_mlp(nn.BatchNorm1d(40), nn.Dropout(0.2), width=40),
        "clients": clients,
        "rounds": 10,
        "clients_per_round": None if algorithm.needs_everyone else 2,
        "batch_size": 4,
        "lr_decay": 0.9,
        "test": test,
        "eval_every": 3,
        "diagnostics": True,
    }
    return fewsync.simulate(algorithm=algorithm, checkpoint=folder, **job | options)


def stored(folder):
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return without_seconds(map(json.loads, lines))


def assert_same_folder(found, expected):
    assert stored(found) == stored(expected)
    for name in ("checkpoint.safetensors", "model.safetensors"):
        torch.testing.assert_close(
            load_file(found / name), load_file(expected / name), rtol=0, atol=0
        )
    assert sorted(os.listdir(found)) == sorted(os.listdir(expected))  # noqa: PTH208


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        *((cls(), {}) for cls in dict.fromkeys(ALGORITHMS.values())),
        (fewsync.FADAS(concurrency=5, delay_adaptive=True), {}),
        (fewsync.LocalAdam(), {"compression": "int8"}),
        (fewsync.FedAvg(), {"validation": make_clients([9], seed=3)[0], "patience": 2}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else type(value).__name__,
)
def test_extending_a_finished_run(algorithm, options, tmp_path):
    whole = run(tmp_path / "whole", algorithm, **options)
    run(tmp_path / "parts", algorithm, rounds=5, **options)
    parts = run(tmp_path / "parts", algorithm, resume=True, **options)
    assert_same_model(parts.model, whole.model, tolerance=0)
    assert without_seconds(parts.history) == without_seconds(whole.history)
    assert_same_folder(tmp_path / "parts", tmp_path / "whole")


def run_until_killed(folder, during_write):
    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def callback(record, _):
        if record["round"] == 8 and not during_write:
            die()
        if record["round"] == 6 and during_write:
            # Half a file, at the moment that the whole one would have been moved into place.
            storage.Path.chmod = lambda path, _: (os.truncate(path, 100), die())

    run(folder, checkpoint_every=3, callbacks=[callback])


@pytest.mark.parametrize("during_write", [False, True])
def test_resuming_after_sigkill(during_write, tmp_path):
    context = multiprocessing.get_context("forkserver")
    process = context.Process(target=run_until_killed, args=(tmp_path / "killed", during_write))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert len(stored(tmp_path / "killed")) == (6 if during_write else 7)
    with (tmp_path / "killed" / "metrics.jsonl").open("a") as file:
        file.write('{"round": 8, "train_l')

    rounds = []
    run(tmp_path / "killed", resume=True, callbacks=[lambda r, _: rounds.append(r["round"])])
    assert rounds[0] == (4 if during_write else 7)
    run(tmp_path / "whole")
    assert_same_folder(tmp_path / "killed", tmp_path / "whole")


def test_ctrl_c_in_mid_round_saves_the_last_whole_round(tmp_path):
    finished = []

    def loss(output, target):
        if len(finished) == 4 and next(calls) == 1:
            raise KeyboardInterrupt
        return nn.functional.cross_entropy(output, target)

    calls = iter(range(100))
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "cut", engine="loop", loss=loss, callbacks=[lambda *_: finished.append(1)])
    resumed = run(
        tmp_path / "cut", resume=True, loss=loss, callbacks=[lambda *_: finished.append(1)]
    )
    assert (len(finished), resumed.engine) == (10, "loop")
    run(tmp_path / "whole", engine="loop")
    assert_same_folder(tmp_path / "cut", tmp_path / "whole")


def test_resuming_a_finished_run_or_an_empty_folder(tmp_path):
    first = run(tmp_path, resume=True)
    again = run(tmp_path, resume=True)
    assert again.history == first.history
    assert_same_model(again.model, first.model, tolerance=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"resume": False}, "already holds a run"),
        ({"seed": 1}, r"seed changed .* \(it was 0, and is now 1\)"),
        ({"algorithm": fewsync.SCAFFOLD(lr=0.2)}, "algorithm.lr changed"),
        ({"clients": make_clients([4, 6, 8, 10, 12], seed=5)}, "the data changed"),
        ({"model": make_mlp()}, "the model's structure changed"),
        ({"rounds": 2}, "is at round 3"),
    ],
)
def test_another_run_never_touches_the_folder(changes, message, tmp_path):
    run(tmp_path, rounds=3)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(fewsync.InputError, match=message):
        run(tmp_path, **{"resume": True} | changes)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("checkpoint.safetensors", lambda data: data[:-10], "damaged"),
        ("checkpoint.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (
            "checkpoint.safetensors",
            lambda data: data.replace(b'"format_version":"2"', b'"format_version":"3"'),
            "Upgrade",
        ),
        ("metrics.jsonl", lambda data: data[: data.index(b"\n") + 1], "has 1 rounds"),
    ],
)
def test_damage_is_named(name, damage, message, tmp_path):
    run(tmp_path, rounds=3)
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with pytest.raises(fewsync.InputError, match=message):
        run(tmp_path, resume=True)


def test_a_folder_in_use_is_refused(tmp_path):
    def intrude(*_):
        with pytest.raises(fewsync.InputError, match="Another process"):
            run(tmp_path, resume=True)

    assert len(run(tmp_path, rounds=1, callbacks=[intrude]).history) == 1


def test_the_saved_model_is_a_plain_state_dict_even_with_ties(tmp_path):
    layer = nn.Linear(4, 4)
    model = nn.Sequential(layer, layer).double()
    result = run(tmp_path, model=model, rounds=1)
    model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_same_model(model, result.model, tolerance=0)


@pytest.mark.parametrize("room", [50, 700])  # The history fails first, or else the checkpoint.
def test_a_full_disk_is_named_and_spoils_nothing(room, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(record, _):
        if record["round"] == 3:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))

    try:
        with pytest.raises(fewsync.FewsyncError, match="Cannot write"):
            run(tmp_path / "cut", checkpoint_every=1, callbacks=[fill_the_disk])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    run(tmp_path / "cut", resume=True)
    run(tmp_path / "whole")
    assert_same_folder(tmp_path / "cut", tmp_path / "whole")


def test_a_read_only_folder_is_refused(tmp_path):
    run(tmp_path, rounds=3)
    for path in (tmp_path, *tmp_path.iterdir()):
        path.chmod(0o555)
    user = os.geteuid()
    os.seteuid(user or 65534)  # root may write anywhere
    try:
        with pytest.raises(fewsync.InputError, match="Cannot write to"):
            run(tmp_path, resume=True, rounds=4)
    finally:
        os.seteuid(user)
        tmp_path.chmod(0o755)


@pytest.mark.parametrize("engine", ["compiled", "batched", "tuned", "loop"])
@pytest.mark.parametrize("name", ["local-adam", "sparseloco"])
def test_clients_from_a_checkpoint_and_from_memory_are_added_in_one_order(name, engine, tmp_path):
    """A file gives a client's tensors back sorted by name, which must not set it apart."""
    # In float32: the usual float64 model gives the same bits in either order.
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3))
    clients = [(torch.randn(8, 4), torch.randint(3, (8,))) for _ in range(12)]
    options = {"personal": ["2.*"], "clients_per_round": 5, "batch_size": 4, "engine": engine}
    train = partial(fewsync.simulate, model, clients, fewsync.algorithm(name), **options)
    train(rounds=2, checkpoint=tmp_path)
    resumed = train(rounds=6, checkpoint=tmp_path, resume=True)
    assert_same_model(resumed.model, train(rounds=6).model, tolerance=0)
