"""The models as a user would write them. Every PyTorch contender gets the same module."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.speed.arrays import ALPHABET


def mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))


def device_cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64 * 12 * 12, 128), nn.ReLU()),
        nn.Linear(128, 10),
    )


def paper_cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, 64, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(64, 64, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64 * 5 * 5, 384), nn.ReLU()),
        *(nn.Linear(384, 192), nn.ReLU()),
        nn.Linear(192, 10),
    )


def femnist_cnn() -> nn.Module:
    """LEAF's, for ten classes."""
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64 * 7 * 7, 2048), nn.ReLU()),
        nn.Linear(2048, 10),
    )


class Pairs(nn.Module):
    """The next character, from embeddings of the last eight pairs of characters."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(ALPHABET**2, 16)
        self.hidden = nn.Linear(8 * 16, 64)
        self.head = nn.Linear(64, ALPHABET)

    def forward(self, windows: Tensor) -> Tensor:
        pairs = windows[:, -9:-1] * ALPHABET + windows[:, -8:]
        return self.head(F.relu(self.hidden(self.embedding(pairs).flatten(1))))


class OwnModule(nn.Module):
    """Its structure is in `forward`, so it cannot be read off a list of layers."""

    def __init__(self) -> None:
        super().__init__()
        self.wide = nn.Linear(784, 96)
        self.narrow = nn.Linear(96, 48)
        self.head = nn.Linear(48, 10)

    def forward(self, images: Tensor) -> Tensor:
        hidden = F.gelu(self.wide(images.flatten(1)))
        return self.head(torch.tanh(self.narrow(hidden)))


class NextCharacter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(ALPHABET, 8)
        self.lstm = nn.LSTM(8, 100, num_layers=2, batch_first=True)
        self.head = nn.Linear(100, ALPHABET)

    def forward(self, windows: Tensor) -> Tensor:
        states, _ = self.lstm(self.embedding(windows))
        return self.head(states[:, -1])


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = _normalised_conv(inputs, outputs, 3, stride)
        self.second = _normalised_conv(outputs, outputs, 3, 1)
        self.skip = nn.Identity() if stride == 1 else _normalised_conv(inputs, outputs, 1, stride)

    def forward(self, features: Tensor) -> Tensor:
        return F.relu(self.second(F.relu(self.first(features))) + self.skip(features))


def resnet18() -> nn.Module:
    """The CIFAR form: a 3×3 stem, no stem pooling, GroupNorm with two groups."""
    layers = [_normalised_conv(3, 64, 3, 1), nn.ReLU()]
    for inputs, outputs, stride in ((64, 64, 1), (64, 128, 2), (128, 256, 2), (256, 512, 2)):
        layers += [ResidualBlock(inputs, outputs, stride), ResidualBlock(outputs, outputs, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))


def _normalised_conv(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    return nn.Sequential(conv, nn.GroupNorm(2, outputs))


MODELS = {
    "mlp": mlp,
    "device-cnn": device_cnn,
    "paper-cnn": paper_cnn,
    "femnist-cnn": femnist_cnn,
    "pairs": Pairs,
    "own-module": OwnModule,
    "lstm": NextCharacter,
    "resnet18": resnet18,
}
