"""The contract between the mathematics and the back ends that launch it."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

Arrays = dict[str, Array]
_Tree = TypeVar('_Tree')


@dataclasses.dataclass(frozen=True)
class Block:
    """Some whole rows of an array: where they lie, and how to reduce along them."""

    row: Array  # uint32 positions in the whole array; both broadcast against the block
    column: Array
    width: int
    seed: tuple[Array, Array] | None

    def sum(self, x: Array) -> Array:
        return jnp.sum(x, axis=-1, keepdims=True)

    def mean(self, x: Array) -> Array:
        return self.sum(x) * (1 / self.width)

    def weighted_mean(self, x: Array, weights: Array | None) -> Array:
        """The mean of `x` times a weight for each column."""
        return self.mean(x if weights is None else x * weights)

    def first(self, x: Array) -> Array:
        """The first column. Kernels cannot slice a value, so they select and sum."""
        return self.sum(jnp.where(self.column == 0, x, 0.0))

    def once(self, x: Array) -> Array:
        """Marks a value that is cheaper to keep than to compute again for each of its uses."""
        return x


class Operands(NamedTuple):
    rows: Arrays  # each [rows, width], of one dtype
    vectors: Arrays  # each [width]
    seed: Array | None  # uint32[2]

    @property
    def template(self) -> Array:
        """An array with the shape and dtype that all row operands and results share."""
        return next(iter(self.rows.values()))

    def result(self, shape: tuple[int, ...], dtype: jnp.dtype) -> jax.ShapeDtypeStruct:
        """Describes a kernel's result, which varies over the same mesh axes as its operands."""
        varying = jax.typeof(self.template).manual_axis_type
        return jax.ShapeDtypeStruct(shape, dtype, manual_axis_type=varying)


class Kernel(NamedTuple):
    """A function from named float32 blocks to named float32 blocks.

    A launcher stores the results named in `outputs` in the operands' dtype, and adds up those
    named in `sums` over all rows, in float32.
    """

    name: str
    body: Callable[[Block, Arrays], Arrays]
    outputs: tuple[str, ...]
    sums: tuple[str, ...] = ()


class Unsupported(ValueError):
    """A back end has no kernel for these operands, or for this device."""


def vary_together(arrays: _Tree) -> _Tree:
    """Inside `shard_map`, has all arrays vary over the same axes; JAX then sums gradients."""

    def varying(x: jax.Array) -> frozenset[str]:
        return jax.typeof(x).manual_axis_type.varying

    axes = frozenset[str]().union(*map(varying, jax.tree.leaves(arrays)))
    if not axes:
        return arrays
    return jax.tree.map(
        lambda x: jax.lax.pcast(x, tuple(sorted(axes - varying(x))), to='varying'), arrays
    )
