"""State dicts that version 0.1 saved carry on to the numbers that it reached.

With that version on the path, ``python -m tests.distributed.test_stored`` makes the files. Those
in `TWO_LEVELS` need commit 1d8b666 or later.
"""

from contextlib import closing
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import fewsync
from tests.distributed.loops import DATA, train_with_closure
from tests.ranks import Ranks
from tests.support import make_mlp

FOLDER = Path(__file__).parents[1] / "stored" / "optimizer-0.1"
TWO_LEVELS = FOLDER / "two-levels"
CASES = {
    "local-adam-int8": {"algorithm": fewsync.LocalAdam(), "compression": "int8"},
    "diloco": {"algorithm": fewsync.DiLoCo(weight_decay=0.1)},
    "scaffold": {"algorithm": fewsync.SCAFFOLD()},
    "fafed": {"algorithm": fewsync.FAFED()},
    "bf16": {"algorithm": fewsync.DESLOC()},
    "inner-int8": {"algorithm": fewsync.LocalAdamom(), "compression": "int8"},
    "inner-bf16": {"algorithm": fewsync.DiLoCo()},
}


def build(name, seed):
    width = 26 if "int8" in name else 3  # Shorter vectors are not compressed.
    model = make_mlp(nn.BatchNorm1d(width), width=width, seed=seed)
    model.to(torch.bfloat16 if "bf16" in name else torch.float64)
    inner = torch.optim.AdamW(model.parameters(), eps=1e-4) if "inner" in name else None
    return model, fewsync.LocalOptimizer(model, sync_every=4, inner=inner, **CASES[name])


def advance(model, optimizer, rank, steps):
    if model[0].weight.dtype == torch.float64:
        train_with_closure(model, optimizer, DATA[rank], steps)
        return
    for _ in range(steps):  # Processors differ in how they round a bfloat16 matrix product.
        for parameter in model.parameters():
            parameter.grad = parameter.detach() - rank
        optimizer.step()


def end(model, optimizer, rank):
    advance(model, optimizer, rank, 7)
    optimizer.finish()
    x = optimizer._driver.server.x
    return dict(model.state_dict(), x=x, bytes_sent=optimizer.stats.bytes_sent)


@pytest.mark.parametrize("name", CASES)
def test_it_carries_on_to_the_same_numbers(name, two_ranks):
    def work(rank):
        stored, parts = torch.load(FOLDER / f"{name}-rank-{rank}.pt"), build(name, seed=1)
        for part, state in zip(parts, stored["states"], strict=True):
            part.load_state_dict(state)
        torch.testing.assert_close(end(*parts, rank), stored["end"], rtol=1e-6, atol=1e-7)

    two_ranks(work)


def build_two_levels(seed):
    site, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    peers, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    model = make_mlp(nn.BatchNorm1d(52), width=52, seed=seed)
    model = nn.parallel.DistributedDataParallel(model, process_group=site)
    options = {"sync_every": 4, "group": peers, "compression": "int8"}
    return model, fewsync.LocalOptimizer(model, fewsync.FedAvg(), **options)


def test_two_levels_that_torch_saved_with_a_key_for_each_rank_carry_on(four_ranks):
    def work(rank):
        weights, state = get_state_dict(*(parts := build_two_levels(seed=1)))
        dcp.load({f"rank{rank}": {"model": weights, "optimizer": state}}, checkpoint_id=TWO_LEVELS)
        set_state_dict(*parts, model_state_dict=weights, optim_state_dict=state)
        train_with_closure(*parts, DATA[rank], 6)
        return parts[0].state_dict()

    for found in four_ranks(work):
        torch.testing.assert_close(found, torch.load(TWO_LEVELS / "end.pt"))


def store_two_levels(rank):
    train_with_closure(*(parts := build_two_levels(seed=0)), DATA[rank], 6)
    state = dict(zip(("model", "optimizer"), get_state_dict(*parts), strict=True))
    # The checkpoint records its path.
    dcp.save({f"rank{rank}": state}, checkpoint_id=TWO_LEVELS.relative_to(Path.cwd()))
    train_with_closure(*parts, DATA[rank], 6)
    if rank == 0:
        torch.save(parts[0].state_dict(), TWO_LEVELS / "end.pt")


def store(rank):
    for name in CASES:
        file, parts = FOLDER / f"{name}-rank-{rank}.pt", build(name, seed=0)
        advance(*parts, rank, 8 if name == "diloco" else 6)  # at a sync, or in mid-round
        torch.save([part.state_dict() for part in parts], file)
        torch.save({"states": torch.load(file), "end": end(*parts, rank)}, file)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    with closing(Ranks(2)) as ranks:
        ranks(store)
    with closing(Ranks(4)) as ranks:
        ranks(store_two_levels)
