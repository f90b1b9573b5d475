"""Each model twice, fused and reference, on one parameter tree."""

import functools

import jax
import jraph
import numpy as np
from jax import Array
from ml_collections import ConfigDict, FrozenConfigDict

from ogbg_molpcba.models import fused, reference
from ogbg_molpcba.models.layers import Layers, Params
from ogbg_molpcba.models.topology import Topology

_MODELS = {
    'GraphConvNet': (reference.GraphConvNet, fused.graph_conv_net),
    'GraphNet': (reference.GraphNet, fused.graph_net),
}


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
    return _MODELS[config.model][0](FrozenConfigDict(config), training=False).init(key, one_atom)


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
    module, function = _MODELS[config.model]
    nodes, edges = (x.astype(np.float32).reshape(-1, x.shape[-1]) for x in (tiles.nodes, tiles.edges))
    precision = None if config.matmul_precision == 'default' else config.matmul_precision
    with jax.default_matmul_precision(precision or jax.config.jax_default_matmul_precision):
        if config.fused:
            layers = Layers(config, key, interpret)
            outputs = function(params['params'], nodes, edges, Topology(tiles, dense), layers)
        else:
            graph = jax.tree.map(functools.partial(jax.lax.squeeze, dimensions=[0]), tiles)
            outputs = module(FrozenConfigDict(config), training=key is not None).apply(
                params,
                graph._replace(nodes=nodes, edges=edges),
                rngs=None if key is None else {'dropout': key},
            )
    return jax.tree.map(lambda x: x.reshape(*tiles.n_node.shape, -1), outputs)
