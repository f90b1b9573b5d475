"""Runs a kernel's body on the whole array, for XLA to compile."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

from kernels.block import Arrays, Block, Kernel, Operands


class _WholeArray(Block):
    def first(self, x: Array) -> Array:
        return lax.stop_gradient(x[:, :1])  # it is used only as a shift that cancels


class _Tuned(_WholeArray):
    def weighted_mean(self, x: Array, weights: Array | None) -> Array:
        plain = super().weighted_mean
        if weights is None:
            return plain(x, None)

        def as_product(x: Array, weights: Array) -> Array:
            return jnp.dot(x, weights[0] / self.width, precision='highest')[:, None]

        # On a CPU, XLA would write out all of x * weights before it sums.
        return lax.platform_dependent(x, weights, cpu=as_product, default=plain)

    def once(self, x: Array) -> Array:
        # On a CPU, XLA would copy the whole chain of operations into each loop that reads `x`.
        return lax.platform_dependent(x, cpu=_fusion_barrier, default=lambda x: x)


def launch(kernel: Kernel, operands: Operands, plain: bool = False) -> Arrays:
    """With `plain`, the body is nothing but its arithmetic, for JAX to differentiate."""
    rows, width = operands.template.shape
    block = (_WholeArray if plain else _Tuned)(
        row=jnp.arange(rows, dtype=jnp.uint32)[:, None],
        column=jnp.arange(width, dtype=jnp.uint32)[None],
        width=width,
        seed=None if operands.seed is None else (operands.seed[0], operands.seed[1]),
    )
    values = operands.rows | {name: vector[None] for name, vector in operands.vectors.items()}
    results = kernel.body(block, {name: x.astype(jnp.float32) for name, x in values.items()})
    outputs = {name: results[name].astype(operands.template.dtype) for name in kernel.outputs}
    return outputs | {name: results[name].sum(axis=0) for name in kernel.sums}


def _fusion_barrier(x: Array) -> Array:
    # The oldest jax that we support drops a bare barrier before it fuses, but leaves a call alone.
    with set_xla_metadata(inlineable='false'):
        return jax.jit(lax.optimization_barrier)(x)
