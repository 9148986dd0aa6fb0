"""What is trained: federated averaging in fp32, with no evaluation in the timed part."""

import itertools
import math
import random
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Literal

JOB_ROUNDS = 1000


@dataclass(frozen=True, kw_only=True)
class Workload:
    name: str
    dataset: Literal["fashion-mnist", "faint-blocks", "bold-textures", "text", "topics"]
    model: str
    clients: int
    mean_size: int
    size_sigma: float = 0.0  # of log(size); 0 makes the clients equal
    cohort: int
    epochs: int = 1
    batch_size: int
    optimizer: Literal["sgd", "adam"] = "sgd"
    lr: float = 0.1
    scaffold_clip: float | None = None
    """If given: SCAFFOLD, with each gradient clipped to this norm."""
    rounds: int
    """Those that are timed, of `JOB_ROUNDS`."""
    test_size: int = 500

    @property
    def examples_per_round(self) -> int:
        """Exact for equal clients, and the expected number otherwise."""
        return self.cohort * self.mean_size * self.epochs

    def client_rows(self) -> list[slice]:
        """Each client's rows of the training arrays."""
        # Quantiles in place of draws: every environment gets the same sizes, whatever its NumPy.
        quantiles = (NormalDist().inv_cdf((i + 0.5) / self.clients) for i in range(self.clients))
        shares = [math.exp(self.size_sigma * quantile) for quantile in quantiles]
        random.Random(0).shuffle(shares)
        scale = self.clients * self.mean_size / sum(shares)
        edges = [round(scale * edge) for edge in itertools.accumulate(shares, initial=0.0)]
        return [slice(start, stop) for start, stop in itertools.pairwise(edges)]

    def describe(self) -> str:
        sizes = f"log-normal sizes, mean {self.mean_size}" if self.size_sigma else self.mean_size
        scaffold = (
            f" SCAFFOLD, clipped to norm {self.scaffold_clip}, for fewsync and the plain loop; the "
            "peers do the lesser work of FedAvg."
        )
        return (
            f"Model `{self.model}` on {self.dataset}; {self.cohort} of {self.clients:,} clients a "
            f"round; examples a client: {sizes}; epochs × batch: {self.epochs} × "
            f"{self.batch_size}; {self.optimizer} at {self.lr}."
        ) + (scaffold if self.scaffold_clip else "")


_MANY_SMALL = Workload(
    name="many-small",
    dataset="fashion-mnist",
    model="mlp",
    clients=1000,
    mean_size=60,
    cohort=100,
    batch_size=10,
    rounds=40,
)

_PAPER_CNN = Workload(
    name="paper-cnn",
    dataset="faint-blocks",
    model="paper-cnn",
    clients=100,
    mean_size=500,
    cohort=5,
    epochs=5,
    batch_size=50,
    rounds=3,
)

_OWN_MODULE = Workload(
    name="own-module",
    dataset="fashion-mnist",
    model="own-module",
    clients=1000,
    mean_size=60,
    size_sigma=0.8,
    cohort=100,
    batch_size=16,
    rounds=30,  # a cohort's work varies by about 9%, so the median needs many rounds
)

WORKLOADS = {
    workload.name: workload
    for workload in (
        _MANY_SMALL,
        Workload(
            name="device-cnn",
            dataset="fashion-mnist",
            model="device-cnn",
            clients=1000,
            mean_size=60,
            cohort=50,
            batch_size=10,
            rounds=3,
        ),
        _PAPER_CNN,
        _OWN_MODULE,
        replace(_OWN_MODULE, name="own-module-adam", optimizer="adam", lr=1e-3),
        replace(_MANY_SMALL, name="scaffold-clip", scaffold_clip=1.0),
        replace(_MANY_SMALL, name="embedding", dataset="text", model="pairs", lr=0.5, rounds=20),
        replace(_MANY_SMALL, name="femnist-cnn", model="femnist-cnn", cohort=10, lr=0.05, rounds=3),
        Workload(
            name="shakespeare-lstm",
            dataset="text",
            model="lstm",
            clients=100,
            mean_size=400,
            cohort=4,
            batch_size=100,
            lr=0.8,
            rounds=3,
        ),
        Workload(
            name="resnet18",
            dataset="bold-textures",
            model="resnet18",
            clients=100,
            mean_size=40,
            cohort=4,
            batch_size=20,
            lr=0.003,  # at higher rates, so few steps end above the starting loss
            rounds=3,
            test_size=100,
        ),
        Workload(
            name="resnet18-bn",
            dataset="bold-textures",
            model="resnet18-bn",
            clients=100,
            mean_size=50,
            cohort=4,
            batch_size=50,
            lr=0.03,
            rounds=3,
            test_size=100,
        ),
        Workload(
            name="transformer",
            dataset="text",
            model="transformer",
            clients=100,
            mean_size=80,
            cohort=10,
            batch_size=16,
            rounds=7,  # the median must not be one of the few rounds in which the engine is checked
        ),
        Workload(
            name="bert-lora",
            dataset="topics",
            model="bert-lora",
            clients=100,
            mean_size=48,
            cohort=10,
            batch_size=16,
            rounds=7,
        ),
        Workload(
            name="vit-tiny",
            dataset="bold-textures",
            model="vit-tiny",
            clients=100,
            mean_size=32,
            cohort=4,
            batch_size=16,
            lr=0.01,
            rounds=3,
            test_size=100,
        ),
        replace(
            _PAPER_CNN, name="paper-resnet18", dataset="bold-textures", model="resnet18", lr=0.01
        ),
    )
}
ON_A_CPU = [name for name in WORKLOADS if name != "paper-resnet18"]
