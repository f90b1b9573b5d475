"""The yardstick: the Flax example's models, from stock Linen modules and jraph layers.

These modules also define the parameter tree that the fused models read. Never tune them.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import jraph
from flax import linen as nn
from jax import Array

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
    def dense(self, width: int | None = None) -> nn.Dense:
        return nn.Dense(width or self.config.latent_size, dtype=self.config.dtype)

    @nn.nowrap
    def activated_dense(self, x: Array, width: int) -> Array:
        if self.config.activation == 'fast_gelu_mul':
            x, gate = jnp.split(self.dense(2 * width)(x), 2, axis=-1)
            x = nn.gelu(x) * gate
        else:
            x = _ACTIVATIONS[self.config.activation](self.dense(width)(x))
        return nn.Dropout(self.config.dropout_rate, deterministic=not self.training)(x)

    @nn.nowrap
    def finish_step(self, new: Array, old: Array) -> Array:
        if self.config.skip_connections:
            new = new + old
        return nn.LayerNorm(dtype=self.config.dtype)(new) if self.config.layer_norm else new

    @nn.nowrap
    def read_out(self, embeddings: Array) -> tuple[Array, Array]:
        # In float32 whatever the dtype: half-precision logits would tie when ranked.
        embeddings = embeddings.astype(jnp.float32)
        return nn.Dense(self.config.num_classes)(embeddings), embeddings


class MLP(_Configured):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        for _ in range(self.config.num_mlp_layers):
            x = self.activated_dense(x, self.config.latent_size)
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


def _graph_of_node(graph: jraph.GraphsTuple) -> Array:
    slots = jnp.arange(len(graph.n_node))
    return jnp.repeat(slots, graph.n_node, total_repeat_length=len(graph.nodes))
