"""Sites whose ranks use FSDP or DDP give what one plain rank for each site gives."""

from dataclasses import dataclass
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fewsync
from fewsync.core.transport import Transport
from fewsync.distributed.sharded import Sharded
from tests.distributed.sites import SITES, Run, assert_same_run, make_model, mesh_of

ADAMW = partial(torch.optim.AdamW, lr=0.01, eps=1e-4)


class Halves(fewsync.algorithms.Packing):
    """It can pack only a whole vector, whose second half is zero."""

    def nbytes(self, like):
        return len(like) // 2 * 8

    def pack(self, values):
        return values[: len(values) // 2].clone().view(torch.uint8)

    def add(self, messages, total):
        total[: len(total) // 2] += messages.view(total.dtype).sum(0)
        return total


@dataclass(frozen=True, kw_only=True)
class Unusual(fewsync.Algorithm):
    """A user's algorithm that looks across the vector, and only from its second round."""

    def step(self, worker, gradient):
        g = gradient(worker.y)
        if worker.round.number > 1 and g.abs().max().item() > 1e-3:
            for layer in worker.round.layout.views(g).values():
                layer /= layer.norm() + 1
            g = g.roll(1) - g.median()
        worker.y -= worker.round.lr * g

    def finish(self, worker):
        delta = worker.y - worker.x
        delta[..., delta.shape[-1] // 2 :] = 0
        return {"delta": delta}

    def packings(self):
        return {"delta": Halves()}

    def apply(self, x, state, mean, round):
        x += mean["delta"] / (1 + mean["delta"].std())


def compared(kind, algorithm, width=5, tolerance=1e-9, **options):
    runs = []
    for each in kind, "plain":
        run = Run(each, algorithm, model=make_model(width), **options)
        options.pop("group", None)
        runs.append(run.train(3).finish())
    assert_same_run(*runs, tolerance, f"{algorithm} with {options}")
    return runs


def test_algorithms_that_look_across_the_vector_give_the_unsharded_result(two_ranks):
    def work(rank):
        from torch.distributed.tensor import Shard

        for name in "fedsam", "fedexp", "qfedavg":
            compared("fsdp", fewsync.algorithm(name, clip_norm=0.3), shape=(1, 2))
        compared("fsdp", Unusual(), shape=(1, 2))
        by_columns = {"shard_placement_fn": lambda p: Shard(int(p.shape[1:] == (4,)))}
        compared("fsdp", fewsync.LocalMuon(), shape=(1, 2), sharding=by_columns)
        if muon := getattr(torch.optim, "Muon", None):

            def of_matrices(parameters):
                return muon([parameter for parameter in parameters if parameter.dim() == 2])

            compared("fsdp", fewsync.LocalAdam(), shape=(1, 2), inner=of_matrices)

    two_ranks(work)


@pytest.mark.parametrize(
    ("kind", "algorithm", "options"),
    [
        (
            "fsdp",
            fewsync.LocalAdam(clip_norm=0.3),
            {"inner": ADAMW, "overlap": 1, "compression": "int8"},
        ),
        ("fsdp", fewsync.SparseLoCo(retain=0.5), {"overlap": 2}),
        ("fsdp", fewsync.FedVARP(), {"compression": "bf16", "personal": ["3.*"]}),
        ("ddp", fewsync.LocalAdam(), {"inner": ADAMW, "compression": "int8", "group": None}),
    ],
)
def test_a_site_sends_one_copy_and_gives_the_result_of_one_rank(
    kind, algorithm, options, four_ranks
):
    def work(rank):
        runs = compared(
            kind, algorithm, width=801, tolerance=1e-8, examples=1 + rank // 2, **options
        )
        assert runs[0].optimizer.stats.sites == ("site 0", "site 1")
        return [run.optimizer.stats.bytes_sent for run in runs]

    (first, whole), (second, _), *_ = four_ranks(work)
    assert first + second == whole
    assert min(first, second) > 0.4 * whole


def test_hsdp_within_a_site_gives_the_unsharded_result(four_ranks):
    def work(rank):
        compared("fsdp", fewsync.LocalAdamom(clip_norm=0.3), shape=(1, 2, 2), compression="int8")

    four_ranks(work)


def test_a_sharded_run_equals_a_simulation_of_its_sites(four_ranks):
    algorithm = fewsync.DiLoCo(clip_norm=0.3)

    def work(rank):
        run = Run("fsdp", algorithm, examples=len(SITES[rank // 2][1]) // 2, site="ab"[rank // 2])
        for _ in range(2):
            run.train(1)
            with torch.no_grad():  # This leaves whole parameters in the model.
                run.loss()
                with run.optimizer.shared_model():
                    run.loss()
                run.loss()
            run.optimizer.sync()
        return run.weights(), run.optimizer.stats.sites

    options = {"rounds": 2, "local_steps": 1, "batch_size": None, "engine": "loop"}
    expected = fewsync.simulate(make_model(), SITES[:2], algorithm, **options).model.state_dict()
    for weights, sites in four_ranks(work):
        torch.testing.assert_close(weights, expected, rtol=1e-9, atol=1e-9)
        assert sites == ("a", "b")


@pytest.mark.parametrize("inner", [None, torch.optim.SGD])
def test_sharded_bfloat16_weights_have_a_master_copy(inner, two_ranks):
    def work(rank):
        model = nn.Sequential(nn.Linear(4, 3, bias=False)).bfloat16()
        nn.init.ones_(model[0].weight)
        run = Run("fsdp", fewsync.FedAvg(), (1, 2), model, inner, sync_every=10)
        run.optimizer.param_groups[0]["lr"] = 5e-4
        for _ in range(20):
            model[0].weight.grad = torch.ones_like(model[0].weight)
            run.optimizer.step()
        return run.weights()["0.weight"].unique()

    assert two_ranks(work) == [torch.tensor(0.99).bfloat16()] * 2


def test_the_usual_algorithms_never_gather_a_vector(two_ranks):
    def work(rank):
        run = partial(Run, "fsdp", shape=(1, 2))
        with mock.patch.object(Sharded, "whole", autospec=True, side_effect=Sharded.whole) as whole:
            run(fewsync.LocalAdamom(clip_norm=1), inner=ADAMW, overlap=1).train(3).finish()
            run(fewsync.DiLoCo(), compression="int8").train(3).optimizer.state_dict()
        return max(call.args[0].numel() for call in whole.call_args_list)

    assert two_ranks(work) == [1, 1]


def test_ranks_of_a_site_agree_on_auto_and_on_dropping_a_round(four_ranks):
    def work(rank):
        run = Run("fsdp", fewsync.FedAvg(), sync_every="auto")
        while run.optimizer.steps < 6:
            run.train(1)
        weights = run.finish().weights()

        # Only one rank's shard goes wrong, and its whole site is left out.
        spoilt, idle = Run("fsdp", fewsync.FedAvg()).train(1), Run("plain", fewsync.FedAvg())
        if rank == 3:
            spoilt.model[2].weight.to_local().data.fill_(torch.nan)
        idle.train(rank < 2).optimizer.sync()
        assert_same_run(spoilt.finish(), idle)
        return weights, spoilt.optimizer.stats.sites

    ends = four_ranks(work)
    for weights, sites in ends:
        torch.testing.assert_close(weights, ends[0][0], rtol=0, atol=0)
        assert sites == ("site 0",)


def test_a_transfer_that_fails_on_one_rank_of_each_site_fails_on_all(four_ranks):
    def work(rank):
        run = Run("fsdp", fewsync.FedAvg()).train(2)
        before, gather = run.weights(), Transport.gather_tensor

        def failing(transport, own, small=False):
            if rank % 2 and transport.names[0] == "site 0" and not small:
                raise fewsync.SyncError("The link broke.")
            return gather(transport, own, small)

        with (
            mock.patch.object(Transport, "gather_tensor", failing),
            pytest.raises(fewsync.SyncError, match="link broke"),
        ):
            run.train(2)
        torch.testing.assert_close(run.weights(), before, rtol=0, atol=0)

    four_ranks(work)


def test_what_does_not_fit_is_an_error_on_every_rank(four_ranks):
    def work(rank):
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import Shard

        mesh, algorithm = mesh_of(2, 2), fewsync.FedAvg()
        site, peers = mesh["site"], mesh.get_group("peers")
        crossed, _ = dist.new_subgroups_by_enumeration([[0, 3], [1, 2]])

        def refused(message, model, group=peers, **options):
            with pytest.raises(fewsync.InputError, match=message):
                fewsync.LocalOptimizer(model, algorithm, sync_every=2, group=group, **options)

        def sharded(model=None, **options):
            return fully_shard(model or make_model(), **{"mesh": site} | options)

        refused("no local steps", sharded(mesh=mesh))  # HSDP's replicas are at other sites.
        refused("no local steps", sharded(), site.get_group())
        refused("group does not fit", sharded(), crossed)
        refused("in the same way", sharded() if rank < 2 else make_model())
        by_axis = {"shard_placement_fn": lambda parameter: Shard(rank // 2)}
        refused("in the same way", sharded(nn.Linear(4, 4, bias=False), **by_axis))
        refused("structure", sharded(make_model(5 + rank // 2)))
        refused("examples=", sharded(), examples=None if rank == 3 else 5)
        refused("name of its own", sharded(), site="cork")
        sharded((model := make_model())[0])
        refused("2.weight is not sharded", sharded(model) if rank < 2 else model)

        class Reshapes(fewsync.FedAvg):
            def clip(self, g, round):
                return g.unsqueeze_(0)[0]

        with pytest.raises(fewsync.InputError, match="Reshapes reshapes a vector in place"):
            Run("fsdp", Reshapes()).train(1)

    four_ranks(work)
