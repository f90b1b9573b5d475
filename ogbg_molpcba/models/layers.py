"""The fused counterparts of Dense, MLP and LayerNorm, as functions of their parameters."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

Params = dict[str, Any]
# Multiplies a layer's input by a weight matrix, in whatever order is cheapest.
Product = Callable[[Array], Array]
# (params, state, topology, layers, *fixed) to the next state.
Step = Callable[..., Any]


def matmul_precision(config: ConfigDict) -> contextlib.AbstractContextManager[Any]:
    if config.matmul_precision == 'default':
        return contextlib.nullcontext()
    return jax.default_matmul_precision(config.matmul_precision)


def dropout_keys(config: ConfigDict, key: Array | None) -> Array | None:
    """A key for each use of dropout in a forward pass: in every step's MLPs, and in the head."""
    most_uses = 3 * config.num_mlp_layers * config.message_passing_steps + 1
    return None if key is None else jax.random.split(key, most_uses)


class Layers:
    """The layers of one forward pass. Each use of dropout takes a key; without keys there is none.

    The models touch arrays only through this class, `Topology` and arithmetic. So the same model
    code runs with other `operations` than the `kernels` package: inside a TPU kernel, or for ONNX.
    """

    def __init__(
        self, config: ConfigDict, operations: Any, keys: Iterable[Any] | None = None, **backend: Any
    ) -> None:
        self.config = config
        self.dtype = jnp.dtype(config.dtype)
        self.backend = backend
        self._operations = operations
        self.keys = None if keys is None else iter(keys)
        self._embedded: list[tuple[Array, Product]] = []

    def step(self, step: Step, params: Params, state: Any, topology: Any, *fixed: Any) -> Any:
        """Runs one round of message passing. `fixed` are per-row inputs without a gradient."""
        return step(params, state, topology, self, *fixed)

    def concatenate(self, parts: Sequence[Array]) -> Array:
        return jnp.concatenate(parts, axis=1)

    def ones_column(self, like: Array) -> Array:
        return jnp.ones((len(like), 1), self.dtype)

    def multi_hot(self, features: Array, categories: Sequence[int]) -> Array:
        """Times a table, this sums each feature's embedding, with no scatter in the gradient."""
        spread = np.repeat(np.eye(len(categories), dtype=np.float32), categories, axis=1)
        category = np.concatenate([np.arange(count, dtype=np.float32) for count in categories])
        return (features @ spread == category).astype(self.dtype)

    def embed(self, params: Params, features: Array) -> Array:
        """A Dense layer on a few features. Products with its output go by way of those few."""
        times = self.times(self.concatenate([features, self.ones_column(features)]))
        weights = jnp.vstack([params['kernel'], params['bias']])
        embedded = times(weights)
        self._embedded.append((embedded, lambda following: times(weights @ following)))
        return embedded

    def times(self, x: Array) -> Product:
        for embedded, product in self._embedded:
            if x is embedded:
                return product
        return lambda weights: x.astype(self.dtype) @ weights.astype(self.dtype)

    def relu(self, x: Array) -> Array:
        return self._operations.relu(x, **self.backend)

    def layer_norm(self, params: Params, x: Array, residual: Array | None = None) -> Array:
        return self._operations.layer_norm(
            x, params['scale'], params['bias'], residual=residual, **self.backend
        )

    def activated_dense(self, params: Params, product: Product, dropout_rate: float) -> Array:
        activation = getattr(self._operations, self.config.activation)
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

    def update(self, params: Params, product: Product, old: Array) -> Array:
        """`finish_step` of an MLP, with everything after the last product in one kernel."""
        if params['norm'] is None:
            return self.update_and_new(params, product, old)[0]
        return self._operations.activation_layer_norm(**self._end_inputs(params, product, old))

    def update_and_new(self, params: Params, product: Product, old: Array) -> tuple[Array, Array]:
        """`update`, and the MLP's own output."""
        if params['norm'] is None:
            new = self.mlp(params['mlp'], product)
            return self.finish_step(None, new, old), new
        inputs = self._end_inputs(params, product, old)
        return self._operations.activation_layer_norm(**inputs, return_activated=True)

    def _up_to_last_layer(self, params: Params, product: Product) -> tuple[Params, Product]:
        *hidden, last = (params[f'Dense_{i}'] for i in range(len(params)))
        for layer in hidden:
            product = self.times(self.activated_dense(layer, product, self.config.dropout_rate))
        return last, product

    def _end_inputs(self, params: Params, product: Product, old: Array) -> dict[str, Any]:
        last, product = self._up_to_last_layer(params['mlp'], product)
        return self._activation_inputs(last, product, self.config.dropout_rate) | {
            'activation': self.config.activation,
            'residual': old if self.config.skip_connections else None,
            'scale': params['norm']['scale'],
            'offset': params['norm']['bias'],
        }

    def _activation_inputs(
        self, params: Params, product: Product, dropout_rate: float
    ) -> dict[str, Any]:
        weights, bias = params['kernel'], params['bias']
        inputs = dict(self.backend)
        if self.keys is not None and dropout_rate:
            inputs |= {'dropout_rate': dropout_rate, 'key': next(self.keys)}
        if self.config.activation == 'fast_gelu_mul':
            weights, gate_weights = jnp.split(weights, 2, axis=-1)
            bias, gate_bias = jnp.split(bias, 2, axis=-1)
            inputs |= {'gate': product(gate_weights), 'gate_bias': gate_bias}
        return inputs | {'x': product(weights), 'bias': bias}
