"""The fused counterparts of Dense, MLP and LayerNorm, as functions of their parameters."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

import kernels

Params = dict[str, Any]
# Multiplies a layer's input by a weight matrix, in whatever order is cheapest.
Product = Callable[[Array], Array]


class Layers:
    """The layers of one forward pass. Each use of dropout draws its own key; None is evaluation."""

    def __init__(self, config: ConfigDict, key: Array | None, interpret: bool = False) -> None:
        self.config = config
        self.dtype = jnp.dtype(config.dtype)
        self._backend = {'implementation': config.implementation, 'interpret': interpret}
        self._dropout_rate = 0.0 if key is None else config.dropout_rate
        most_uses = 3 * (config.message_passing_steps + 1) * config.num_mlp_layers
        self._keys = iter(jax.random.split(key, most_uses)) if key is not None else None

    def times(self, x: Array) -> Product:
        return lambda weights: x.astype(self.dtype) @ weights

    def dense(self, params: Params, x: Array) -> Array:
        return self.times(x)(params['kernel'].astype(self.dtype)) + params['bias'].astype(
            self.dtype
        )

    def activated_dense(self, params: Params, product: Product) -> Array:
        return getattr(kernels, self.config.activation)(**self._activation_inputs(params, product))

    def mlp(self, params: Params, product: Product) -> Array:
        last, product = self._up_to_last_layer(params, product)
        return self.activated_dense(last, product)

    def finish_step(self, norm: Params | None, new: Array, old: Array) -> Array:
        """The skip connection and the LayerNorm, where the config has them."""
        residual = old if self.config.skip_connections else None
        if norm is None:
            return new if residual is None else new + residual
        return kernels.layer_norm(
            new, norm['scale'], norm['bias'], residual=residual, **self._backend
        )

    def update(
        self, mlp: Params, norm: Params | None, product: Product, old: Array
    ) -> tuple[Array, Array]:
        """`finish_step` of an MLP, its end in one kernel; and the MLP's own output."""
        if norm is None:
            new = self.mlp(mlp, product)
            return self.finish_step(None, new, old), new
        return kernels.activation_layer_norm(
            **self._activation_inputs(*self._up_to_last_layer(mlp, product)),
            activation=self.config.activation,
            residual=old if self.config.skip_connections else None,
            scale=norm['scale'],
            offset=norm['bias'],
            return_activated=True,
        )

    def _up_to_last_layer(self, params: Params, product: Product) -> tuple[Params, Product]:
        *hidden, last = (params[f'Dense_{i}'] for i in range(len(params)))
        for layer in hidden:
            product = self.times(self.activated_dense(layer, product))
        return last, product

    def _activation_inputs(self, params: Params, product: Product) -> dict[str, Any]:
        weights, bias = params['kernel'].astype(self.dtype), params['bias']
        inputs = self._backend | {'dropout_rate': self._dropout_rate}
        if self._keys is not None and self._dropout_rate:
            inputs['key'] = next(self._keys)
        if self.config.activation == 'fast_gelu_mul':
            weights, gate_weights = jnp.split(weights, 2, axis=1)
            bias, gate_bias = jnp.split(bias, 2)
            inputs |= {'gate': product(gate_weights), 'gate_bias': gate_bias}
        return inputs | {'x': product(weights), 'bias': bias}
