"""Moves rows between the nodes, edges and graphs of a stack of tiles.

Values are flat, [tiles * rows, width]. A CPU or a GPU indexes them. A TPU has no fast gather or
scatter, so there each tile takes a small dense product on the matrix unit.
"""

import functools

import jax
import jax.numpy as jnp
import jraph
from jax import Array, lax


class Link:
    """Ties each row to one target in its tile. A row whose target is out of range is padding."""

    def __init__(self, targets: Array, num_targets: int, dense: bool) -> None:
        self._targets = targets  # [tiles, rows]
        self._num_targets = num_targets
        self._dense = dense

    def gather(self, values: Array) -> Array:
        """Gives each row its target's value."""
        if self._dense:
            return _per_tile('trn,tnw->trw', self.one_hot(values.dtype), values)
        return values.at[self._flat_targets].get(mode='clip')

    def sum(self, values: Array) -> Array:
        """Gives each target the sum of its rows."""
        if self._dense:
            return _per_tile('trn,trw->tnw', self.one_hot(values.dtype), values)
        total = len(self._targets) * self._num_targets
        # In float32: a bfloat16 sum stops growing after 256 equal terms.
        sums = jax.ops.segment_sum(values.astype(jnp.float32), self._flat_targets, total)
        return sums.astype(values.dtype)

    def max(self, values: Array) -> Array:
        """Gives each target the largest of its rows, or 0 if it has none."""
        if self._dense:
            rows = values.reshape(*self._targets.shape, 1, -1)
            own = jnp.where(self.one_hot(jnp.bool_)[..., None], rows, -jnp.inf)
            largest = own.max(axis=1).reshape(-1, values.shape[-1])
        else:
            total = len(self._targets) * self._num_targets
            largest = jax.ops.segment_max(values, self._flat_targets, total)
        return jnp.where(largest == -jnp.inf, 0, largest)

    def count(self) -> Array:
        """The number of rows of each target, as a column."""
        if self._dense:
            return self.one_hot(jnp.float32).sum(axis=1).reshape(-1, 1)
        return self.sum(jnp.ones((self._targets.size, 1)))

    def one_hot(self, dtype: jnp.dtype) -> Array:
        return jax.nn.one_hot(self._targets, self._num_targets, dtype=dtype)

    @functools.cached_property
    def _flat_targets(self) -> Array:
        num_tiles = len(self._targets)
        flat = self._targets + self._num_targets * jnp.arange(num_tiles)[:, None]
        is_real = self._targets < self._num_targets
        return jnp.where(is_real, flat, num_tiles * self._num_targets).reshape(-1)


class Topology:
    def __init__(self, tiles: jraph.GraphsTuple, dense: bool) -> None:
        num_nodes, num_slots = tiles.nodes.shape[1], tiles.n_node.shape[1]
        ends = jnp.cumsum(tiles.n_node, axis=1)
        slot = (jnp.arange(num_nodes)[:, None] >= ends[:, None, :]).sum(axis=-1)
        slot = jnp.where(slot < num_slots - 1, slot, num_slots)  # the last slot is padding
        self.sender = Link(tiles.senders, num_nodes, dense)
        self.receiver = Link(tiles.receivers, num_nodes, dense)
        self.graph = Link(slot, num_slots, dense)
        self.nodes_per_graph = tiles.n_node.reshape(-1, 1)
        self._dense = dense

    def mean_over_graph(self, nodes: Array) -> Array:
        return self.graph.sum(nodes.astype(jnp.float32)) / jnp.maximum(self.nodes_per_graph, 1)

    def convolve(self, nodes: Array) -> Array:
        """D^-1/2 (A + I) D^-1/2 nodes, with the degrees of senders and of receivers."""
        if self._dense:
            return _per_tile('trs,tsw->trw', self._normalised_adjacency.astype(nodes.dtype), nodes)
        before, after = self._degree_scales
        scaled = nodes * before
        return ((scaled + self.receiver.sum(self.sender.gather(scaled))) * after).astype(
            nodes.dtype
        )

    @functools.cached_property
    def _degree_scales(self) -> tuple[Array, Array]:
        return lax.rsqrt(self.sender.count() + 1), lax.rsqrt(self.receiver.count() + 1)

    @functools.cached_property
    def _normalised_adjacency(self) -> Array:
        sender, receiver = self.sender.one_hot(jnp.float32), self.receiver.one_hot(jnp.float32)
        adjacency = jnp.einsum('ter,tes->trs', receiver, sender) + jnp.eye(sender.shape[-1])
        degrees = adjacency.sum(axis=1, keepdims=True) * adjacency.sum(axis=2, keepdims=True)
        return adjacency * lax.rsqrt(degrees)


def _per_tile(product: str, matrices: Array, values: Array) -> Array:
    width = values.shape[-1]
    return jnp.einsum(product, matrices, values.reshape(len(matrices), -1, width)).reshape(
        -1, width
    )
