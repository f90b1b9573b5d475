"""Moves rows between the nodes, edges and graphs of a stack of tiles.

Values are flat, [tiles * rows, width]. A link either indexes them, or multiplies each tile by a
small matrix of zeros and ones, which is what suits a device with a matrix unit.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import jraph
from jax import Array, lax


class Link:
    """Ties each row to one target in its tile. A row whose target is out of range is padding."""

    def __init__(self, targets: Array, num_targets: int) -> None:
        self.targets = targets  # [tiles, rows]
        self.num_targets = num_targets

    def gather(self, values: Array) -> Array:
        """Gives each row its target's value."""
        return values.at[self._flat_targets].get(mode='clip')

    def sum(self, values: Array) -> Array:
        """Gives each target the sum of its rows."""
        # In float32: a bfloat16 sum stops growing after 256 equal terms.
        sums = jax.ops.segment_sum(values.astype(jnp.float32), self._flat_targets, self._total)
        return sums.astype(values.dtype)

    def max(self, values: Array) -> Array:
        """Gives each target the largest of its rows, or 0 if it has none."""
        largest = self._largest(values)
        return jnp.where(largest == -jnp.inf, 0, largest)

    def one_hot(self, dtype: Any) -> Array:
        """[tiles, targets, rows]."""
        shape = (len(self.targets), self.num_targets, self.targets.shape[1])
        return (lax.broadcasted_iota(jnp.int32, shape, 1) == self.targets[:, None]).astype(dtype)

    def _largest(self, values: Array) -> Array:
        return jax.ops.segment_max(values, self._flat_targets, self._total)

    @property
    def _total(self) -> int:
        return len(self.targets) * self.num_targets

    @functools.cached_property
    def _flat_targets(self) -> Array:
        flat = self.targets + self.num_targets * jnp.arange(len(self.targets))[:, None]
        return jnp.where(self.targets < self.num_targets, flat, self._total).reshape(-1)


class DenseLink(Link):
    def gather(self, values: Array) -> Array:
        return _per_tile('nr,nw->rw', self.one_hot(values.dtype), values)

    def sum(self, values: Array) -> Array:
        return _per_tile('nr,rw->nw', self.one_hot(values.dtype), values)

    def _largest(self, values: Array) -> Array:
        rows = values.reshape(len(self.targets), 1, -1, values.shape[-1])
        own = jnp.where(self.one_hot(jnp.bool_)[..., None], rows, -jnp.inf)
        return own.max(axis=2).reshape(self._total, -1)


class Topology:
    """`sender` and `receiver` tie edges to nodes; `graph` ties nodes to graph slots."""

    def __init__(self, sender: Link, receiver: Link, graph: Link) -> None:
        self.sender, self.receiver, self.graph = sender, receiver, graph

    @staticmethod
    def of(tiles: jraph.GraphsTuple, platform: str) -> 'Topology':
        num_nodes, num_slots = tiles.nodes.shape[1], tiles.n_node.shape[1]
        ends = jnp.cumsum(tiles.n_node, axis=1)
        slot = (jnp.arange(num_nodes)[:, None] >= ends[:, None, :]).sum(axis=-1)
        slot = jnp.where(slot < num_slots - 1, slot, num_slots)  # the last slot is padding
        # A GPU indexes edges faster than it multiplies by so large a matrix.
        of_edges = DenseLink if platform == 'tpu' else Link
        of_nodes = Link if platform == 'cpu' else DenseLink
        edge_links = of_edges(tiles.senders, num_nodes), of_edges(tiles.receivers, num_nodes)
        return Topology(*edge_links, of_nodes(slot, num_slots))

    def nodes_per_graph(self) -> Array:
        return self.graph.sum(jnp.ones((self.graph.targets.size, 1)))

    def mean_over_graph(self, nodes: Array) -> Array:
        return self.graph.sum(nodes.astype(jnp.float32)) / jnp.maximum(self.nodes_per_graph(), 1)

    def convolve(self, nodes: Array) -> Array:
        """D^-1/2 (A + I) D^-1/2 nodes, with the degrees of senders and of receivers."""
        if isinstance(self.graph, DenseLink):
            return _per_tile('rs,sw->rw', self._normalised_adjacency.astype(nodes.dtype), nodes)
        before, after = self._degree_scales
        scaled = nodes * before
        summed = scaled + self.receiver.sum(self.sender.gather(scaled))
        return (summed * after).astype(nodes.dtype)

    @functools.cached_property
    def _degree_scales(self) -> tuple[Array, Array]:
        ones = jnp.ones((self.sender.targets.size, 1))
        return lax.rsqrt(self.sender.sum(ones) + 1), lax.rsqrt(self.receiver.sum(ones) + 1)

    @functools.cached_property
    def _normalised_adjacency(self) -> Array:
        # Zeros and ones are exact in bfloat16, whatever precision other products have.
        sender, receiver = (link.one_hot(jnp.bfloat16) for link in (self.sender, self.receiver))
        exact: dict[str, Any] = {'precision': 'default', 'preferred_element_type': jnp.float32}
        edges = jnp.einsum('tre,tse->trs', receiver, sender, **exact)
        row, column = (lax.broadcasted_iota(jnp.int32, edges.shape, axis) for axis in (1, 2))
        adjacency = edges + (row == column)
        degrees = adjacency.sum(axis=1, keepdims=True) * adjacency.sum(axis=2, keepdims=True)
        return adjacency * lax.rsqrt(degrees)


def _per_tile(product: str, matrices: Array, values: Array) -> Array:
    if len(matrices) == 1:  # as inside a kernel, which has no general batched product
        return jnp.einsum(product, matrices[0], values)
    width = values.shape[-1]
    tiled = values.reshape(len(matrices), -1, width)
    return jax.vmap(functools.partial(jnp.einsum, product))(matrices, tiled).reshape(-1, width)
