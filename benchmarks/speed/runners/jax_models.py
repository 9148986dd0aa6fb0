"""The models of `torch_models` in Haiku, with channels last, as XLA prefers."""

import haiku as hk
import jax
from jax import Array
from jax.nn import relu

from benchmarks.speed.arrays import ALPHABET
from benchmarks.speed.runners import jax_transformers

# The distribution that torch draws from, so that the accuracies compare.
WEIGHTS = hk.initializers.VarianceScaling(1 / 3, "fan_in", "uniform")


def mlp(images: Array) -> Array:
    return _dense(relu(_dense(_flatten(images), 64)), 10)


def device_cnn(images: Array) -> Array:
    features = relu(_conv(_channels_last(images), 32, 3))
    features = _pool(relu(_conv(features, 64, 3)))
    return _dense(relu(_dense(_flatten(features), 128)), 10)


def paper_cnn(images: Array) -> Array:
    features = _pool(relu(_conv(_channels_last(images), 64, 5)))
    features = _pool(relu(_conv(features, 64, 5)))
    hidden = relu(_dense(_flatten(features), 384))
    return _dense(relu(_dense(hidden, 192)), 10)


def femnist_cnn(images: Array) -> Array:
    features = _pool(relu(_conv(_channels_last(images), 32, 5, "SAME")))
    features = _pool(relu(_conv(features, 64, 5, "SAME")))
    return _dense(relu(_dense(_flatten(features), 2048)), 10)


def pairs(windows: Array) -> Array:
    embed = hk.Embed(ALPHABET**2, 16, w_init=hk.initializers.RandomNormal())
    vectors = embed(windows[:, -9:-1] * ALPHABET + windows[:, -8:])
    return _dense(relu(_dense(_flatten(vectors), 64)), ALPHABET)


def own_module(images: Array) -> Array:
    hidden = jax.nn.gelu(_dense(_flatten(images), 96), approximate=False)
    return _dense(jax.nn.tanh(_dense(hidden, 48)), 10)


def next_character(windows: Array) -> Array:
    states = hk.Embed(ALPHABET, 8)(windows.T)  # time first
    for _ in range(2):
        layer = hk.LSTM(100)
        states, _ = hk.dynamic_unroll(layer, states, layer.initial_state(len(windows)))
    return _dense(states[-1], ALPHABET)


def resnet18(images: Array) -> Array:
    features = relu(_normalised_conv(_channels_last(images), 64, 3, 1))
    for channels, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        features = _residual_block(_residual_block(features, channels, stride), channels, 1)
    return _dense(features.mean((1, 2)), 10)


def _residual_block(features: Array, channels: int, stride: int) -> Array:
    skip = features if stride == 1 else _normalised_conv(features, channels, 1, stride)
    inner = relu(_normalised_conv(features, channels, 3, stride))
    return relu(_normalised_conv(inner, channels, 3, 1) + skip)


def _normalised_conv(features: Array, channels: int, kernel: int, stride: int) -> Array:
    conv = hk.Conv2D(channels, kernel, stride, with_bias=False, w_init=WEIGHTS)
    return hk.GroupNorm(groups=2)(conv(features))


def _conv(features: Array, channels: int, kernel: int, padding: str = "VALID") -> Array:
    return hk.Conv2D(channels, kernel, padding=padding, w_init=WEIGHTS)(features)


def _dense(features: Array, size: int) -> Array:
    return hk.Linear(size, w_init=WEIGHTS)(features)


def _pool(features: Array) -> Array:
    return hk.max_pool(features, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


def _channels_last(images: Array) -> Array:
    return images.transpose(0, 2, 3, 1)


def _flatten(features: Array) -> Array:
    return features.reshape(len(features), -1)


MODELS = {
    "mlp": mlp,
    "device-cnn": device_cnn,
    "paper-cnn": paper_cnn,
    "femnist-cnn": femnist_cnn,
    "pairs": pairs,
    "own-module": own_module,
    "lstm": next_character,
    "resnet18": resnet18,
    "transformer": jax_transformers.transformer,
    "bert-lora": jax_transformers.bert_with_lora,
    "vit-tiny": jax_transformers.vision_transformer,
}
