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


def test_groups_moved_from_adamw_decay_as_they_did_there():
    def groups(model):
        weights, biases = ([p for p in model.parameters() if p.dim() == n] for n in (2, 1))
        return [{"params": weights, "weight_decay": 0.3}, {"params": biases, "weight_decay": 0}]

    model, expected = make_mlp(), make_mlp()
    adam = fewsync.LocalAdam(lr=0.01, lam=1e-14, bias_correction=True, decoupled_weight_decay=True)
    train(model, LocalOptimizer(model, adam, sync_every=4, param_groups=groups(model)), DATA[0], 9)
    train(expected, torch.optim.AdamW(groups(expected), lr=0.01, eps=1e-14), DATA[0], 9)
    assert_same_model(model, expected, tolerance=1e-9)
