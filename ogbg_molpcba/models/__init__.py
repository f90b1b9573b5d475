"""Each model twice, fused and reference, on one parameter tree."""

import functools
from typing import Any, NamedTuple

import jax
import jraph
import numpy as np
from jax import Array
from ml_collections import ConfigDict, FrozenConfigDict

import kernels
from ogbg_molpcba.config import needs_walks
from ogbg_molpcba.data.molecules import ATOM_CATEGORIES, BOND_CATEGORIES
from ogbg_molpcba.data.walks import WALK_STEPS
from ogbg_molpcba.models import fused, reference
from ogbg_molpcba.models.layers import Layers, Params, dropout_keys, matmul_precision
from ogbg_molpcba.models.topology import Topology
from ogbg_molpcba.models.whole_steps import WholeStepLayers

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
    'BondNet': _Model(reference.BondNet, fused.bond_net, 'head', ('head_size',)),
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
        nodes=np.zeros((2, len(ATOM_CATEGORIES) + WALK_STEPS * needs_walks(config)), np.float32),
        edges=np.zeros((1, len(BOND_CATEGORIES)), np.float32),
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
    platform: str = 'cpu',
    operations: Any = kernels,
    interpret: bool = False,
) -> tuple[Array, Array]:
    """Returns logits and embeddings, each [tiles, slots, ...]. A key switches dropout on.

    The fused models choose their tactics by `platform`; `interpret` goes to their `operations`.
    """
    nodes, edges = (
        x.astype(np.float32).reshape(-1, x.shape[-1]) for x in (tiles.nodes, tiles.edges)
    )
    with matmul_precision(config):
        if config.fused:
            whole_steps = platform == 'tpu' and config.implementation in ('auto', 'mosaic_tpu')
            layers = (WholeStepLayers if whole_steps else Layers)(
                config,
                operations,
                dropout_keys(config, key),
                implementation=config.implementation,
                interpret=interpret,
            )
            outputs = fused_outputs(params, nodes, edges, Topology.of(tiles, platform), layers)
        else:
            module = _MODELS[config.model].reference
            graph = jax.tree.map(functools.partial(jax.lax.squeeze, dimensions=[0]), tiles)
            outputs = module(FrozenConfigDict(config), training=key is not None).apply(
                params,
                graph._replace(nodes=nodes, edges=edges),
                rngs=None if key is None else {'dropout': key},
            )
    return jax.tree.map(lambda x: x.reshape(*tiles.n_node.shape, -1), outputs)


def fused_outputs(
    params: Params, nodes: Array, edges: Array, topology: Topology, layers: Layers
) -> tuple[Array, Array]:
    model = _MODELS[layers.config.model]
    embeddings = model.fused(params['params'], nodes, edges, topology, layers).astype(np.float32)
    head = params['params'][model.head]
    return embeddings @ head['kernel'] + head['bias'], embeddings
