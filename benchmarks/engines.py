"""Is `auto` as fast as the best engine, and as right as the plain one?

Run it with `python -m benchmarks.engines`. Each pass runs every engine in turn, and a figure is the
quickest round of any pass, so that a noisy machine does not decide a close race.
"""

import argparse
import logging
from typing import NamedTuple

import torch
from torch import nn

import fewsync
from benchmarks.speed.runners import torch_models
from benchmarks.speed.workloads import JOB_ROUNDS

ENGINES = ("compiled", "batched", "tuned", "loop")
IMAGE, COLOUR = (1, 28, 28), (3, 32, 32)


class Case(NamedTuple):
    model: nn.Module
    shape: tuple[int, ...]
    cohort: int
    examples: int
    batch_size: int
    algorithm: str = "fedavg"


def lenet() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(256, 10)),
    )


class Encoder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True)
        self.rows, self.head = nn.Linear(28, width), nn.Linear(width, 10)
        self.layers = nn.TransformerEncoder(layer, 2)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(self.rows(images[:, 0])).mean(1))


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(28, 64, batch_first=True), nn.Linear(64, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.gru(images[:, 0])[0][:, -1])


def resnet8() -> nn.Module:
    sizes = (16, 16, 1), (16, 32, 2), (32, 64, 2)
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(torch_models.ResidualBlock(*each) for each in sizes),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
    )


def cases() -> dict[str, Case]:
    wide = nn.Sequential(nn.Flatten(), nn.Linear(784, 2048), nn.ReLU(), nn.Linear(2048, 10))
    mlp = fewsync.models.build("mlp", IMAGE, 10)
    layers = nn.Linear(784, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(), nn.Linear(128, 10)
    return {
        "linear": Case(nn.Linear(64, 10), (64,), 20, 50, 10),
        "many-small's model": Case(torch_models.mlp(), IMAGE, 40, 60, 10),
        "mlp, Local Adam": Case(mlp, IMAGE, 10, 200, 50, "local-adam"),
        "784-2048-10": Case(wide, IMAGE, 8, 60, 20),
        "784-2048-10, batch 500": Case(wide, IMAGE, 2, 1000, 500),
        "BatchNorm and dropout": Case(nn.Sequential(nn.Flatten(), *layers), IMAGE, 40, 60, 20),
        "Transformer, width 64": Case(Encoder(64), IMAGE, 4, 60, 20),
        "Transformer, width 256": Case(Encoder(256), IMAGE, 2, 40, 20),
        "GRU": Case(Recurrent(), IMAGE, 4, 60, 20),
        "ResNet-8": Case(resnet8(), COLOUR, 2, 64, 32),
        "LeNet, batch 10": Case(lenet(), IMAGE, 20, 30, 10),
        "LeNet, batch 50": Case(lenet(), IMAGE, 10, 100, 50),
        "device-cnn's model": Case(torch_models.device_cnn(), IMAGE, 4, 40, 10),
        "paper-cnn's model": Case(torch_models.paper_cnn(), COLOUR, 4, 100, 50),
    }


def run(case: Case, engine: str, rounds: int, device: str) -> fewsync.Result:
    random = torch.Generator().manual_seed(0)
    inputs = torch.randn(case.cohort, case.examples, *case.shape, generator=random)
    targets = torch.randint(10, inputs.shape[:2], generator=random)
    return fewsync.simulate(
        case.model,
        list(zip(inputs, targets, strict=True)),
        fewsync.algorithm(case.algorithm),
        rounds=JOB_ROUNDS,
        callbacks=[lambda record, _: record["round"] == rounds],
        batch_size=case.batch_size,
        engine=engine,
        device=device,
        progress=False,
    )


def error_against_loop(case: Case, device: str) -> float:
    found, expected = (
        nn.utils.parameters_to_vector(run(case, engine, 1, device).model.parameters())
        for engine in ("auto", "loop")
    )
    return ((found - expected).norm() / expected.norm()).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passes", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    logging.getLogger("fewsync").setLevel(logging.ERROR)
    torch.manual_seed(0)

    print(f"| model | `auto` takes | {' | '.join(ENGINES)} | its time over the best | its error |")
    print("|---|---|" + "--:|" * (len(ENGINES) + 2))
    for name, case in cases().items():
        best = dict.fromkeys(ENGINES, float("inf"))
        for _ in range(arguments.passes):
            for engine in best:
                result = run(case, engine, 3, arguments.device)
                if result.engine == engine:
                    best[engine] = min(best[engine], *(r["seconds"] for r in result.history[1:]))
        chosen = run(case, "auto", 1, arguments.device).engine
        times = " | ".join(
            "–" if seconds == float("inf") else f"{seconds * 1000:.1f} ms"
            for seconds in best.values()
        )
        ratio, error = best[chosen] / min(best.values()), error_against_loop(case, arguments.device)
        print(f"| {name} | {chosen} | {times} | {ratio:.2f} | {error:.0e} |", flush=True)


if __name__ == "__main__":
    main()
