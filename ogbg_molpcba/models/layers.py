"""The fused counterparts of Dense, MLP and LayerNorm, as functions of their parameters."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

import kernels

Params = dict[str, Any]
# Multiplies a layer's input by a weight matrix, in whatever order is cheapest.
Product = Callable[[Array], Array]


class Layers:
    """The layers of one forward pass. Each use of dropout draws its own key; None is evaluation.

    The models touch arrays only through this class, `Topology` and arithmetic, so the ONNX export
    can run the same model code.
    """

    operations: Any = kernels

    def __init__(self, config: ConfigDict, key: Array | None, interpret: bool = False) -> None:
        self.config = config
        self.dtype = jnp.dtype(config.dtype)
        self._backend = {'implementation': config.implementation, 'interpret': interpret}
        most_uses = 3 * (config.message_passing_steps + 1) * config.num_mlp_layers
        self._keys = None if key is None else iter(jax.random.split(key, most_uses))

    def concatenate(self, parts: Sequence[Array]) -> Array:
        return jnp.concatenate(parts, axis=1)

    def ones_column(self, like: Array) -> Array:
        return jnp.ones((len(like), 1), self.dtype)

    def look_up(self, features: Array, categories: Sequence[int]) -> Product:
        """Sums a row of a table for each feature. As a product, its gradient needs no scatter."""
        spread = np.repeat(np.eye(len(categories), dtype=np.float32), categories, axis=1)
        category = np.concatenate([np.arange(count) for count in categories])
        return self.times(features @ spread == category)

    def times(self, x: Array) -> Product:
        return lambda weights: x.astype(self.dtype) @ weights.astype(self.dtype)

    def embed(self, params: Params, features: Array) -> tuple[Array, Product]:
        """A Dense layer on a few features; and its output's product, which goes by way of those."""
        times = self.times(self.concatenate([features, self.ones_column(features)]))
        weights = jnp.vstack([params['kernel'], params['bias']])
        return times(weights), lambda following: times(weights @ following)

    def relu(self, x: Array) -> Array:
        return self.operations.relu(x, **self._backend)

    def layer_norm(self, params: Params, x: Array, residual: Array | None = None) -> Array:
        return self.operations.layer_norm(
            x, params['scale'], params['bias'], residual=residual, **self._backend
        )

    def activated_dense(self, params: Params, product: Product, dropout_rate: float) -> Array:
        activation = getattr(self.operations, self.config.activation)
        return activation(**self._activation_inputs(params, product, dropout_rate))

    def mlp(self, params: Params, product: Product) -> Array:
        last, product = self._up_to_last_layer(params, product)
        return self.activated_dense(last, product, self.config.dropout_rate)

    def finish_step(self, norm: Params | None, new: Array, old: Array) -> Array:
        """The skip connection and the LayerNorm, where the config has them."""
        residual = old if self.config.skip_connections else None
        if norm is None:
            return new if residual is None else new + residual
        return self.layer_norm(norm, new, residual)

    def update(self, mlp: Params, norm: Params | None, product: Product, old: Array) -> Array:
        """`finish_step` of an MLP, with everything after the last product in one kernel."""
        if norm is None:
            return self.finish_step(None, self.mlp(mlp, product), old)
        return self.operations.activation_layer_norm(**self._end_inputs(mlp, norm, product, old))

    def update_and_new(
        self, mlp: Params, norm: Params | None, product: Product, old: Array
    ) -> tuple[Array, Array]:
        """`update`, and the MLP's own output."""
        if norm is None:
            new = self.mlp(mlp, product)
            return self.finish_step(None, new, old), new
        inputs = self._end_inputs(mlp, norm, product, old)
        return self.operations.activation_layer_norm(**inputs, return_activated=True)

    def _up_to_last_layer(self, params: Params, product: Product) -> tuple[Params, Product]:
        *hidden, last = (params[f'Dense_{i}'] for i in range(len(params)))
        for layer in hidden:
            product = self.times(self.activated_dense(layer, product, self.config.dropout_rate))
        return last, product

    def _end_inputs(
        self, mlp: Params, norm: Params, product: Product, old: Array
    ) -> dict[str, Any]:
        last, product = self._up_to_last_layer(mlp, product)
        return self._activation_inputs(last, product, self.config.dropout_rate) | {
            'activation': self.config.activation,
            'residual': old if self.config.skip_connections else None,
            'scale': norm['scale'],
            'offset': norm['bias'],
        }

    def _activation_inputs(
        self, params: Params, product: Product, dropout_rate: float
    ) -> dict[str, Any]:
        weights, bias = params['kernel'], params['bias']
        inputs = dict(self._backend)
        if self._keys is not None and dropout_rate:
            inputs |= {'dropout_rate': dropout_rate, 'key': next(self._keys)}
        if self.config.activation == 'fast_gelu_mul':
            weights, gate_weights = jnp.split(weights, 2, axis=1)
            bias, gate_bias = jnp.split(bias, 2)
            inputs |= {'gate': product(gate_weights), 'gate_bias': gate_bias}
        return inputs | {'x': product(weights), 'bias': bias}
