"""The functions of `reference.py`, from the same parameters, computed as fast as we can.

Each takes flat node and edge features, and returns the embedding of each graph slot.
"""

import functools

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
    nodes, nodes_times = layers.embed(params['Dense_0'], nodes)
    for step in range(layers.config.message_passing_steps):
        new = topology.convolve(layers.mlp(params[f'MLP_{step}'], nodes_times))
        nodes = layers.finish_step(params.get(f'LayerNorm_{step}'), new, nodes)
        nodes_times = layers.times(nodes)
    return topology.mean_over_graph(nodes)


def graph_net(
    params: Params, nodes: Array, edges: Array, topology: Topology, layers: Layers
) -> Array:
    nodes, nodes_times = layers.embed(params['Dense_0'], nodes)
    edges, edges_times = layers.embed(params['Dense_1'], edges)
    graphs, _ = layers.embed(params['Dense_2'], layers.ones_column(topology.nodes_per_graph))
    mlps = (params[f'MLP_{i}'] for i in range(len(params)))
    for step in range(layers.config.message_passing_steps):
        node_norm, edge_norm, graph_norm = (
            params.get(f'LayerNorm_{3 * step + i}') for i in range(3)
        )

        # An update multiplies a concatenation by its weights. Each part is multiplied by its own
        # rows of the weights instead, before it is copied out to many nodes or edges.
        from_graph = _then(layers.times(graphs), topology.graph.gather)
        if layers.config.use_edge_model:
            product = functools.partial(
                _edge_product, topology, edges_times, nodes_times, from_graph
            )
            edges, messages = layers.update_and_new(next(mlps), edge_norm, product, edges)
        else:
            edges, messages = layers.finish_step(edge_norm, edges, edges), edges

        sent, received = topology.sender.sum(messages), topology.receiver.sum(messages)
        product = _joined(nodes_times, layers.times(sent), layers.times(received), from_graph)
        nodes, new_nodes = layers.update_and_new(next(mlps), node_norm, product, nodes)

        # Every edge has one receiver, so a graph's edges are summed already, node by node.
        totals = [topology.graph.sum(new_nodes), topology.graph.sum(received), graphs]
        product = layers.times(layers.concatenate(totals))
        graphs = layers.update(next(mlps), graph_norm, product, graphs)
        nodes_times, edges_times = layers.times(nodes), layers.times(edges)
    return graphs


def bond_net(
    params: Params, nodes: Array, edges: Array, topology: Topology, layers: Layers
) -> Array:
    atoms, walks = nodes[:, : len(ATOM_CATEGORIES)], nodes[:, len(ATOM_CATEGORIES) :]
    look_up_bonds = layers.look_up(edges, BOND_CATEGORIES)
    nodes = layers.layer_norm(
        params['atom_norm'],
        layers.look_up(atoms, ATOM_CATEGORIES)(params['atoms']['embedding']),
        layers.times(walks * WALK_SCALE)(params['walks']['kernel']),
    )
    for step in range(layers.config.message_passing_steps):
        bonds = look_up_bonds(params[f'bonds_{step}']['embedding'])
        received = topology.receiver.sum(layers.relu(topology.sender.gather(nodes) + bonds))
        product = _joined(layers.times(received), layers.times(nodes))
        nodes = layers.update(
            params[f'MLP_{step}'], params.get(f'LayerNorm_{step}'), product, nodes
        )
    pooled = layers.concatenate([topology.graph.sum(nodes) * SUM_SCALE, topology.graph.max(nodes)])
    product = layers.times(layers.layer_norm(params['pool_norm'], pooled))
    return layers.activated_dense(params['hidden'], product, layers.config.head_dropout_rate)


def _edge_product(
    topology: Topology, edges: Product, nodes: Product, graphs: Product, weights: Array
) -> Array:
    """concat(edge, sender, receiver, graph) @ weights. The graph's part travels with the sender."""
    for_edge, for_sender, for_receiver, for_graph = jnp.split(weights, 4)
    from_sender = topology.sender.gather(nodes(for_sender) + graphs(for_graph))
    return edges(for_edge) + from_sender + topology.receiver.gather(nodes(for_receiver))


def _joined(*parts: Product) -> Product:
    """The product of a concatenation of equally wide parts."""

    def product(weights: Array) -> Array:
        first, *rest = (
            part(w) for part, w in zip(parts, jnp.split(weights, len(parts)), strict=True)
        )
        return sum(rest, first)

    return product


def _then(first: Product, second: Product) -> Product:
    return lambda weights: second(first(weights))
