"""The parts of a run other than training steps, each beside something to compare it with.

Run it with `python -m benchmarks.parts`.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import fewsync
from fewsync.algorithms import Round


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def race(title: str, contenders: dict[str, Callable[[], float]], repeats: int) -> None:
    """Interleave two functions that each return their own seconds. The first call warms up."""
    runs = [[contender() for contender in contenders.values()] for _ in range(repeats + 1)]
    medians = [statistics.median(times) for times in zip(*runs[1:], strict=True)]
    each = (f"{name} {s * 1000:.1f} ms" for name, s in zip(contenders, medians, strict=True))
    print(f"{title}: {', '.join(each)}; ratio {medians[0] / medians[1]:.2f}", flush=True)


def server_steps() -> None:
    size = sum(p.numel() for p in fewsync.models.build("resnet18", (3, 32, 32), 10).parameters())
    change, scratch = torch.randn(size), torch.empty(size)

    def stepper(algorithm: fewsync.Algorithm) -> Callable[[], float]:
        x = torch.zeros(size)
        state = algorithm.init_server(x)

        def step() -> float:
            mean = {"delta": scratch.copy_(change)}
            return timed(lambda: algorithm.apply(x, state, mean, Round(1, algorithm.lr)))

        return step

    steps = {"FedAdamom": stepper(fewsync.FedAdamom()), "FedAdam": stepper(fewsync.FedAdam())}
    race("server step on ResNet-18", steps, repeats=25)


def evaluation() -> None:
    model = fewsync.models.build("cnn", (3, 32, 32), 10)
    inputs, targets = torch.randn(2000, 3, 32, 32), torch.randint(10, (2000,))

    @torch.no_grad()
    def plain() -> None:
        for x, y in zip(inputs.split(250), targets.split(250), strict=True):
            output = model(x)
            F.cross_entropy(output, y).item(), (output.argmax(1) == y).sum().item()

    def simulated() -> float:
        ends: list[float] = []
        history = fewsync.simulate(
            model,
            [(inputs[:50], targets[:50])] * 4,
            fewsync.FedAvg(),
            rounds=2,
            test=(inputs, targets),
            callbacks=[lambda *_: ends.append(time.perf_counter())],
        ).history
        return ends[1] - ends[0] - history[1]["seconds"]

    race("evaluating the cnn on 2,000", {"fewsync": simulated, "plain": lambda: timed(plain)}, 3)


def augmentation() -> None:
    batch, random = torch.randn(50, 3, 32, 32), torch.Generator()

    def one_at_a_time() -> torch.Tensor:
        images = []
        for image in batch:
            flip, crop = (torch.rand(2) < 0.5).tolist()
            top, left = torch.randint(9, (2,)).tolist()
            image = image.flip(2) if flip else image
            images.append(
                F.pad(image, [4] * 4)[:, top : top + 32, left : left + 32] if crop else image
            )
        return torch.stack(images)

    contenders = {
        "FlipCrop": lambda: timed(lambda: fewsync.data.FlipCrop()(batch, random)),
        "an image at a time": lambda: timed(one_at_a_time),
    }
    race("augmenting 50 images", contenders, repeats=100)


def optimizer_steps() -> None:
    def stepper(make: Callable[[nn.Module], torch.optim.Optimizer]) -> Callable[[], float]:
        model = nn.Sequential(*(nn.TransformerEncoderLayer(320, 4, 1280) for _ in range(8)))
        for parameter in model.parameters():  # 9.9 million of them, in 96 tensors
            parameter.grad = torch.randn_like(parameter)
        return partial(timed, make(model).step)

    def adamw(model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), foreach=True)

    local = partial(fewsync.LocalOptimizer, sync_every=1000)
    contenders = {
        "Local Adam": lambda model: local(model, fewsync.LocalAdam()),
        "Local Adam, clipped": lambda model: local(model, fewsync.LocalAdam(clip_norm=1.0)),
        "DiLoCo": lambda model: local(model, fewsync.DiLoCo(weight_decay=0.01)),
        "inner AdamW": lambda model: local(model, fewsync.FedAdamom(), inner=adamw(model)),
    }
    for name, make in contenders.items():
        race("optimizer step", {name: stepper(make), "AdamW": stepper(adamw)}, repeats=30)


if __name__ == "__main__":
    torch.manual_seed(0)
    server_steps()
    evaluation()
    augmentation()
    optimizer_steps()
