"""NNX modules on the fused kernels."""

from typing import Any

from flax import nnx
from jax import Array

from kernels import modules


class LayerNorm(nnx.LayerNorm):
    """`flax.nnx.LayerNorm`, with its options and parameters, and an optional residual."""

    def __init__(
        self,
        num_features: int,
        *,
        implementation: str = 'auto',
        interpret: Any = False,
        **options: Any,
    ) -> None:
        super().__init__(num_features, **options)
        self.implementation = implementation
        self.interpret = interpret

    def __call__(
        self, x: Array, *, mask: Array | None = None, residual: Array | None = None
    ) -> Array:
        axis = modules.kernel_axis(self, x, mask)
        if axis is None:
            return super().__call__(x if residual is None else x + residual, mask=mask)
        scale, bias = (None if p is None else p[...] for p in (self.scale, self.bias))
        if axis < x.ndim - 1:  # NNX keeps its parameters flat
            scale, bias = (None if p is None else p.reshape(x.shape[axis:]) for p in (scale, bias))
        x, residual, scale, bias = self.promote_dtype((x, residual, scale, bias), dtype=self.dtype)
        return modules.normalise(self, x, scale, bias, residual, axis)


class Activation(nnx.Dropout):
    """An activation followed by `flax.nnx.Dropout`, in one kernel. It obeys train() and eval()."""

    def __init__(
        self,
        activation: str = 'relu',
        dropout_rate: float = 0.0,
        *,
        deterministic: bool = False,
        rngs: nnx.Rngs | None = None,
        implementation: str = 'auto',
        interpret: Any = False,
    ) -> None:
        super().__init__(dropout_rate, deterministic=deterministic, rngs=rngs)
        self.activation = activation
        self.dropout_rate = dropout_rate
        self.implementation = implementation
        self.interpret = interpret

    def __call__(self, *inputs: Array, deterministic: bool | None = None) -> Array:  # type: ignore[override]
        """Takes x, and for `fast_gelu_mul` the gate."""
        if not self.dropout_rate or (
            self.deterministic if deterministic is None else deterministic
        ):
            return modules.activate(self, inputs, None)
        if self.rngs is None:
            raise ValueError(f'dropout_rate={self.dropout_rate} needs rngs.')
        return modules.activate(self, inputs, self.rngs())
