"""Linen modules on the fused kernels."""

from typing import Any

from flax import linen as nn
from jax import Array

from kernels import modules


class LayerNorm(nn.LayerNorm):
    """`flax.linen.LayerNorm`, with its options and parameters, and an optional residual."""

    implementation: str = 'auto'
    interpret: Any = False

    @nn.compact
    def __call__(
        self, x: Array, *, mask: Array | None = None, residual: Array | None = None
    ) -> Array:
        axis = modules.kernel_axis(self, x, mask)
        if axis is None:
            return super().__call__(x if residual is None else x + residual, mask=mask)
        shape, dtype = x.shape[axis:], self.param_dtype
        scale = self.param('scale', self.scale_init, shape, dtype) if self.use_scale else None
        bias = self.param('bias', self.bias_init, shape, dtype) if self.use_bias else None
        return modules.normalise(self, x, scale, bias, residual, axis)


class Activation(nn.Module):
    """An activation followed by `flax.linen.Dropout`, in one kernel."""

    activation: str = 'relu'
    dropout_rate: float = 0.0
    deterministic: bool | None = None
    rng_collection: str = 'dropout'
    implementation: str = 'auto'
    interpret: Any = False

    def __call__(self, *inputs: Array, deterministic: bool | None = None) -> Array:
        """Takes x, and for `fast_gelu_mul` the gate."""
        drops = self.dropout_rate and not nn.merge_param(
            'deterministic', self.deterministic, deterministic
        )
        return modules.activate(self, inputs, self.make_rng(self.rng_collection) if drops else None)
