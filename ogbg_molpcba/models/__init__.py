"""Each model twice, fused and reference, on one parameter tree."""

import functools
from typing import Any, NamedTuple

import jax
import jraph
import numpy as np
from jax import Array
from ml_collections import ConfigDict, FrozenConfigDict

from ogbg_molpcba.models import fused, reference
from ogbg_molpcba.models.layers import Layers, Params
from ogbg_molpcba.models.topology import Topology

_SHARED_KEYS = (
    'model',
    'latent_size',
    'message_passing_steps',
    'num_mlp_layers',
    'activation',
    'skip_connections',
    'layer_norm',
    'add_virtual_node',
    'add_undirected_edges',
    'add_self_loops',
)


class _Model(NamedTuple):
    reference: Any
    fused: Any
    head: str  # the last layer, the only one that depends on the tasks
    keys: tuple[str, ...] = ()


_MODELS = {
    'GraphConvNet': _Model(reference.GraphConvNet, fused.graph_conv_net, 'Dense_1'),
    'GraphNet': _Model(reference.GraphNet, fused.graph_net, 'Dense_3', ('use_edge_model',)),
}


def head_name(config: ConfigDict) -> str:
    return _MODELS[config.model].head


def architecture_keys(config: ConfigDict) -> tuple[str, ...]:
    """The config keys that say what function a set of parameters computes."""
    return _SHARED_KEYS + _MODELS[config.model].keys


def output_widths(config: ConfigDict, params: Params) -> dict[str, int]:
    embedding_width, num_tasks = params['params'][head_name(config)]['kernel'].shape
    return {'logits': num_tasks, 'embeddings': embedding_width}


def init_params(config: ConfigDict, key: Array) -> Params:
    """Returns {'params': ...}, as Flax does. The values do not depend on `config.fused`."""
    one_atom = jraph.GraphsTuple(
        nodes=np.zeros((2, 9), np.float32),
        edges=np.zeros((1, 3), np.float32),
        senders=np.zeros(1, np.int32),
        receivers=np.zeros(1, np.int32),
        globals=None,
        n_node=np.array([1, 1]),
        n_edge=np.array([1, 0]),
    )
    return (
        _MODELS[config.model]
        .reference(FrozenConfigDict(config), training=False)
        .init(key, one_atom)
    )


def param_shapes(config: ConfigDict) -> Params:
    return jax.eval_shape(lambda: init_params(config, jax.random.key(0)))


def forward(
    config: ConfigDict,
    params: Params,
    tiles: jraph.GraphsTuple,
    key: Array | None = None,
    *,
    dense: bool = False,
    interpret: bool = False,
) -> tuple[Array, Array]:
    """Returns logits and embeddings, each [tiles, slots, ...]. A key switches dropout on.

    `dense` and `interpret` are for the fused models: see `Topology`, and `kernels`.
    """
    model = _MODELS[config.model]
    nodes, edges = (
        x.astype(np.float32).reshape(-1, x.shape[-1]) for x in (tiles.nodes, tiles.edges)
    )
    precision = None if config.matmul_precision == 'default' else config.matmul_precision
    with jax.default_matmul_precision(precision or jax.config.jax_default_matmul_precision):
        if config.fused:
            layers = Layers(config, key, interpret)
            outputs = model.fused(params['params'], nodes, edges, Topology(tiles, dense), layers)
        else:
            graph = jax.tree.map(functools.partial(jax.lax.squeeze, dimensions=[0]), tiles)
            outputs = model.reference(FrozenConfigDict(config), training=key is not None).apply(
                params,
                graph._replace(nodes=nodes, edges=edges),
                rngs=None if key is None else {'dropout': key},
            )
    return jax.tree.map(lambda x: x.reshape(*tiles.n_node.shape, -1), outputs)
