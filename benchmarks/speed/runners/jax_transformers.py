"""The Transformers of `torch_models` in Haiku, with dropout in the same places."""

from collections.abc import Callable
from functools import partial

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.speed.arrays import ALPHABET, PADDING, VOCABULARY

Layer = Callable[[Array], Array]

_WEIGHTS = hk.initializers.VarianceScaling(1 / 3, "fan_in", "uniform")  # as torch draws them
_POSITIONS = hk.initializers.RandomNormal(0.02)
_dense = partial(hk.Linear, w_init=_WEIGHTS)
_gelu = partial(jax.nn.gelu, approximate=False)


def transformer(windows: Array) -> Array:
    states = hk.Embed(ALPHABET, 96, w_init=hk.initializers.RandomNormal())(windows[:, -20:])
    states += hk.get_parameter("positions", (20, 96), init=_POSITIONS)
    for _ in range(3):
        attended = _attention(*jnp.split(_dense(3 * 96)(states), 3, -1), heads=4, drop=_dropout)
        states = _layer_norm(states + _dropout(_dense(96)(attended)))
        hidden = _dropout(jax.nn.relu(_dense(384)(states)))
        states = _layer_norm(states + _dropout(_dense(96)(hidden)))
    return _dense(ALPHABET)(states[:, -1])


def vision_transformer(images: Array) -> Array:
    count = len(images)
    # A product on the patches, because XLA's convolutions are slow on a CPU.
    patches = images.reshape(count, 3, 8, 4, 8, 4).transpose(0, 2, 4, 1, 3, 5)
    class_token = hk.get_parameter("class_token", (1, 1, 192), init=jnp.zeros)
    tokens = class_token.repeat(count, 0), _dense(192)(patches.reshape(count, 64, 48))
    states = jnp.concatenate(tokens, 1) + hk.get_parameter("positions", (65, 192), init=_POSITIONS)
    for _ in range(12):
        projections = jnp.split(_dense(3 * 192)(_layer_norm(states)), 3, -1)
        states += _dense(192)(_attention(*projections, heads=3))
        states += _dense(192)(_gelu(_dense(768)(_layer_norm(states))))
    return _dense(10)(_layer_norm(states[:, 0]))


def bert_with_lora(tokens: Array) -> Array:
    """FedJAX trains and averages every parameter, so the frozen base is made of constants."""
    rng = np.random.default_rng(0)

    def frozen(*shape: int) -> Array:
        return jnp.asarray(rng.standard_normal(shape, np.float32) * 128**-0.5)

    def dense(states: Array, size: int = 128) -> Array:
        return states @ frozen(states.shape[-1], size)

    def adapted(states: Array) -> Array:
        down = _dense(8, with_bias=False)(states)
        return dense(states) + hk.Linear(128, with_bias=False, w_init=jnp.zeros)(down)

    norm = partial(jax.nn.standardize, epsilon=1e-12)
    words, positions, segment = frozen(VOCABULARY, 128), frozen(tokens.shape[1], 128), frozen(128)
    states = _dropout(norm(words[tokens] + positions + segment))
    for _ in range(2):
        projections = adapted(states), dense(states), adapted(states)
        attended = _attention(*projections, heads=2, drop=_dropout, visible=tokens != PADDING)
        states = norm(states + _dropout(dense(attended)))
        states = norm(states + _dropout(dense(_gelu(dense(states, 512)))))
    return hk.Linear(10)(_dropout(jnp.tanh(dense(states[:, 0]))))


def _attention(
    *projections: Array, heads: int, drop: Layer | None = None, visible: Array | None = None
) -> Array:
    """Of the queries, keys and values."""
    count, length, _ = shape = projections[0].shape
    queries, keys, values = (
        x.reshape(count, length, heads, -1).swapaxes(1, 2) for x in projections
    )
    scores = queries @ keys.swapaxes(2, 3) * queries.shape[-1] ** -0.5
    if visible is not None:
        scores = jnp.where(visible[:, None, None], scores, -jnp.inf)
    weights = jax.nn.softmax(scores)
    return ((drop(weights) if drop else weights) @ values).swapaxes(1, 2).reshape(shape)


def _layer_norm(states: Array) -> Array:
    return hk.LayerNorm(-1, create_scale=True, create_offset=True)(states)


def _dropout(states: Array) -> Array:
    key = hk.maybe_next_rng_key()  # FedJAX gives none when it evaluates
    return states if key is None else hk.dropout(key, 0.1, states)
