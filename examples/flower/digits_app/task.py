"""What the server and the clients agree on."""

import torch
from flwr.app import UserConfig
from torch import Tensor, nn

import fewsync


def make_algorithm(config: UserConfig) -> fewsync.Algorithm:
    return fewsync.algorithm(str(config["algorithm"]), lr=config["lr"])


def make_model() -> nn.Module:
    with torch.random.fork_rng(devices=[]):  # The same weights, but not the same shuffles.
        torch.manual_seed(0)
        return fewsync.models.build("mlp", (1, 8, 8), outputs=10)


def load_sites(sites: int) -> list[tuple[Tensor, Tensor]]:
    """Each site's examples, with its own mix of digits. A real site would read its own files."""
    train = fewsync.data.load("digits").train
    return fewsync.data.split(train, fewsync.data.dirichlet(train[1], sites, alpha=0.3))
