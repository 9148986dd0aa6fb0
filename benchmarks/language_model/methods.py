"""The methods, and the settings that tuning may try. All clip each gradient to norm 1.

A method is a context that gives the module to call, the optimizer to step and the one to schedule.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

import fewsync

Setup = tuple[nn.Module, Optimizer, Optimizer]


def adamw(model: nn.Module, lr: float) -> Optimizer:
    return torch.optim.AdamW(model.parameters(), lr, (0.9, 0.99), weight_decay=0, fused=True)


class MuonWithAdamW(Optimizer):
    """Muon for the blocks' matrices, scaled to suit AdamW's rate, and AdamW for the rest."""

    def __init__(self, model: nn.Module, lr: float) -> None:
        matrices = [p for p in model.blocks.parameters() if p.dim() == 2]
        rest = nn.ParameterList(p for p in model.parameters() if p not in set(matrices))
        muon = torch.optim.Muon(matrices, lr, weight_decay=0, adjust_lr_fn="match_rms_adamw")
        self.parts = muon, adamw(rest, lr)
        super().__init__([group for part in self.parts for group in part.param_groups], {})

    def step(self) -> None:
        for part in self.parts:
            part.step()


def clipped(optimizer: Optimizer, model: nn.Module) -> Optimizer:
    def clip(*_: object) -> None:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)

    optimizer.register_step_pre_hook(clip)
    return optimizer


@contextmanager
def data_parallel(model: nn.Module, lr: float, inner: Callable = adamw) -> Iterator[Setup]:
    optimizer = clipped(inner(model, lr), model)
    yield DistributedDataParallel(model, forward_sync_buffers=False), optimizer, optimizer


@contextmanager
def post_local_sgd(model: nn.Module, lr: float) -> Iterator[Setup]:
    """PyTorch's own: one period of DistributedDataParallel, then the weights' mean each period."""
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as post_local
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    with data_parallel(model, lr) as (wrapped, optimizer, _):
        state = post_local.PostLocalSGDState(None, None, 32, post_local_gradient_allreduce=False)
        wrapped.register_comm_hook(state, post_local.post_localSGD_hook)
        # It counts steps from 0, so this averages after steps 32, 64 and so on.
        averager = PeriodicModelAverager(period=32, warmup_steps=31)
        yield wrapped, PostLocalSGDOptimizer(optimizer, averager), optimizer


@contextmanager
def torchft_diloco(
    model: nn.Module, lr: float, server_lr: float, momentum: float
) -> Iterator[Setup]:
    """Each rank is a site, and the lighthouse is on the first."""
    import torchft
    from torchft.coordination import LighthouseServer
    from torchft.local_sgd import DiLoCo

    own, lighthouse = os.environ["OWN_ADDR"], f"{os.environ['MASTER_ADDR']}:29510"
    server = None if dist.get_rank() else LighthouseServer(bind=lighthouse, min_replicas=2)
    store = dist.TCPStore(own, 0, is_master=True, wait_for_workers=False)
    dist.barrier()
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(),
        load_state_dict=None,
        state_dict=None,
        min_replica_size=2,
        use_async_quorum=False,
        rank=0,
        world_size=1,
        store_addr=own,
        store_port=store.port,
        lighthouse_addr=f"http://{lighthouse}",
        replica_id=own,
        hostname=own,
        init_sync=False,
    )
    inner = clipped(adamw(model, lr), model)
    outer = torch.optim.SGD(model.parameters(), server_lr, momentum, nesterov=momentum > 0)
    with DiLoCo(manager, [model], inner, outer, 32, pin_memory=False):
        yield model, inner, inner
    dist.barrier()
    manager.shutdown()
    if server:
        server.shutdown()


@contextmanager
def local(
    name: str,
    sync_every: int,
    model: nn.Module,
    lr: float,
    compression: str | None = None,
    inner: Callable | None = None,
    overlap: int = 0,
    every: int | None = None,
    **settings: float,
) -> Iterator[Setup]:
    if inner is None:
        settings |= {"lr": lr, "beta2": 0.99}
    optimizer = fewsync.LocalOptimizer(
        model,
        fewsync.algorithm(name, clip_norm=1.0, **settings),
        sync_every=every or sync_every,
        compression=compression,
        inner=inner and inner(model, lr),
        overlap=overlap,
    )
    yield model, optimizer, optimizer
    optimizer.finish()


BASELINE, MUON_BASELINE = "DistributedDataParallel", "DistributedDataParallel, Muon"

LADDERS = {
    "lr": (0.001, 0.0015, 0.002, 0.003, 0.004, 0.006, 0.009, 0.013, 0.02, 0.03),
    "server_lr": (0.4, 0.55, 0.7, 1.0, 1.3, 1.6, 2.0, 2.5),
    "momentum": (0.0, 0.3, 0.5, 0.7, 0.8, 0.9),
    "error_decay": (0.8, 0.9, 0.95, 0.98, 1.0),
    "retain": (0.25, 0.5, 0.75, 1.0),
}


@dataclass(frozen=True)
class Method:
    setup: Callable[..., AbstractContextManager[Setup]]
    start: dict[str, float] = field(default_factory=dict)
    """The server's settings that are tuned, in that order, and where each begins."""
    baseline: str = BASELINE
    """Its loss is measured against this method's, and its rate begins at this one's best."""
    tuned_as: str | None = None
    """A method whose settings it takes, with no trials of its own."""


sparse = partial(local, "sparseloco", 8, density=88 / 4096)
retaining = partial(sparse, error_decay=1.0)
adam = partial(local, bias_correction=True)

METHODS = {
    BASELINE: Method(data_parallel),
    "SparseLoCo, retain": Method(retaining, {"server_lr": 1.0, "retain": 0.5}),
    "SparseLoCo": Method(sparse, {"server_lr": 1.0, "error_decay": 0.95}),
    "DiLoCo, every 32": Method(partial(local, "diloco", 32), {"server_lr": 1.0, "momentum": 0.5}),
    "Local Adam, int8, every 24": Method(
        partial(adam, "local-adam", 24, compression="int8"), {"server_lr": 1.0}
    ),
    MUON_BASELINE: Method(
        partial(data_parallel, inner=MuonWithAdamW), baseline=MUON_BASELINE, tuned_as=BASELINE
    ),
    "SparseLoCo, retain, Muon": Method(
        partial(retaining, inner=MuonWithAdamW),
        baseline=MUON_BASELINE,
        tuned_as="SparseLoCo, retain",
    ),
    "post-local SGD, every 32": Method(post_local_sgd),
    "torchft's DiLoCo, every 32": Method(torchft_diloco, tuned_as="DiLoCo, every 32"),
}
