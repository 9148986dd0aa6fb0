"""The models by name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from fewsync.core.errors import InputError, unknown_name
from fewsync.models.leaf import celeba_cnn, femnist_cnn, lstm
from fewsync.models.network import cnn, linear, mlp
from fewsync.models.resnet import resnet18, resnet18_bn
from fewsync.models.vit import vit_tiny


@dataclass(frozen=True)
class Architecture:
    """A built-in model's description, and the function that builds it."""

    description: str
    build: Callable[[Sequence[int], int], nn.Module]
    smallest_image: int | None = None
    """The smallest height and width that the model accepts, or None if it needs no images."""


MODELS: Mapping[str, Architecture] = {
    "linear": Architecture("One dense layer on the flattened input", linear),
    "mlp": Architecture("Two hidden layers of 200 units with ReLU", mlp),
    "cnn": Architecture("Two 5×5 convolutions and three dense layers", cnn, smallest_image=16),
    "resnet18": Architecture("ResNet-18 for small images, GroupNorm", resnet18, smallest_image=1),
    "resnet18-bn": Architecture("The same ResNet-18 with BatchNorm", resnet18_bn, smallest_image=1),
    "vit-tiny": Architecture("ViT-Tiny on patches of 4×4", vit_tiny, smallest_image=1),
    "femnist-cnn": Architecture("LEAF's two 5×5 convolutions, dense 2048", femnist_cnn, 4),
    "celeba-cnn": Architecture("LEAF's four 3×3 convolutions with BatchNorm", celeba_cnn, 16),
    "lstm": Architecture("Two LSTM layers of 100 that predict the next character", lstm),
}


def build(name: str, input_shape: Sequence[int], outputs: int) -> nn.Module:
    """Builds a new built-in model for the given input shape and number of outputs.

    The initial weights come from torch's global generator, as with any module.

    | name | layers | parameters |
    |---|---|--:|
    | `linear` | dense | 30,730 |
    | `mlp` | twice (dense 200, ReLU), dense | 656,810 |
    | `cnn` | twice (conv 5×5 64, ReLU, pool), dense 384 and 192 with ReLU, dense | 797,962 |
    | `resnet18` | 3×3 stem with no pool, GroupNorm of 2 groups, global mean | 11,173,962 |
    | `resnet18-bn` | the same, with BatchNorm | 11,173,962 |
    | `vit-tiny` | 4×4 patches, 12 pre-norm layers of width 192, 3 heads, no dropout | 5,362,762 |
    | `femnist-cnn` | padded conv 5×5 32 and 64 with ReLU and pool, dense 2048, dense | 6,603,710 |
    | `celeba-cnn` | four times (padded conv 3×3 32, BatchNorm, pool, ReLU), dense | 31,202 |
    | `lstm` | embedding 8, two LSTM layers of 100, dense at the last position | 133,520 |

    The parameter counts are for CIFAR-10, except that the last three are for LEAF's own data sets.
    "Pool" means 2×2 max pooling. All models but `lstm` map uint8 inputs onto [−1, 1].

    Args:
        name: This names the model, and must be a key of `MODELS`.
        input_shape: This is the shape of one example. `linear` and `mlp` accept any shape. `cnn`
            and `celeba-cnn` need images of at least 16×16, and `femnist-cnn` needs at least 4×4.
            `vit-tiny` pads images with zeros to whole patches, and its cost grows with the square
            of the number of patches.
        outputs: This is the number of classes, or 1 for regression. For `lstm`, it is also the size
            of the input vocabulary.

    Examples:
        >>> import fewsync
        >>> model = fewsync.models.build("cnn", (3, 32, 32), 10)
        >>> sum(weight.numel() for weight in model.parameters())
        797962

    References:
        McMahan et al., arXiv 1602.05629; He et al., arXiv 1512.03385; Caldas et al., arXiv
        1812.01097; Dosovitskiy et al., arXiv 2010.11929; Touvron et al., arXiv 2012.12877.
    """
    if name not in MODELS:
        raise unknown_name("model", name, MODELS)
    shape = tuple(input_shape)
    if not shape or min(*shape, outputs) < 1:
        raise InputError(
            f"A model needs positive sizes, not inputs of shape {shape} and {outputs} outputs."
        )
    side = MODELS[name].smallest_image
    if side is not None and (len(shape) != 3 or min(shape[1:]) < side):
        raise InputError(
            f"The model {name!r} needs images (channels, height, width) of at least {side}×{side} "
            f"pixels, but the inputs have shape {shape}. 'mlp' and 'linear' take any shape."
        )
    return MODELS[name].build(shape, outputs)
