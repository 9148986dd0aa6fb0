"""A fast engine must never freeze what varies. Where it would, the run gets the loop's numbers."""

import itertools
import json
import random
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fewsync
from fewsync.adapters.objective import Objective
from fewsync.adapters.replica import Replica, Template
from fewsync.core.seeding import deterministic
from fewsync.engines import trace, trial
from fewsync.engines.compiled.engine import CompiledEngine
from fewsync.engines.trace import OperationMode
from tests.support import assert_same_history, assert_same_model, make_clients, make_mlp

CLIENTS = make_clients([12, 12, 9, 16])
falls_back = pytest.mark.falls_back


def run(engine, model=None, algorithm=None, clients=CLIENTS, **options):
    options = {"rounds": 3, "batch_size": 4, "workers": 1} | options
    model, algorithm = model or make_mlp(), algorithm or fewsync.FedAvg()
    return fewsync.simulate(model, clients, algorithm, engine=engine, **options)


def counts(target):
    return [1 + (target == label).sum() for label in range(3)]


LOSSES = {
    "index": lambda o, t: -o.log_softmax(1)[range(len(t)), list(t)].mean(),
    "rows": lambda o, t: F.cross_entropy(o, t) + o[:, list(t)].mean(),
    "legacy constructor": lambda o, t: F.cross_entropy(o, t, torch.Tensor(counts(t)).double()),
    "asarray": lambda o, t: F.cross_entropy(o, t, torch.asarray(counts(t)).double()),
    "new": lambda o, t: F.cross_entropy(o, t, o.new(counts(t))),
    "text": lambda o, t: F.cross_entropy(o, t) * (1 + repr(t).count("1")),
}


@falls_back
@pytest.mark.parametrize("name", LOSSES)
def test_a_batch_that_passes_through_python(name):
    found = run("compiled", loss=LOSSES[name])
    assert found.engine == "loop"
    assert_same_model(found.model, run("loop", loss=LOSSES[name]).model)


@falls_back
def test_two_traces_tell_a_frozen_value_that_is_too_small_to_show_at_first(monkeypatch):
    monkeypatch.setattr(trace, "_listed_tensors", lambda items: ())

    def loss(output, target):
        return F.cross_entropy(output, target) + 1e-12 * output[:, list(target)].mean()

    assert run("compiled", loss=loss).engine == "loop"


def test_lists_of_constants_and_stacks_of_tensors_still_compile():
    def loss(output, target):
        scores = output[torch.arange(len(target)), target] - output[:, [0, 2]].mean(1)
        return torch.stack([scores.mean(), output.new_tensor([1.0, 2.0]).sum()]).mean()

    assert_same_model(run("compiled", loss=loss).model, run("loop", loss=loss).model)


def late_counter():
    steps = [0]

    def rate(is_first):
        steps[0] = 0 if is_first else steps[0] + 1
        return 0.1 if steps[0] < 6 else 0.01

    return rate


def late_iterator():
    held = [itertools.count()]

    def rate(is_first):
        held[0] = itertools.count() if is_first else held[0]
        return 0.1 if next(held[0]) < 6 else 0.01

    return rate


def own_generator():
    generator = random.Random()
    return lambda is_first: generator.seed(0) if is_first else 0.1 * generator.random()


@falls_back
@pytest.mark.parametrize("engine", ["compiled", "tuned", "auto"])
@pytest.mark.parametrize("source", [late_counter, late_iterator, own_generator])
def test_a_step_that_reads_a_changing_python_value(source, engine):
    rate = source()

    @dataclass(frozen=True, kw_only=True)
    class Stateful(fewsync.FedAvg):
        def begin(self, worker):
            rate(True)

        def step(self, worker, gradient):
            gradient.descend(worker.y, rate(False), 0)

    found, expected = (run(e, algorithm=Stateful(), local_steps=9) for e in (engine, "loop"))
    assert found.engine == "loop"
    assert_same_model(found.model, expected.model)


