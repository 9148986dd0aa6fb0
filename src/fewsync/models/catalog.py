"""The models by name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from fewsync.core.errors import InputError, unknown_name
from fewsync.models.leaf import celeba_cnn, femnist_cnn, lstm
from fewsync.models.resnet import resnet18
from fewsync.models.small import cnn, linear, mlp


@dataclass(frozen=True)
class Architecture:
    description: str
    build: Callable[[Sequence[int], int], nn.Module]
    smallest_image: int | None = None
    """The least height and width, for a model that takes only images."""


MODELS: Mapping[str, Architecture] = {
    "linear": Architecture("One dense layer on the flattened input", linear),
    "mlp": Architecture("Two hidden layers of 200 units with ReLU", mlp),
    "cnn": Architecture("Two 5×5 convolutions and three dense layers", cnn, smallest_image=16),
    "resnet18": Architecture("ResNet-18 for small images, GroupNorm", resnet18, smallest_image=1),
    "femnist-cnn": Architecture("LEAF's two 5×5 convolutions, dense 2048", femnist_cnn, 4),
    "celeba-cnn": Architecture("LEAF's four 3×3 convolutions with BatchNorm", celeba_cnn, 16),
    "lstm": Architecture("Two LSTM layers of 100 that predict the next character", lstm),
}


def build(name: str, input_shape: Sequence[int], outputs: int) -> nn.Module:
    """A new model that maps a batch of examples, each of `input_shape`, to `outputs` scores.

    Its initial weights come from torch's global generator, as with any module.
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
