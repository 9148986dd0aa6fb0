"""`torch.distributed.checkpoint`, and weight decay as AdamW has it."""

from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import fewsync
from fewsync import LocalOptimizer
from tests.distributed.loops import DATA, train, training_in
from tests.distributed.sites import Run, assert_same_run, make_model
from tests.support import assert_same_model, make_mlp


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize(("wrapped", "overlap"), [(False, 0), (True, 2)])
def test_it_resumes_exactly_and_saving_takes_no_step(wrapped, overlap, dtype, two_ranks, tmp_path):
    def build(seed):
        model = make_mlp(seed=seed).to(dtype)
        inner = torch.optim.AdamW(model.parameters()) if wrapped else None
        options = {"sync_every": 3, "inner": inner, "overlap": overlap}
        return model, LocalOptimizer(model, fewsync.DiLoCo(), **options)

    def work(rank):
        def state_of(model, optimizer):
            optimizer.zero_grad()
            return {f"rank{rank}": dict(zip("mo", get_state_dict(model, optimizer), strict=True))}

        data = DATA[rank][0].to(dtype), DATA[rank][1]
        saved, plain, resumed = build(0), build(0), build(1)
        state_of(*saved)
        train(*saved, data, 4)
        dcp.save(state_of(*saved), checkpoint_id=tmp_path)
        dcp.load(state := state_of(*resumed), checkpoint_id=tmp_path)
        own = state[f"rank{rank}"]
        set_state_dict(*resumed, model_state_dict=own["m"], optim_state_dict=own["o"])
        train(*plain, data, 10)
        for run in (saved, resumed):
            assert_same_model(train(*run, data, 6), plain[0], tolerance=0)
            assert (run[1].steps, run[1].stats.syncs) == (10, plain[1].stats.syncs)
        for _, optimizer in (saved, plain, resumed):
            optimizer.finish()

    two_ranks(work)


@pytest.mark.parametrize("steps", [3, 4], ids=["at a sync", "in mid-round"])
@pytest.mark.parametrize("way", ["get_state_dict", "objects", "optimizer first"])
@pytest.mark.parametrize("wrapped", [False, True])
def test_one_key_keeps_every_ranks_state(wrapped, way, steps, two_ranks, tmp_path):
    def build(seed):
        model = make_mlp(torch.nn.BatchNorm1d(70), width=70, seed=seed)
        inner = torch.optim.AdamW(model.parameters()) if wrapped else None
        options = {"sync_every": 3, "inner": inner, "compression": "int8"}
        return model, LocalOptimizer(model, fewsync.DiLoCo(), **options)

    def state_of(model, optimizer):
        parts = get_state_dict(model, optimizer) if way == "get_state_dict" else (model, optimizer)
        return dict(zip("ba" if way == "optimizer first" else "mo", parts, strict=True))

    def work(rank):
        whole, resumed = build(0), build(1)
        whole[1].param_groups[0]["lr"] = 0.01 * (1 + rank)
        train(*whole, DATA[rank], steps)
        dcp.save(state_of(*whole), checkpoint_id=tmp_path)
        dcp.load(state := state_of(*resumed), checkpoint_id=tmp_path)
        if way == "get_state_dict":
            set_state_dict(*resumed, model_state_dict=state["m"], optim_state_dict=state["o"])
        expected = train(*whole, DATA[rank], 6)
        assert_same_model(train(*resumed, DATA[rank], 6), expected, tolerance=0)

    two_ranks(work)


def saved(run, folder, save=dcp.save):
    weights, state = get_state_dict(run.model, run.optimizer)
    return save({"model": weights, "optimizer": state}, checkpoint_id=folder)


def loaded(run, folder):
    weights, state = get_state_dict(run.model, run.optimizer)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder)
    set_state_dict(run.model, run.optimizer, model_state_dict=weights, optim_state_dict=state)
    return run


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_list_of_optimizers_gives_each_its_own_state(wrapped, two_ranks, tmp_path):
    def build(seed):
        model, optimizers = make_mlp(torch.nn.Linear(4, 4), width=4, seed=seed), []
        for part in (layer for layer in model if isinstance(layer, torch.nn.Linear)):
            groups = [{"params": [part.weight]}, {"params": [part.bias], "lr": 0.1}]
            inner = torch.optim.AdamW(groups) if wrapped else None
            options = {"sync_every": 3, "overlap": 1, "inner": inner}
            optimizers.append(LocalOptimizer(part, fewsync.DiLoCo(), **options))
        return model, optimizers

    def work(rank):
        def advance(model, optimizers, steps):
            for step in steps:
                model.zero_grad()
                F.cross_entropy(model(DATA[rank][0]), DATA[rank][1]).backward()
                for number, optimizer in enumerate(optimizers):
                    optimizer.step()
                    if step == number:
                        optimizer.sync()

        def state_of(run):
            model, optimizers = get_state_dict(*run)
            return {"model_state_dict": model, "optim_state_dict": optimizers}

        whole, resumed = build(0), build(1)
        advance(*whole, range(1, 6))
        dcp.save(state_of(whole), checkpoint_id=tmp_path)
        dcp.load(state := state_of(resumed), checkpoint_id=tmp_path)
        with pytest.raises(fewsync.InputError, match="joins those of 3 LocalOptimizers"):
            set_state_dict(*build(2), **state)
        set_state_dict(*resumed, **state)
        for run in whole, resumed:
            advance(*run, range(6, 11))
            for optimizer in run[1]:
                optimizer.finish()
        assert_same_model(resumed[0], whole[0], tolerance=0)

    two_ranks(work)


