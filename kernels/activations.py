"""Each activation and its derivative, in operations that every back end can lower."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
# Past this the sigmoid is exactly 0 or 1 in float32, and further on the cube would overflow.
_GELU_SATURATION = 12.0


class Activation(NamedTuple):
    """`gradient(x, dy)` is dy f'(x); `gradient_from_output(y, dy)` is the same, given f(x)."""

    value: Callable[[Array], Array]
    gradient: Callable[[Array, Array], Array]
    gradient_from_output: Callable[[Array, Array], Array] | None = None


def _relu(x: Array) -> Array:
    # Not `maximum`: some back ends drop NaN there, and its derivative at 0 is a half.
    return jnp.where(x > 0, x, jnp.where(x <= 0, 0.0, jnp.nan))


def _relu_gradient(x: Array, dy: Array) -> Array:
    return jnp.where(x > 0, dy, 0.0)


def _tanh_gradient(x: Array, dy: Array) -> Array:
    # 1 - tanh(x)^2, in a form that keeps the tails.
    return dy * 4 * lax.logistic(2 * x) * lax.logistic(-2 * x)


def _gelu_gate(x: Array) -> tuple[Array, Array]:
    """Returns x clipped, and (1 + tanh(u)) / 2 as sigmoid(2u), which keeps the negative tail."""
    x = jnp.clip(x, -_GELU_SATURATION, _GELU_SATURATION)
    return x, lax.logistic(x * (_GELU_LINEAR + _GELU_CUBIC * x * x))


def _gelu_gradient(x: Array, dy: Array) -> Array:
    x, gate = _gelu_gate(x)
    return dy * gate * (1 + x * (1 - gate) * (_GELU_LINEAR + 3 * _GELU_CUBIC * x * x))


def _silu_gradient(x: Array, dy: Array) -> Array:
    gate = lax.logistic(x)
    return dy * gate * (1 + x * (1 - gate))


_GELU = Activation(lambda x: x * _gelu_gate(x)[1], _gelu_gradient)

ACTIVATIONS = {
    'relu': Activation(_relu, _relu_gradient, _relu_gradient),
    'squared_relu': Activation(lambda x: _relu(x) * _relu(x), lambda x, dy: 2 * _relu(x) * dy),
    'tanh': Activation(jnp.tanh, _tanh_gradient, lambda y, dy: dy * (1 - y * y)),
    'gelu': _GELU,
    'silu': Activation(lambda x: x * lax.logistic(x), _silu_gradient),
    'fast_gelu_mul': _GELU,
}
GATED = frozenset({'fast_gelu_mul'})
NAMES = tuple(ACTIVATIONS)
