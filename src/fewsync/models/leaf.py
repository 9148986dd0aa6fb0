"""The models of the LEAF benchmark (Caldas et al. 2018)."""

import math
from collections.abc import Sequence

from torch import Tensor, fx, nn

from fewsync.core.errors import InputError
from fewsync.models.network import Network


def femnist_cnn(input_shape: Sequence[int], outputs: int) -> nn.Module:
    channels, *sides = input_shape
    return Network(
        nn.Conv2d(channels, 32, 5, padding=2),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 5, padding=2),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(64 * math.prod(side // 4 for side in sides), 2048),
        nn.ReLU(),
        nn.Linear(2048, outputs),
    )


def celeba_cnn(input_shape: Sequence[int], outputs: int) -> nn.Module:
    channels, *sides = input_shape
    layers: list[nn.Module] = []
    for inputs in (channels, 32, 32, 32):
        layers += [
            nn.Conv2d(inputs, 32, 3, padding=1),
            nn.BatchNorm2d(32),
            nn.MaxPool2d(2, ceil_mode=True),
            nn.ReLU(),
        ]
    positions = math.prod(math.ceil(side / 16) for side in sides)
    return Network(*layers, nn.Flatten(), nn.Linear(32 * positions, outputs))


class NextSymbol(nn.Module):
    """An LSTM that scores the symbol that follows a window of text of any length.

    Its layers have 100 units, whereas those of LEAF's own model have 256.
    """

    def __init__(self, symbols: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(symbols, 8)
        self.lstm = nn.LSTM(8, 100, num_layers=2, batch_first=True)
        self.head = nn.Linear(100, symbols)

    def forward(self, windows: Tensor) -> Tensor:
        states = self.lstm(self.embedding(_indices(windows)))[0]
        return self.head(states[:, -1])  # type: ignore[no-any-return]


def lstm(input_shape: Sequence[int], outputs: int) -> nn.Module:
    if len(input_shape) != 1:
        raise InputError(
            f"The model 'lstm' needs windows of text, but the inputs have shape {input_shape}."
        )
    return NextSymbol(outputs)


@fx.wrap
def _indices(windows: Tensor) -> Tensor:
    if windows.is_floating_point():
        raise TypeError("the model 'lstm' takes windows of text as integers, not floats")
    return windows.long()
