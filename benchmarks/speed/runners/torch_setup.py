"""What the PyTorch runners share: the starting model, the clients, the clock and the test."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.speed import arrays
from benchmarks.speed.runners.job import Clock, Job, Score
from benchmarks.speed.runners.torch_models import MODELS


def initial_model(job: Job) -> nn.Module:
    torch.manual_seed(0)
    return MODELS[job.workload.model]().to(job.device)


def without_frozen_state(model: nn.Module) -> nn.Module:
    """Keep frozen weights out of the state dict, for the contenders that average all of it."""
    frozen = [name for name, weight in model.named_parameters() if not weight.requires_grad]

    def drop_frozen(module: nn.Module, state: dict[str, Tensor], *_: object) -> None:
        for name in frozen:
            del state[name]

    if frozen:
        model.register_state_dict_post_hook(drop_frozen)
    return model


def load_clients(job: Job, *, shared: bool = False) -> list[tuple[Tensor, Tensor]]:
    """Every client's inputs and targets, already on the device."""
    inputs, targets = _load(job, "train", shared=shared)
    return [(inputs[rows], targets[rows]) for rows in job.workload.client_rows()]


def local_optimizer(job: Job, parameters: Iterable[Tensor], lr: float) -> torch.optim.Optimizer:
    if job.workload.optimizer == "adam":
        return torch.optim.Adam(parameters, lr=lr, fused=True)  # torch's fastest Adam
    return torch.optim.SGD(parameters, lr=lr)


def start_clock(job: Job) -> Clock:
    return Clock(job, torch.cuda.synchronize) if job.device == "cuda" else Clock(job)


@torch.no_grad()
def score(job: Job, model: nn.Module) -> Score:
    inputs, targets = _load(job, "test")
    model = model.to(job.device).eval()
    logits = torch.cat([model(batch) for batch in inputs.split(50)])
    accuracy = (logits.argmax(1) == targets).float().mean()
    return Score(accuracy.item(), F.cross_entropy(logits, targets).item())


def _load(job: Job, split: str, *, shared: bool = False) -> tuple[Tensor, Tensor]:
    inputs, targets = arrays.load(job.arrays, split, shared=shared)
    return torch.from_numpy(inputs).to(job.device), torch.from_numpy(targets).to(job.device)
