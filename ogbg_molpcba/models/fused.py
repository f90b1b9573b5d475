"""The functions of `reference.py`, from the same parameters, computed as fast as we can.

Each model takes flat node and edge features, and returns the embedding of each graph slot.
"""

import jax.numpy as jnp
from jax import Array

from ogbg_molpcba.data.molecules import ATOM_CATEGORIES, BOND_CATEGORIES
from ogbg_molpcba.models.layers import Layers, Params, Product
from ogbg_molpcba.models.reference import SUM_SCALE, WALK_SCALE
from ogbg_molpcba.models.topology import Topology


def graph_conv_net(
    params: Params, nodes: Array, edges: Array, topology: Topology, layers: Layers
) -> Array:
    del edges  # this model ignores bond features
    nodes = layers.embed(params['Dense_0'], nodes)
    for step in range(layers.config.message_passing_steps):
        nodes = layers.step(_graph_conv_step, _update_params(params, step, step), nodes, topology)
    return topology.mean_over_graph(nodes)


def _graph_conv_step(params: Params, nodes: Array, topology: Topology, layers: Layers) -> Array:
    new = topology.convolve(layers.mlp(params['mlp'], layers.times(nodes)))
    return layers.finish_step(params['norm'], new, nodes)


def graph_net(
    params: Params, nodes: Array, edges: Array, topology: Topology, layers: Layers
) -> Array:
    ones = layers.ones_column(topology.nodes_per_graph())
    state = [layers.embed(params[f'Dense_{i}'], x) for i, x in enumerate([nodes, edges, ones])]
    has_edge_mlp = layers.config.use_edge_model
    for step in range(layers.config.message_passing_steps):
        # Flax numbers MLPs as edges, nodes, graphs, but LayerNorms as nodes, edges, graphs.
        node_mlp = 3 * step + 1 if has_edge_mlp else 2 * step
        of_step = {
            'edges': _update_params(params, node_mlp - 1 if has_edge_mlp else None, 3 * step + 1),
            'nodes': _update_params(params, node_mlp, 3 * step),
            'graphs': _update_params(params, node_mlp + 1, 3 * step + 2),
        }
        if step == layers.config.message_passing_steps - 1:
            # Only the graphs are read out, so nothing would use these two LayerNorms.
            of_step['edges']['norm'] = of_step['nodes']['norm'] = None
        state = layers.step(_graph_net_step, of_step, state, topology)
    return state[2]


def _graph_net_step(
    params: Params, state: list[Array], topology: Topology, layers: Layers
) -> list[Array]:
    """Each update multiplies a concatenation by its weights. Here each part is multiplied by its
    own rows of the weights instead, before it is copied out to many nodes or edges.
    """
    nodes, edges, graphs = state

    def from_graph(weights: Array) -> Array:
        return topology.graph.gather(layers.times(graphs)(weights))

    def edge_product(weights: Array) -> Array:
        for_edge, for_sender, for_receiver, for_graph = jnp.split(weights, 4)
        of_sender = layers.times(nodes)(for_sender) + from_graph(for_graph)
        return (
            layers.times(edges)(for_edge)
            + topology.sender.gather(of_sender)
            + topology.receiver.gather(layers.times(nodes)(for_receiver))
        )

    if layers.config.use_edge_model:
        next_edges, messages = layers.update_and_new(params['edges'], edge_product, edges)
    else:
        next_edges, messages = layers.finish_step(params['edges']['norm'], edges, edges), edges

    sent, received = topology.sender.sum(messages), topology.receiver.sum(messages)
    product = _joined(*map(layers.times, (nodes, sent, received)), from_graph)
    next_nodes, new_nodes = layers.update_and_new(params['nodes'], product, nodes)

    # Every edge has one receiver, so a graph's edges are summed already, node by node.
    totals = [topology.graph.sum(new_nodes), topology.graph.sum(received), graphs]
    product = layers.times(layers.concatenate(totals))
    return [next_nodes, next_edges, layers.update(params['graphs'], product, graphs)]


def bond_net(
    params: Params, nodes: Array, edges: Array, topology: Topology, layers: Layers
) -> Array:
    atoms, walks = nodes[:, : len(ATOM_CATEGORIES)], nodes[:, len(ATOM_CATEGORIES) :]
    nodes = layers.layer_norm(
        params['atom_norm'],
        layers.times(layers.multi_hot(atoms, ATOM_CATEGORIES))(params['atoms']['embedding']),
        layers.times(walks * WALK_SCALE)(params['walks']['kernel']),
    )
    bonds = layers.multi_hot(edges, BOND_CATEGORIES)
    for step in range(layers.config.message_passing_steps):
        of_step = _update_params(params, step, step) | params[f'bonds_{step}']
        nodes = layers.step(_bond_net_step, of_step, nodes, topology, bonds)
    pooled = layers.concatenate([topology.graph.sum(nodes) * SUM_SCALE, topology.graph.max(nodes)])
    product = layers.times(layers.layer_norm(params['pool_norm'], pooled))
    return layers.activated_dense(params['hidden'], product, layers.config.head_dropout_rate)


def _bond_net_step(
    params: Params, nodes: Array, topology: Topology, layers: Layers, bonds: Array
) -> Array:
    messages = layers.relu(topology.sender.gather(nodes) + layers.times(bonds)(params['embedding']))
    product = _joined(layers.times(topology.receiver.sum(messages)), layers.times(nodes))
    return layers.update(params, product, nodes)


def _update_params(params: Params, mlp: int | None, norm: int) -> Params:
    return {'mlp': params.get(f'MLP_{mlp}'), 'norm': params.get(f'LayerNorm_{norm}')}


def _joined(*parts: Product) -> Product:
    """The product of a concatenation of equally wide parts."""

    def product(weights: Array) -> Array:
        blocks = jnp.split(weights, len(parts))
        first, *rest = (part(block) for part, block in zip(parts, blocks, strict=True))
        return sum(rest, first)

    return product