@pytest.fixture
def breaks(monkeypatch):
    """Makes the compiled engine's steps 2% too long, from the round that is set."""
    prepare, since = CompiledEngine.prepare, [1]

    def wrongly(engine, broadcast, round):
        lr = round.lr * (1.02 if round.number >= since[0] else 1)
        prepare(engine, broadcast, type(round)(**vars(round) | {"lr": lr}))

    monkeypatch.setattr(CompiledEngine, "prepare", wrongly)
    return since


@falls_back
@pytest.mark.parametrize("name", ["fedavg", "local-adam", "scaffold"])
def test_a_small_error_in_float32_is_found_before_training(name, breaks):
    clients, model = make_clients([12] * 3, dtype=torch.float32), make_mlp().float()
    assert run("compiled", model, fewsync.algorithm(name), clients, rounds=1).engine == "loop"


@falls_back
@pytest.mark.parametrize(("since", "stop"), [(4, 12), (10, 12), (10, 11)])
def test_a_later_mismatch_leaves_no_wrong_round(since, stop, breaks, tmp_path):
    breaks[0] = since
    job = {"rounds": 12, "callbacks": [lambda record, model: record["round"] == stop]}
    found = run("compiled", checkpoint=tmp_path, checkpoint_every=1, **job)
    expected = run("loop", **job)
    assert found.engine == "loop"
    assert_same_model(found.model, expected.model, tolerance=0)
    assert_same_history(found.history, expected.history)
    stored = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert_same_history(list(stored), expected.history)


def warm(record, model):
    model[1].negative_slope = 0.2


@pytest.mark.parametrize(
    "options", [{"callbacks": [warm]}, {"privacy": fewsync.Privacy(noise_multiplier=0.1)}]
)
def test_a_later_mismatch_stops_a_run_that_cannot_start_again(options, breaks, tmp_path):
    breaks[0] = 4
    job = {"rounds": 9, "checkpoint": tmp_path, "checkpoint_every": 1, "resume": True} | options
    for _ in range(2):
        with pytest.raises(fewsync.FewsyncError, match='engine="loop"'):
            run("compiled", make_mlp(nn.LeakyReLU()), **job)
        assert not (tmp_path / "model.safetensors").exists()
        breaks[0] = 100


def test_checks_grow_rarer(monkeypatch):
    agrees, rounds = trial._agrees, []

    def noted(engine, tasks, sent, seed):
        rounds.append(sent.round.number - 1)
        assert len({id(task.examples) for task in tasks}) == 3
        return agrees(engine, tasks, sent, seed)

    monkeypatch.setattr(trial, "_agrees", noted)
    run("compiled", rounds=20)
    assert rounds == [0, 2, 4, 8, 16, 20]


@pytest.mark.parametrize("name", ["local-adam", "sparseloco", "fedsam"])
@pytest.mark.parametrize("engine", ["batched", "compiled"])
def test_rounding_that_an_algorithm_magnifies_is_no_mismatch(engine, name):
    # The bias before BatchNorm has a gradient of pure rounding, which Adam scales up to its rate.
    model = make_mlp(nn.BatchNorm1d(64), nn.ReLU(), width=64).float()
    clients = make_clients([16] * 4, dtype=torch.float32)
    compression = None if name == "sparseloco" else "int8"
    found = run(engine, model, fewsync.algorithm(name), clients, rounds=8, compression=compression)
    assert found.engine == engine


@pytest.mark.parametrize("engine", ["loop", "batched", "compiled"])
@pytest.mark.parametrize("owner", ["augment", "collate_fn", "lazy clients"])
def test_user_code_may_reuse_the_tensor_that_it_returned(owner, engine):
    clients = make_clients([8] * 4)
    batch, whole = torch.empty(4, 4).double(), torch.empty(8, 4).double()

    class Lazy:
        def __len__(self):
            return len(clients)

        def __getitem__(self, index):
            return whole.copy_(clients[index][0]), clients[index][1]

    def collate(rows):
        inputs, targets = torch.utils.data.default_collate(rows)
        return batch[: len(rows)].copy_(inputs), targets

    job = {
        "augment": {"clients": clients, "augment": lambda x, _: batch[: len(x)].copy_(x)},
        "collate_fn": {"clients": clients, "collate_fn": collate},
        "lazy clients": {"clients": Lazy()},
    }[owner]
    assert_same_model(run(engine, **job).model, run("loop", clients=clients).model)


