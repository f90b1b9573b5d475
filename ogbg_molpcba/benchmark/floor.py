"""The least time that a step could take: that of its matrix products alone."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np

from ogbg_molpcba.benchmark.side import Side
from ogbg_molpcba.executor import Executor
from ogbg_molpcba.models.layers import matmul_precision
from ogbg_molpcba.training.step import gradient

_ROWS = {'cpu': 512, 'gpu': 32_768, 'tpu': 32_768}
_REPEATS = 200


def matrix_product(executor: Executor) -> tuple[Callable[[], Any], int]:
    """A chain of products of the model's width on every device, and its operation count."""
    config = executor.config
    rows, width = _ROWS[executor.platform] * executor.mesh.size, config.latent_size
    generator = np.random.default_rng(0)
    x = executor.shard(generator.normal(size=(rows, width)).astype(jnp.dtype(config.dtype)))
    rotation = np.linalg.qr(generator.normal(size=(width, width)))[0].astype(x.dtype)

    def chain(x: jax.Array) -> jax.Array:
        with matmul_precision(config):
            return jax.lax.fori_loop(0, _REPEATS, lambda _, x: x @ rotation, x, unroll=10)

    function = executor.jit(
        executor.on_each_device(chain, executor.sharded.spec, executor.sharded.spec)
    )
    return lambda: function(x), 2 * rows * width**2 * _REPEATS


def product_flops(side: Side, regression: bool) -> float:
    """The operations in the matrix products of a step, on all devices, without the padding."""
    trace = jax.make_jaxpr(functools.partial(gradient, side.executor, regression))
    per_device = _count(trace(side.params, side.feed.batch(1)).jaxpr)
    return per_device * side.executor.mesh.size * (1 - side.figures['node_padding'])


def _count(jaxpr: Any) -> int:
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == 'dot_general':
            contracted = equation.params['dimension_numbers'][0][0]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
            total += 2 * depth * equation.outvars[0].aval.size
        grid = getattr(equation.params.get('grid_mapping'), 'grid', ())  # of a kernel
        repeats = equation.params.get('length', 1) * math.prod(grid)
        total += repeats * sum(map(_count, jax.extend.core.jaxprs_in_params(equation.params)))
    return total
