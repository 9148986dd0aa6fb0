"""`torch.distributed.checkpoint`, and weight decay as AdamW has it."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import fewsync
from fewsync import LocalOptimizer
from tests.distributed.loops import DATA, train
from tests.support import assert_same_model, make_mlp


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize(("wrapped", "overlap"), [(False, 0), (True, 0), (True, 2)])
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


def test_a_checkpoint_with_a_key_for_each_rank_from_version_0_1_resumes(two_ranks, tmp_path):
    def work(rank):
        whole, resumed = (
            (model, LocalOptimizer(model, fewsync.LocalAdam(), sync_every=3))
            for model in (make_mlp(), make_mlp(seed=1))
        )
        train(*whole, DATA[rank], 4)
        saved, state = (
            dict(zip("mo", get_state_dict(*run), strict=True)) for run in (whole, resumed)
        )
        group = saved["o"]["param_groups"][0]
        del group[next(key for key in group if key.startswith("fewsync_rank"))]
        dcp.save({f"rank{rank}": saved}, checkpoint_id=tmp_path)
        with pytest.raises(dcp.CheckpointException, match=r"Missing key.*allow_partial_load=True"):
            dcp.load({f"rank{rank}": state}, checkpoint_id=tmp_path)
        planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
        dcp.load({f"rank{rank}": state}, checkpoint_id=tmp_path, planner=planner)
        set_state_dict(*resumed, model_state_dict=state["m"], optim_state_dict=state["o"])
        assert_same_model(train(*resumed, DATA[rank], 4), train(*whole, DATA[rank], 4), tolerance=0)

    two_ranks(work)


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
    with pytest.raises(fewsync.InputError, match="on as many ranks"):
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
