"""ResNet-18 (He et al. 2016) in its CIFAR form: a 3×3 stem with no pooling after it."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor, nn

from fewsync.models.network import Network

Norm = Callable[[int], nn.Module]

# GroupNorm is the default, since batch statistics do not suit clients whose labels differ.
_GROUP_NORM: Norm = partial(nn.GroupNorm, 2)


def resnet18(input_shape: Sequence[int], outputs: int, norm: Norm = _GROUP_NORM) -> nn.Module:
    return Network(
        _normalised_conv(input_shape[0], 64, norm, kernel=3),
        nn.ReLU(),
        ResidualBlock(64, 64, norm),
        ResidualBlock(64, 64, norm),
        ResidualBlock(64, 128, norm, stride=2),
        ResidualBlock(128, 128, norm),
        ResidualBlock(128, 256, norm, stride=2),
        ResidualBlock(256, 256, norm),
        ResidualBlock(256, 512, norm, stride=2),
        ResidualBlock(512, 512, norm),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, outputs),
    )


def resnet18_bn(input_shape: Sequence[int], outputs: int) -> nn.Module:
    return resnet18(input_shape, outputs, nn.BatchNorm2d)


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, norm: Norm, stride: int = 1) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            _normalised_conv(inputs, outputs, norm, kernel=3, stride=stride),
            nn.ReLU(),
            _normalised_conv(outputs, outputs, norm, kernel=3),
        )
        self.shortcut = (
            nn.Identity()
            if inputs == outputs and stride == 1
            else _normalised_conv(inputs, outputs, norm, kernel=1, stride=stride)
        )

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.relu(self.residual(x) + self.shortcut(x))


def _normalised_conv(
    inputs: int, outputs: int, norm: Norm, kernel: int, stride: int = 1
) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    return nn.Sequential(conv, norm(outputs))