def test_sharded_sites_resume_exactly_in_mid_round(four_ranks, tmp_path):
    def build(seed):
        options = {"inner": torch.optim.AdamW, "overlap": 2, "compression": "int8"}
        return Run("fsdp", fewsync.DiLoCo(), model=make_model(70, seed).bfloat16(), **options)

    def work(rank):
        saved(whole := build(0).train(3), tmp_path)
        torch.save([whole.model.state_dict(), whole.optimizer.state_dict()], tmp_path / f"{rank}")
        by_rank = build(2)
        weights, state = torch.load(tmp_path / f"{rank}")
        by_rank.model.load_state_dict(weights)
        by_rank.optimizer.load_state_dict(state)
        whole.train(2)
        for resumed in loaded(build(1), tmp_path), by_rank:
            assert_same_run(resumed.train(2), whole, tolerance=0)
        with pytest.raises(fewsync.InputError, match="holds the shard of"):
            by_rank.optimizer.load_state_dict(torch.load(tmp_path / f"{rank // 2 * 2}")[1])

    four_ranks(work)


def test_each_site_keeps_its_own_state_on_other_numbers_of_ranks(two_ranks, four_ranks, tmp_path):
    def build(kind, shape, seed=1):
        model = make_model(seed=seed)
        inner = partial(torch.optim.AdamW, lr=0.01, eps=1e-4)
        return Run(kind, fewsync.DiLoCo(), shape, model, inner)

    def leg(kind, shape, number):
        def work(rank):
            run = build(kind, shape, number)
            run = loaded(run, tmp_path / f"{number - 1}") if number else run
            saved(run.train(2 + (number == 1)), tmp_path / f"{number}")  # One ends in mid-round.
            return run.weights()

        return (two_ranks if shape == (2, 1) else four_ranks)(work)

    for number, layout in enumerate([("ddp", (2, 2)), ("fsdp", (2, 2)), ("plain", (2, 1))]):
        leg(*layout, number)
    found = leg("fsdp", (2, 2), 3)[::2]
    expected = two_ranks(lambda rank: build("plain", (2, 1), 0).train(9).weights())
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)


def test_a_new_site_takes_only_what_the_sites_share(four_ranks, tmp_path):
    def work(rank):
        saved(run := Run("fsdp", fewsync.DiLoCo()).train(2), tmp_path / "synced")
        weights, moments = run.weights(), []
        for kind, shape in ("plain", (4, 1)), ("fsdp", (1, 4)):
            resumed = loaded(
                Run(kind, fewsync.DiLoCo(), shape, make_model(seed=1)), tmp_path / "synced"
            )
            torch.testing.assert_close(resumed.weights(), weights, rtol=0, atol=0)
            resumed.optimizer.sync()
            state = training_in(resumed.optimizer.state_dict())
            moments.append(state["tensors"]["worker/memory/steps"].item())
            assert resumed.train(2).optimizer.steps == 4

        saved(run.train(1), tmp_path / "mid-round")
        with pytest.raises(fewsync.InputError, match="mid-round"):
            loaded(resumed, tmp_path / "mid-round")
        other = Run("fsdp", fewsync.DiLoCo(), model=make_model(6))
        with pytest.raises(fewsync.InputError, match=r"0.weight was \[5, 4\]"):
            dcp.load({"optimizer": other.optimizer}, checkpoint_id=tmp_path / "synced")
        return moments

    assert four_ranks(work) == [[2, 2], [2, 2], [0, 2], [0, 2]]


def test_torchs_other_ways_to_save_and_read_work(two_ranks, tmp_path):
    def by_writer(state, checkpoint_id):
        return dcp.async_save(state, storage_writer=dcp.FileSystemWriter(checkpoint_id))

    def work(rank):
        for save in dcp.async_save, by_writer:
            whole, resumed = (Run("plain", fewsync.DiLoCo(), (2, 1)) for _ in range(2))
            saving = saved(whole.train(3), tmp_path, save)
            whole.train(2)
            saving.result()
            assert_same_run(loaded(resumed, tmp_path).train(2), whole, tolerance=0)

    two_ranks(work)
    dcp_to_torch_save(tmp_path, tmp_path / "whole.pt")
    assert torch.load(tmp_path / "whole.pt")["model"].keys() == make_model().state_dict().keys()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_fewer_ranks_resume_from_a_sync_but_not_from_mid_round(two_ranks, tmp_path):
    def build():
        model = make_mlp()
        return {"model": model, "optimizer": LocalOptimizer(model, fewsync.DiLoCo(), sync_every=3)}

    def work(rank):
        parts = build()
        for name, steps in ("mid-round", 2), ("synced", 1):
            train(*parts.values(), DATA[rank], steps)
            dcp.save(parts, checkpoint_id=tmp_path / name)
        return parts["model"]

    expected = two_ranks(work)[0]
    with pytest.raises(fewsync.InputError, match="with as many ranks"):
        dcp.load(build(), checkpoint_id=tmp_path / "mid-round")
    dcp.load(alone := build(), checkpoint_id=tmp_path / "synced")
    assert alone["optimizer"].steps == 3
    assert_same_model(alone["model"], expected, tolerance=0)


def test_groups_moved_from_adamw_decay_as_they_did_there():
    def groups(model):
        weights, biases = ([p for p in model.parameters() if p.dim() == n] for n in (2, 1))
        return [{"params": weights, "weight_decay": 0.3}, {"params": biases, "weight_decay": 0}]

    model, expected = make_mlp(), make_mlp()
    adam = fewsync.LocalAdam(lr=0.01, lam=1e-14, bias_correction=True, decoupled_weight_decay=True)
    train(model, LocalOptimizer(model, adam, sync_every=4, param_groups=groups(model)), DATA[0], 9)
    train(expected, torch.optim.AdamW(groups(expected), lr=0.01, eps=1e-14), DATA[0], 9)
    assert_same_model(model, expected, tolerance=1e-9)
