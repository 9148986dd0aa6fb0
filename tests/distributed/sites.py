"""Sites of several ranks, and the same training on one plain rank for each site."""

from functools import cache

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fewsync
from tests.support import make_clients

SITES = make_clients([8, 12, 4, 8])


def make_model(width=5, seed=0):
    """Its shards are uneven, and those of the narrow layer are empty on all but the first rank."""
    torch.manual_seed(seed)
    layers = nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 6), nn.Linear(6, 1), nn.Linear(1, 3)
    return nn.Sequential(*layers).double()


@cache
def mesh_of(*shape):
    from torch.distributed.device_mesh import init_device_mesh

    names = ("peers", "site") if len(shape) == 2 else ("peers", "replicas", "site")
    return init_device_mesh("cpu", shape, mesh_dim_names=names)


class Run:
    """One rank's model and optimizer. `kind` says how a site's ranks hold the model.

    With "plain", the ranks form independent runs, in which each takes its whole site's batch.
    """

    def __init__(self, kind, algorithm, shape=(2, 2), model=None, inner=None, **options):
        from torch.distributed.fsdp import fully_shard

        mesh, model = mesh_of(*shape), model or make_model()
        self.site, ranks = mesh.get_coordinate()[0], dist.get_world_size() // shape[0]
        self.data = SITES[self.site]
        if kind != "plain":
            self.data = [part[dist.get_rank() % ranks :: ranks] for part in self.data]
        if kind == "ddp":
            model = DistributedDataParallel(model, process_group=mesh.get_group("site"))
        elif kind == "fsdp":
            inside = mesh[mesh.mesh_dim_names[1:]]
            for module in model[0], model:
                fully_shard(module, mesh=inside, **options.get("sharding", {}))
        options.pop("sharding", None)
        if inner is not None:
            options["inner"] = inner(model.parameters())
        options = {"sync_every": 2, "group": mesh.get_group("peers")} | options
        options["facts"] = {"full_loss": self.loss}
        self.model, self.optimizer = model, fewsync.LocalOptimizer(model, algorithm, **options)

    def loss(self):
        dtype = next(self.model.parameters()).dtype
        return F.cross_entropy(self.model(self.data[0].to(dtype)), self.data[1])

    def train(self, steps):
        def closure():
            self.optimizer.zero_grad()
            (loss := self.loss()).backward()
            return loss

        for _ in range(steps):
            self.optimizer.step(closure)
        return self

    def finish(self):
        self.optimizer.finish()
        return self

    def weights(self):
        state = getattr(self.model, "module", self.model).state_dict()
        return {n: getattr(value, "full_tensor", value.clone)() for n, value in state.items()}


def assert_same_run(found, expected, tolerance=1e-9, what=""):
    torch.testing.assert_close(
        found.weights(),
        expected.weights(),
        rtol=tolerance,
        atol=tolerance,
        msg=f"{what}: {{}}".format,
    )
