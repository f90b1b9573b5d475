"""Each operation as a case to measure: its inputs, its fused call, and stock Flax's."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array

import kernels
from kernels.activations import GATED
from kernels.block import Arrays

# From named inputs and a dropout key to a tuple of outputs.
Function = Callable[[Arrays, Array], tuple[Array, ...]]

_STOCK: dict[str, Callable[[Array], Array]] = {
    'relu': nn.relu,
    'squared_relu': lambda x: jnp.square(nn.relu(x)),
    'tanh': nn.tanh,
    'gelu': nn.gelu,
    'silu': nn.silu,
    'fast_gelu_mul': nn.gelu,
}


@dataclasses.dataclass(frozen=True)
class Case:
    activation: str | None = None  # with a bias
    dropout_rate: float = 0.0
    residual: bool = False
    layer_norm: bool = False  # with a scale and an offset

    def __str__(self) -> str:
        stages = (self.activation, 'dropout', 'residual', 'layer_norm')
        return '+'.join(
            str(s) for s, on in zip(stages, dataclasses.astuple(self), strict=True) if on
        )

    @property
    def num_outputs(self) -> int:
        """The fused pass also returns the value before its residual."""
        return 2 if self.activation and self.layer_norm else 1

    def inputs(
        self, shape: tuple[int, ...], dtype: Any, seed: int = 0
    ) -> tuple[Arrays, tuple[Array, ...]]:
        """Random inputs and cotangents. Ones would hide whole terms of a gradient."""
        generator = np.random.default_rng(seed)

        def random(shape: tuple[int, ...], dtype: Any, mean: float = 0.3) -> Array:
            values = generator.standard_normal(shape, np.float32) + np.float32(mean)
            return jax.device_put(values.astype(jnp.dtype(dtype)))

        gated = self.activation in GATED
        rows = ['x', *['gate'] * gated, *['residual'] * self.residual]
        vectors = ['bias'] * bool(self.activation) + ['gate_bias'] * gated
        vectors += ['scale', 'offset'] * self.layer_norm
        inputs = {name: random(shape, dtype) for name in rows}
        inputs |= {name: random(shape[-1:], np.float32) for name in vectors}
        return inputs, tuple(random(shape, dtype) for _ in range(self.num_outputs))

    def fused(self, **backend: Any) -> Function:
        def function(inputs: Arrays, key: Array) -> tuple[Array, ...]:
            if self.activation is None:
                x, scale, offset = inputs['x'], inputs['scale'], inputs['offset']
                residual = inputs.get('residual')
                return (kernels.layer_norm(x, scale, offset, residual=residual, **backend),)
            options = {**inputs, 'dropout_rate': self.dropout_rate, 'key': key, **backend}
            if not self.layer_norm:
                return (getattr(kernels, self.activation)(**options),)
            return kernels.activation_layer_norm(
                activation=self.activation, return_activated=True, **options
            )

        return function

    def stock(self, same_mask: bool = False) -> Function:
        """With `same_mask`, dropout keeps what the fused call keeps, so results can be compared."""

        def function(inputs: Arrays, key: Array) -> tuple[Array, ...]:
            x = inputs['x']
            dtype = x.dtype
            if self.activation:
                x = _STOCK[self.activation](x + inputs['bias'].astype(dtype))
            if 'gate' in inputs:
                x *= inputs['gate'] + inputs['gate_bias'].astype(dtype)
            if self.dropout_rate and same_mask:
                x = jnp.where(self.keep_mask(x.shape, key), x / (1 - self.dropout_rate), 0)
            elif self.dropout_rate:
                x = nn.Dropout(self.dropout_rate, deterministic=False).apply({}, x, rng=key)  # type: ignore[assignment]
            if not self.layer_norm:
                return (x,)
            params = {'params': {'scale': inputs['scale'], 'bias': inputs['offset']}}
            y: Any = nn.LayerNorm(dtype=dtype).apply(params, x + inputs.get('residual', 0))
            return (y, x)[: self.num_outputs]

        return function

    def keep_mask(self, shape: tuple[int, ...], key: Array) -> Array:
        options: dict[str, Any] = {'dropout_rate': self.dropout_rate, 'key': key}
        return kernels.relu(np.ones(shape, np.float32), implementation='reference', **options) > 0


CASES = (
    Case(layer_norm=True),
    Case(residual=True, layer_norm=True),
    *(Case(name, rate) for name in kernels.ACTIVATIONS for rate in (0.0, 0.1)),
    *(Case(name, 0.1, residual=True, layer_norm=True) for name in kernels.ACTIVATIONS),
)


def with_gradients(function: Function) -> Callable[[Arrays, Array, tuple[Array, ...]], Arrays]:
    """Returns the outputs, as 'y' and 'activated', and the gradient 'd_name' of every input."""

    def both(inputs: Arrays, key: Array, cotangents: tuple[Array, ...]) -> Arrays:
        outputs, backward = jax.vjp(lambda inputs: function(inputs, key), inputs)
        grads = {f'd_{name}': grad for name, grad in backward(cotangents)[0].items()}
        return dict(zip(('y', 'activated'), outputs, strict=False)) | grads

    return both
