"""The yardstick: every model from stock Linen modules and jraph layers.

GraphConvNet and GraphNet compute what the Flax example computes, the way it computes it.
These modules also define the parameter tree that the fused models read. Never tune them.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import jraph
import numpy as np
from flax import linen as nn
from jax import Array

from ogbg_molpcba.data.molecules import ATOM_CATEGORIES, BOND_CATEGORIES

# BondNet's: they bring walks, and the sum over a typical molecule, near to 1.
WALK_SCALE = 4.0
SUM_SCALE = 0.05

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    'relu': nn.relu,
    'squared_relu': lambda x: jnp.square(nn.relu(x)),
    'tanh': nn.tanh,
    'gelu': nn.gelu,
    'silu': nn.silu,
}


class _Configured(nn.Module):
    config: Any  # a FrozenConfigDict
    training: bool

    @nn.nowrap
    def dense(self, width: int | None = None, **options: Any) -> nn.Dense:
        return nn.Dense(width or self.config.latent_size, dtype=self.config.dtype, **options)

    @nn.nowrap
    def activated_dense(self, x: Array, width: int, dropout_rate: float, **options: Any) -> Array:
        if self.config.activation == 'fast_gelu_mul':
            x, gate = jnp.split(self.dense(2 * width, **options)(x), 2, axis=-1)
            x = nn.gelu(x) * gate
        else:
            x = _ACTIVATIONS[self.config.activation](self.dense(width, **options)(x))
        return nn.Dropout(dropout_rate, deterministic=not self.training)(x)

    @nn.nowrap
    def finish_step(self, new: Array, old: Array) -> Array:
        if self.config.skip_connections:
            new = new + old
        return nn.LayerNorm(dtype=self.config.dtype)(new) if self.config.layer_norm else new

    @nn.nowrap
    def read_out(self, embeddings: Array, **options: Any) -> tuple[Array, Array]:
        # In float32 whatever the dtype: half-precision logits would tie when ranked.
        embeddings = embeddings.astype(jnp.float32)
        return nn.Dense(self.config.num_classes, **options)(embeddings), embeddings


class MLP(_Configured):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        for _ in range(self.config.num_mlp_layers):
            x = self.activated_dense(x, self.config.latent_size, self.config.dropout_rate)
        return x


class GraphConvNet(_Configured):
    @nn.compact
    def __call__(self, graph: jraph.GraphsTuple) -> tuple[Array, Array]:
        nodes = self.dense()(graph.nodes)
        for _ in range(self.config.message_passing_steps):
            convolve = jraph.GraphConvolution(MLP(self.config, self.training), add_self_edges=True)
            # jraph's degrees are float32, and so is what it scales by them.
            new = convolve(graph._replace(nodes=nodes)).nodes.astype(nodes.dtype)
            nodes = self.finish_step(new, nodes)
        pooled = jraph.segment_mean(
            nodes.astype(jnp.float32), _graph_of_node(graph), len(graph.n_node)
        )
        return self.read_out(pooled)


class GraphNet(_Configured):
    @nn.compact
    def __call__(self, graph: jraph.GraphsTuple) -> tuple[Array, Array]:
        def update() -> Any:
            return jraph.concatenated_args(MLP(self.config, self.training))

        graph = graph._replace(
            nodes=self.dense()(graph.nodes),
            edges=self.dense()(graph.edges),
            globals=self.dense()(jnp.ones((len(graph.n_node), 1))),
        )
        for _ in range(self.config.message_passing_steps):
            edge_update = update() if self.config.use_edge_model else None
            new = jraph.GraphNetwork(edge_update, update(), update())(graph)
            graph = graph._replace(
                nodes=self.finish_step(new.nodes, graph.nodes),
                edges=self.finish_step(new.edges, graph.edges),
                # The padding graph sums all padding, step after step, and could overflow.
                globals=self.finish_step(new.globals, graph.globals).at[-1].set(0),
            )
        return self.read_out(graph.globals)


class BondNet(_Configured):
    @nn.compact
    def __call__(self, graph: jraph.GraphsTuple) -> tuple[Array, Array]:
        config = self.config
        atoms, walks = jnp.split(graph.nodes, [len(ATOM_CATEGORIES)], axis=1)
        nodes = self.look_up(atoms, ATOM_CATEGORIES, 'atoms')
        nodes += self.dense(use_bias=False, name='walks')(walks * WALK_SCALE)
        nodes = nn.LayerNorm(dtype=config.dtype, name='atom_norm')(nodes)
        for step in range(config.message_passing_steps):
            bonds = self.look_up(graph.edges, BOND_CATEGORIES, f'bonds_{step}')
            messages = nn.relu(nodes[graph.senders] + bonds)
            received = jraph.segment_sum(messages, graph.receivers, len(nodes))
            new = MLP(config, self.training)(jnp.concatenate([received, nodes], axis=1))
            nodes = self.finish_step(new, nodes)
        by_graph = _graph_of_node(graph), len(graph.n_node)
        largest = jnp.where(graph.n_node[:, None] > 0, jraph.segment_max(nodes, *by_graph), 0)
        pooled = jnp.concatenate([jraph.segment_sum(nodes, *by_graph) * SUM_SCALE, largest], axis=1)
        pooled = nn.LayerNorm(dtype=config.dtype, name='pool_norm')(pooled)
        hidden = self.activated_dense(
            pooled, config.head_size, config.head_dropout_rate, name='hidden'
        )
        small = nn.initializers.variance_scaling(0.1, 'fan_in', 'normal')
        return self.read_out(hidden, kernel_init=small, name='head')

    @nn.nowrap
    def look_up(self, features: Array, categories: tuple[int, ...], name: str) -> Array:
        """The sum of an embedding for each feature, all kept in one table."""
        table = nn.Embed(
            sum(categories),
            self.config.latent_size,
            dtype=self.config.dtype,
            embedding_init=nn.initializers.normal(0.3),
            name=name,
        )
        return table(features.astype(int) + np.cumsum([0, *categories[:-1]])).sum(axis=1)


def _graph_of_node(graph: jraph.GraphsTuple) -> Array:
    slots = jnp.arange(len(graph.n_node))
    return jnp.repeat(slots, graph.n_node, total_repeat_length=len(graph.nodes))