@pytest.mark.parametrize("engine", ["batched", "compiled"])
def test_a_callback_may_give_data_and_constants_new_memory(engine):
    def trained(engine):
        clients, scale = make_clients([8] * 3), torch.ones(1000, 3).double()[-1]

        def move(record, model):
            scale.data = scale + 1
            for inputs, _ in clients:
                inputs.data = inputs * 0.9

        loss = lambda output, target: F.cross_entropy(output * scale, target)  # noqa: E731
        return run(engine, clients=clients, loss=loss, callbacks=[move]).model

    assert_same_model(trained(engine), trained("loop"))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32])
@pytest.mark.parametrize("other", [-1, 255, 300, 2**32 + 1])
def test_integers_compare_as_in_torch(dtype, other):
    clients = [(x, torch.tensor([-1, 1, 44, 0] * 2).to(dtype)) for x, _ in make_clients([8, 8])]

    def loss(output, target):
        return (output[:, 0] * (target != other) + output[:, 1] * (target < other)).mean()

    found, expected = (run(e, clients=clients, loss=loss) for e in ("compiled", "loop"))
    assert_same_model(found.model, expected.model)


@pytest.mark.parametrize("engine", ["tuned", "compiled"])
@pytest.mark.parametrize("norm", [lambda: nn.BatchNorm2d(8), lambda: nn.GroupNorm(4, 8)])
def test_statistics_of_large_flat_images_keep_their_precision(norm, engine):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 8, 3), norm(), nn.Tanh(), nn.AvgPool2d(2), nn.Flatten())
    images, labels = torch.zeros(16, 1, 128, 128), torch.randint(72, (16,))
    images[:, :, 30:60, 50:70] = torch.rand(16, 1, 30, 20)
    job = {"rounds": 1, "batch_size": None, "algorithm": fewsync.FedAvg(lr=1.0)}
    start = model[0].weight.detach().double()
    found = run(engine, model, clients=[(images, labels)], **job).model[0].weight
    exact = run("loop", model.double(), clients=[(images.double(), labels)], **job).model[0].weight
    assert (found - exact).norm() < 1e-3 * (exact - start).norm()


def test_a_stacks_operations_do_not_grow_with_its_clients():
    class Count(OperationMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    counted = []
    for cohort in (4, 40):
        seen, marks = [], []
        with Count():
            mark = lambda *_, seen=seen, marks=marks: marks.append(len(seen))  # noqa: E731
            run("batched", clients=make_clients([12] * cohort), rounds=6, callbacks=[mark])
        counted.append(marks[5] - marks[4])
    assert counted[0] == counted[1]


def test_a_gpu_gets_deterministic_kernels_for_the_run_alone(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with deterministic(torch.device("cuda")):
        assert torch.are_deterministic_algorithms_enabled()
        assert not torch.backends.cudnn.benchmark
    assert not torch.are_deterministic_algorithms_enabled()
    assert torch.backends.cudnn.benchmark


def test_replicas_share_one_converted_copy_of_frozen_weights():
    model = make_mlp(nn.Linear(8, 8).requires_grad_(False)).bfloat16()
    template = Template(model, F.cross_entropy, Objective(F.cross_entropy))
    first, second = (Replica(template, torch.device("cpu")).module for _ in range(2))
    assert first[1].weight.dtype == torch.float32
    assert first[1].weight.data_ptr() == second[1].weight.data_ptr()
    assert first[0].weight.data_ptr() != second[0].weight.data_ptr()


@pytest.mark.parametrize("precision", ["highest", "high"])
def test_both_of_torchs_tf32_switches_can_be_read_during_a_check(precision):
    torch.set_float32_matmul_precision(precision)
    try:
        with trial._full_precision():
            assert not torch.backends.cuda.matmul.allow_tf32
            assert not torch.backends.cudnn.allow_tf32
        assert torch.get_float32_matmul_precision() == precision
        assert torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")
