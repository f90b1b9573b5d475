"""Runs a whole function of one tile as a single TPU kernel, and its gradient as another.

A TPU folds cheap elementwise work into its matrix products, so a kernel that does only that work
can lose to no kernel. Here the products and the operations between them all stay in VMEM. The
backward kernel runs the function again, so only its inputs are saved.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from kernels.activations import ACTIVATIONS
from kernels.block import Arrays, Block
from kernels.recipe import Recipe

_EPSILON = 1e-6
_INTERPRETED_VMEM_BYTES = 128 * 2**20


class TileOperations:
    """The package's operations, inside a tile's kernel. A key is a row number of `seeds`."""

    def __init__(self, seeds: Any) -> None:
        self._seeds = seeds
        self._tile = pl.program_id(0)

    def __getattr__(self, activation: str) -> Callable[..., Array]:
        if activation not in ACTIVATIONS:
            raise AttributeError(activation)
        return lambda x, dropout_rate=0.0, **operands: self._run(
            Recipe(activation, dropout_rate), x=x, **operands
        )['y']

    def layer_norm(self, x: Array, scale: Array, bias: Array, residual: Array | None) -> Array:
        recipe = Recipe(epsilon=_EPSILON)
        return self._run(recipe, x=x, scale=scale, offset=bias, residual=residual)['y']

    def activation_layer_norm(
        self,
        activation: str,
        dropout_rate: float = 0.0,
        return_activated: bool = False,
        **operands: Any,
    ) -> Array | tuple[Array, Array]:
        results = self._run(Recipe(activation, dropout_rate, _EPSILON), **operands)
        return (results['y'], results['activated']) if return_activated else results['y']

    def _run(self, recipe: Recipe, key: int | None = None, **operands: Any) -> Arrays:
        rows, width = shape = operands['x'].shape
        row, column = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (0, 1))
        block = Block(
            # Counted through all tiles, so the mask is the one that the separate kernels draw.
            row=(self._tile * rows + row).astype(jnp.uint32),
            column=column.astype(jnp.uint32),
            width=width,
            seed=None if key is None else (self._seeds[key, 0], self._seeds[key, 1]),
        )
        return recipe.forward(block, {name: x for name, x in operands.items() if x is not None})


def vmem_bytes(interpret: Any) -> int:
    return _INTERPRETED_VMEM_BYTES if interpret else pltpu.get_tpu_info().vmem_capacity_bytes


def over_tiles(
    name: str,
    function: Callable[[TileOperations, Any, Any, Any], Any],
    params: Any,
    state: Any,
    fixed: Any,
    seeds: Array | None,
    interpret: Any = False,
) -> Any:
    """Returns `function(operations, params, state, fixed)` of each tile: a new state.

    The arrays of `state` and `fixed` are [tiles, rows, width]; `fixed` has no gradient. The
    function sees one tile of each, the state in float32, and vectors of `params` as [1, width].
    """
    params = jax.tree.map(jnp.atleast_2d, params)

    def of_refs(fixed_refs: Any, seed_ref: Any) -> Callable[[Any, Any], Any]:
        operations, fixed = TileOperations(seed_ref), jax.tree.map(lambda ref: ref[...], fixed_refs)
        return lambda params, state: function(operations, params, state, fixed)

    def forward(params: Any, state: Any, fixed: Any, seeds: Any, results: Any) -> None:
        _store(results, of_refs(fixed, seeds)(_load(params), _load(state)))

    def backward(params: Any, state: Any, fixed: Any, seeds: Any, *refs: Any) -> None:
        cotangent, d_params, d_state = refs
        _, pull_back = jax.vjp(of_refs(fixed, seeds), _load(params), _load(state))
        of_params, of_state = pull_back(_load(cotangent))
        _store(d_state, of_state)

        @pl.when(pl.program_id(0) == 0)
        def start_at_zero() -> None:
            _store(d_params, jax.tree.map(jnp.zeros_like, of_params))

        _store(d_params, jax.tree.map(jnp.add, _load(d_params), of_params))

    seed_spec = None if seeds is None else pl.BlockSpec(memory_space=pltpu.SMEM)
    whole, tiled = jax.tree.map(_whole, params), jax.tree.map(_one_tile, state)
    in_specs = (whole, tiled, jax.tree.map(_one_tile, fixed), seed_spec)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (params, state))
    call = functools.partial(
        pl.pallas_call,
        grid=(len(jax.tree.leaves(state)[0]),),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=('arbitrary',), vmem_limit_bytes=vmem_bytes(interpret) * 7 // 8
        ),
        interpret=interpret,
    )

    def run(*inputs: Any) -> Any:
        return call(
            forward,
            name=f'{name}_forward',
            in_specs=in_specs,
            out_specs=[tiled],
            out_shape=[shapes[1]],
        )(*inputs)[0]

    def pull_back(inputs: tuple[Any, ...], cotangent: Any) -> tuple[Any, ...]:
        kernel = call(
            backward,
            name=f'{name}_backward',
            in_specs=(*in_specs, tiled),
            out_specs=(whole, tiled),
            out_shape=shapes,
        )
        return *kernel(*inputs, cotangent), None, None

    operation = jax.custom_vjp(run)
    operation.defvjp(lambda *inputs: (run(*inputs), inputs), pull_back)
    return operation(params, state, fixed, seeds)


def _whole(x: Array) -> pl.BlockSpec:
    return pl.BlockSpec(x.shape, lambda tile: (0, 0))


def _one_tile(x: Array) -> pl.BlockSpec:
    return pl.BlockSpec((None, *x.shape[1:]), lambda tile: (tile, 0, 0))


def _load(refs: Any) -> Any:
    return jax.tree.map(lambda ref: ref[...].astype(jnp.float32), refs)


def _store(refs: Any, values: Any) -> None:
    for ref, value in zip(jax.tree.leaves(refs), jax.tree.leaves(values), strict=True):
        ref[...] = value.astype(ref.dtype)
