"""ResNet-18 (He et al. 2016) in its CIFAR form: a 3×3 stem with no pooling after it."""

from collections.abc import Sequence

from torch import Tensor, nn

from fewsync.models.network import Network


def resnet18(input_shape: Sequence[int], outputs: int) -> nn.Module:
    return Network(
        _normalised_conv(input_shape[0], 64, kernel=3),
        nn.ReLU(),
        ResidualBlock(64, 64),
        ResidualBlock(64, 64),
        ResidualBlock(64, 128, stride=2),
        ResidualBlock(128, 128),
        ResidualBlock(128, 256, stride=2),
        ResidualBlock(256, 256),
        ResidualBlock(256, 512, stride=2),
        ResidualBlock(512, 512),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, outputs),
    )


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            _normalised_conv(inputs, outputs, kernel=3, stride=stride),
            nn.ReLU(),
            _normalised_conv(outputs, outputs, kernel=3),
        )
        self.shortcut = (
            nn.Identity()
            if inputs == outputs and stride == 1
            else _normalised_conv(inputs, outputs, kernel=1, stride=stride)
        )

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.relu(self.residual(x) + self.shortcut(x))


def _normalised_conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    # GroupNorm, because batch statistics do not carry over between clients whose labels differ.
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False),
        nn.GroupNorm(2, outputs),
    )
