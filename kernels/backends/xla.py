"""Runs a kernel's body on the whole array, for XLA to compile."""

import jax.numpy as jnp
from jax import Array, lax

from kernels.block import Arrays, Block, Kernel, Operands


class _WholeArray(Block):
    def first(self, x: Array) -> Array:
        return lax.stop_gradient(x[:, :1])  # it is used only as a shift that cancels


def launch(kernel: Kernel, operands: Operands) -> Arrays:
    rows, width = operands.template.shape
    block = _WholeArray(
        row=jnp.arange(rows, dtype=jnp.uint32)[:, None],
        column=jnp.arange(width, dtype=jnp.uint32)[None],
        width=width,
        seed=None if operands.seed is None else (operands.seed[0], operands.seed[1]),
    )
    values = operands.rows | {name: vector[None] for name, vector in operands.vectors.items()}
    results = kernel.body(block, {name: x.astype(jnp.float32) for name, x in values.items()})
    outputs = {name: results[name].astype(operands.template.dtype) for name in kernel.outputs}
    return outputs | {name: results[name].sum(axis=0) for name in kernel.sums}
