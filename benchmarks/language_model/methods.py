"""The methods, and the settings that tuning may try. All clip each gradient to norm 1.

A method is a context that gives the module to call, the optimizer to step and the one to schedule.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

import fewsync
from fewsync.algorithms.local_optimizers import AdamWSteps

Setup = tuple[nn.Module, Optimizer, Optimizer]
OF_THE_SYNC = "sync_every", "compression", "overlap"


def adamw(
    model: nn.Module, lr: float, beta1: float, beta2: float, weight_decay: float
) -> Optimizer:
    betas = beta1, beta2
    return torch.optim.AdamW(model.parameters(), lr, betas, weight_decay=weight_decay, fused=True)


@dataclass(frozen=True, kw_only=True)
class MuonSteps(AdamWSteps):
    """Muon for the blocks' matrices, scaled to suit AdamW's rate, and AdamW for the rest."""

    muon_momentum: float = 0.95
    adamw_scale: float = 1.0

    def worker_rule(self) -> fewsync.rules.Rule:
        return fewsync.rules.Muon(
            momentum=self.muon_momentum,
            adjust_lr_fn="match_rms_adamw",
            adamw_scale=self.adamw_scale,
            beta1=self.beta1,
            beta2=self.beta2,
        )


@dataclass(frozen=True, kw_only=True)
class SparseMuon(MuonSteps, fewsync.SparseLoCo):
    """SparseLoCo whose workers take those steps."""


def clipped(optimizer: Optimizer, model: nn.Module) -> Optimizer:
    def clip(*_: object) -> None:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)

    optimizer.register_step_pre_hook(clip)
    return optimizer


@contextmanager
def data_parallel(model: nn.Module, **settings: float) -> Iterator[Setup]:
    optimizer = clipped(adamw(model, **settings), model)
    yield DistributedDataParallel(model, forward_sync_buffers=False), optimizer, optimizer


@contextmanager
def data_parallel_muon(model: nn.Module, **settings: float) -> Iterator[Setup]:
    """Each rank applies the same rule as in `SparseMuon` to the mean gradient, and never syncs."""
    wrapped = DistributedDataParallel(model, forward_sync_buffers=False)
    alone, _ = dist.new_subgroups(1)
    algorithm = MuonSteps(clip_norm=1.0, **settings)
    optimizer = fewsync.LocalOptimizer(model, algorithm, sync_every=10**6, group=alone)
    yield wrapped, optimizer, optimizer
    optimizer.finish()
    dist.destroy_process_group(alone)


@contextmanager
def post_local_sgd(model: nn.Module, **settings: float) -> Iterator[Setup]:
    """PyTorch's own: one period of DistributedDataParallel, then the weights' mean each period."""
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as post_local
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    with data_parallel(model, **settings) as (wrapped, optimizer, _):
        state = post_local.PostLocalSGDState(None, None, 32, post_local_gradient_allreduce=False)
        wrapped.register_comm_hook(state, post_local.post_localSGD_hook)
        # It counts steps from 0, so this averages after steps 32, 64 and so on.
        averager = PeriodicModelAverager(period=32, warmup_steps=31)
        yield wrapped, PostLocalSGDOptimizer(optimizer, averager), optimizer


@contextmanager
def torchft_diloco(
    model: nn.Module, server_lr: float, momentum: float, **settings: float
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
    inner = clipped(adamw(model, **settings), model)
    outer = torch.optim.SGD(model.parameters(), server_lr, momentum, nesterov=momentum > 0)
    with DiLoCo(manager, [model], inner, outer, 32, pin_memory=False):
        yield model, inner, inner
    dist.barrier()
    manager.shutdown()
    if server:
        server.shutdown()


@contextmanager
def local(algorithm: Callable, model: nn.Module, **settings: object) -> Iterator[Setup]:
    options = {name: settings.pop(name) for name in OF_THE_SYNC if name in settings}
    optimizer = fewsync.LocalOptimizer(model, algorithm(clip_norm=1.0, **settings), **options)
    yield model, optimizer, optimizer
    optimizer.finish()


class Staggered(Optimizer):
    """Steps one `LocalOptimizer` for each fragment of a model, and spaces their syncs evenly."""

    def __init__(self, model: nn.Module, parts: list[fewsync.LocalOptimizer]) -> None:
        super().__init__(model.parameters(), {})
        self.parts = parts
        self.param_groups = [group for part in parts for group in part.param_groups]

    @property
    def stats(self) -> SimpleNamespace:
        return SimpleNamespace(seconds_waiting=sum(p.stats.seconds_waiting for p in self.parts))

    def step(self) -> None:
        for number, part in enumerate(self.parts):
            part.step()
            if part.steps == number * part.sync_every // len(self.parts):
                part.sync()  # A short first round shifts all the later ones.


@contextmanager
def streaming_diloco(
    model: nn.Module, fragments: int, server_lr: float, momentum: float, **settings: object
) -> Iterator[Setup]:
    """Streaming DiLoCo (Douillard et al., arXiv 2501.18512), on fragments of about equal size."""
    options = {name: settings.pop(name) for name in OF_THE_SYNC if name in settings}
    pieces = [nn.ParameterList() for _ in range(fragments)]
    for parameter in sorted(model.parameters(), key=lambda each: -each.numel()):
        min(pieces, key=lambda piece: sum(each.numel() for each in piece)).append(parameter)
    algorithm = fewsync.DiLoCo(server_lr=server_lr, momentum=momentum)
    parts = [
        fewsync.LocalOptimizer(piece, algorithm, inner=adamw(piece, **settings), **options)
        for piece in pieces
    ]
    optimizer = clipped(Staggered(model, parts), model)
    yield model, optimizer, optimizer
    for part in parts:
        part.finish()


LADDERS = {
    "lr": (0.001, 0.0015, 0.002, 0.003, 0.004, 0.006, 0.009, 0.013, 0.02, 0.03),
    "beta1": (0.5, 0.7, 0.8, 0.9, 0.95),
    "beta2": (0.9, 0.95, 0.99, 0.999),
    "weight_decay": (0.0, 0.03, 0.1, 0.3),
    "muon_momentum": (0.7, 0.8, 0.9, 0.95, 0.98),
    "adamw_scale": (0.25, 0.5, 1.0, 2.0, 4.0),
    "server_lr": (0.4, 0.55, 0.7, 1.0, 1.3, 1.6, 2.0, 2.5),
    "momentum": (0.0, 0.3, 0.5, 0.7, 0.8, 0.9),
    "error_decay": (0.8, 0.9, 0.95, 0.98, 1.0),
    "retain": (0.0, 0.25, 0.5, 0.75, 1.0),
}


@dataclass(frozen=True)
class Method:
    setup: Callable[..., AbstractContextManager[Setup]]
    start: dict[str, float]
    """The settings that are tuned, in that order, and where each begins."""
    fixed: dict[str, object] = field(default_factory=dict)
    reference: str | None = None
    """The method that shows what one feature costs, by lacking that feature."""


# All methods start from the inner settings that suit DDP on the validation text, and tune the rate
# and the momentum first.
RATE, MUON_RATE = {"lr": 0.004, "beta1": 0.7}, {"lr": 0.004, "muon_momentum": 0.9}
ADAMW = {"weight_decay": 0.0, "beta2": 0.99}
MUON = {"adamw_scale": 1.0, "beta1": 0.7} | ADAMW
NESTEROV = {"server_lr": 0.7, "momentum": 0.5}
FEEDBACK = {"server_lr": 1.0, "retain": 0.75, "error_decay": 1.0}
SPARSE = {"sync_every": 8, "density": 88 / 4096}
BASELINE, MUON_BASELINE, DILOCO = "DDP with AdamW", "DDP with Muon", "DiLoCo"


def diloco(reference: str | None, **options: object) -> Method:
    start, fixed = RATE | NESTEROV | ADAMW, {"sync_every": 32} | options
    setup = streaming_diloco if "fragments" in options else partial(local, fewsync.DiLoCo)
    return Method(setup, start, fixed, reference)


# In a timed run, the whole model takes about 20 steps to send. An overlap just covers a message.
METHODS = {
    BASELINE: Method(data_parallel, RATE | ADAMW),
    MUON_BASELINE: Method(data_parallel_muon, MUON_RATE | MUON),
    "SparseLoCo with Muon": Method(
        partial(local, SparseMuon), MUON_RATE | FEEDBACK | MUON, SPARSE, MUON_BASELINE
    ),
    "SparseLoCo": Method(partial(local, fewsync.SparseLoCo), RATE | FEEDBACK | ADAMW, SPARSE),
    "Local Adam, int8": Method(
        partial(
            local, partial(fewsync.LocalAdam, bias_correction=True, decoupled_weight_decay=True)
        ),
        RATE | {"server_lr": 1.0} | ADAMW,
        {"sync_every": 24, "compression": "int8"},
    ),
    DILOCO: diloco(None),
    "DiLoCo, overlap 24": diloco(DILOCO, overlap=24),
    "DiLoCo, 4 fragments, overlap 6": diloco(DILOCO, fragments=4, overlap=6),
    "DiLoCo, 4 fragments, int8, overlap 2": diloco(
        DILOCO, fragments=4, compression="int8", overlap=2
    ),
    "PyTorch's post-local SGD": Method(post_local_sgd, RATE | ADAMW),
    "torchft's DiLoCo": Method(torchft_diloco, RATE | NESTEROV | ADAMW, reference=DILOCO),
}
