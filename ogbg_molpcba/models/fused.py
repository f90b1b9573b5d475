"""The functions of `reference.py`, from the same parameters, computed as fast as we can."""

import functools

import jax.numpy as jnp
from jax import Array

from ogbg_molpcba.models.layers import Layers, Params
from ogbg_molpcba.models.topology import Topology


def graph_conv_net(
    params: Params, nodes: Array, edges: Array, topology: Topology, layers: Layers
) -> tuple[Array, Array]:
    del edges  # this model ignores bond features
    nodes = layers.dense(params['Dense_0'], nodes)
    for step in range(layers.config.message_passing_steps):
        new = topology.convolve(layers.mlp(params[f'MLP_{step}'], layers.times(nodes)))
        nodes = layers.finish_step(params.get(f'LayerNorm_{step}'), new, nodes)
    return _read_out(params['Dense_1'], topology.mean_over_graph(nodes))


def graph_net(
    params: Params, nodes: Array, edges: Array, topology: Topology, layers: Layers
) -> tuple[Array, Array]:
    nodes = layers.dense(params['Dense_0'], nodes)
    edges = layers.dense(params['Dense_1'], edges)
    graphs = layers.dense(params['Dense_2'], jnp.ones_like(topology.nodes_per_graph))
    mlps = (params[f'MLP_{i}'] for i in range(len(params)))
    for step in range(layers.config.message_passing_steps):
        node_norm, edge_norm, graph_norm = (
            params.get(f'LayerNorm_{3 * step + i}') for i in range(3)
        )
        if layers.config.use_edge_model:
            product = functools.partial(_edge_product, topology, edges, nodes, graphs)
            edges, messages = layers.update(next(mlps), edge_norm, product, edges)
        else:
            edges, messages = layers.finish_step(edge_norm, edges, edges), edges

        sent, received = topology.sender.sum(messages), topology.receiver.sum(messages)
        product = functools.partial(_node_product, topology, nodes, sent, received, graphs)
        nodes, new_nodes = layers.update(next(mlps), node_norm, product, nodes)

        # Every edge has one receiver, so a graph's edges are summed already, node by node.
        totals = [topology.graph.sum(new_nodes), topology.graph.sum(received), graphs]
        graph_product = layers.times(jnp.concatenate(totals, axis=1))
        graphs, _ = layers.update(next(mlps), graph_norm, graph_product, graphs)
    return _read_out(params['Dense_3'], graphs)


def _edge_product(
    topology: Topology, edges: Array, nodes: Array, graphs: Array, weights: Array
) -> Array:
    """concat(edge, sender, receiver, graph) @ weights, multiplying before it gathers."""
    for_edge, for_sender, for_receiver, for_graph = jnp.split(weights, 4)
    from_sender = nodes @ for_sender + topology.graph.gather(graphs @ for_graph)
    return (
        edges @ for_edge
        + topology.sender.gather(from_sender)
        + topology.receiver.gather(nodes @ for_receiver)
    )


def _node_product(
    topology: Topology, nodes: Array, sent: Array, received: Array, graphs: Array, weights: Array
) -> Array:
    """concat(node, sent, received, graph) @ weights."""
    for_node, for_sent, for_received, for_graph = jnp.split(weights, 4)
    from_graph = topology.graph.gather(graphs @ for_graph)
    return nodes @ for_node + sent @ for_sent + received @ for_received + from_graph


def _read_out(params: Params, embeddings: Array) -> tuple[Array, Array]:
    embeddings = embeddings.astype(jnp.float32)
    return embeddings @ params['kernel'] + params['bias'], embeddings
