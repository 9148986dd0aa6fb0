"""The methods. All use Adam with the same betas, clip each gradient to norm 1, and do not decay.

The local ones sync about as often as one thirty-second of DistributedDataParallel's bytes allows.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as post_local
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

import fewsync

BASELINE = "DistributedDataParallel"
COMMON_PERIOD = 96
"""A number of steps after which every method has just synchronised."""

Setup = tuple[nn.Module, Optimizer, Optimizer]
"""The module to call, the optimizer to step, and the optimizer to schedule."""


def clipped_adamw(model: nn.Module, lr: float) -> Optimizer:
    def clip(*_: object) -> None:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    optimizer = torch.optim.AdamW(model.parameters(), lr, (0.9, 0.99), weight_decay=0, foreach=True)
    optimizer.register_step_pre_hook(clip)
    return optimizer


def data_parallel(model: nn.Module, lr: float) -> Setup:
    optimizer = clipped_adamw(model, lr)
    return DistributedDataParallel(model, broadcast_buffers=False), optimizer, optimizer


def post_local_sgd(model: nn.Module, lr: float) -> Setup:
    """PyTorch's own: one period of DistributedDataParallel, then the weights' mean each period."""
    wrapped, optimizer, _ = data_parallel(model, lr)
    state = post_local.PostLocalSGDState(None, None, 32, post_local_gradient_allreduce=False)
    wrapped.register_comm_hook(state, post_local.post_localSGD_hook)
    # It counts steps from 0, so this averages after steps 32, 64 and so on.
    averager = PeriodicModelAverager(period=32, warmup_steps=31)
    return wrapped, PostLocalSGDOptimizer(optimizer, averager), optimizer


def local(
    name: str, sync_every: int, model: nn.Module, lr: float, compression: str | None = None
) -> Setup:
    corrected = {} if name == "diloco" else {"bias_correction": True}  # DiLoCo always is.
    algorithm = fewsync.algorithm(name, lr=lr, beta2=0.99, clip_norm=1.0, **corrected)
    optimizer = fewsync.LocalOptimizer(
        model, algorithm, sync_every=sync_every, compression=compression
    )
    return model, optimizer, optimizer


METHODS: dict[str, Callable[[nn.Module, float], Setup]] = {
    BASELINE: data_parallel,
    "post-local SGD, every 32": post_local_sgd,
    "Minibatch Adam, every 32": partial(local, "minibatch-adam", 32),
    "Local Adam, every 96": partial(local, "local-adam", 96),
    "Local Adam, int8, every 24": partial(local, "local-adam", 24, compression="int8"),
    "DES-LOC, every 48": partial(local, "des-loc", 48),
    "DiLoCo, every 32": partial(local, "diloco", 32),
    "local-adamom, every 96": partial(local, "local-adamom", 96),
}
