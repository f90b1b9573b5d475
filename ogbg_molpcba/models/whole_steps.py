"""On a TPU, makes each message-passing step one kernel, from the same model code."""

from typing import Any

import jax
import jax.numpy as jnp

from kernels import tiles
from kernels.dropout import seed_from_key
from ogbg_molpcba import config as configuration
from ogbg_molpcba.models.layers import Layers, Params, Step, matmul_precision
from ogbg_molpcba.models.topology import DenseLink, Topology

_LANES = 128


class WholeStepLayers(Layers):
    def step(self, step: Step, params: Params, state: Any, topology: Topology, *fixed: Any) -> Any:
        if self.config.latent_size % _LANES or not self._fits_on_chip(params, topology):
            return super().step(step, params, state, topology, *fixed)
        links = topology.sender, topology.receiver, topology.graph
        num_tiles = len(topology.graph.targets)
        # Each Dense layer of a step is followed by dropout.
        uses = sum(path[-1].key == 'kernel' for path, _ in jax.tree.leaves_with_path(params))
        keys = (
            [next(self.keys) for _ in range(uses)]
            if self.keys and self.config.dropout_rate
            else None
        )
        in_float32 = configuration.changed(self.config, dtype='float32')

        def of_one_tile(operations: Any, params: Params, state: Any, inputs: Any) -> Any:
            targets, fixed = inputs
            tile = Topology(*map(DenseLink, targets, (link.num_targets for link in links)))
            layers = Layers(in_float32, operations, None if keys is None else range(len(keys)))
            with matmul_precision(self.config):  # the backward kernel is traced later, elsewhere
                return step(params, state, tile, layers, *fixed)

        state, fixed = jax.tree.map(lambda x: x.reshape(num_tiles, -1, x.shape[-1]), (state, fixed))
        state = tiles.over_tiles(
            step.__name__.strip('_'),
            of_one_tile,
            params,
            state,
            fixed=([link.targets[:, None] for link in links], fixed),
            seeds=None if keys is None else jnp.stack([*map(seed_from_key, keys)]),
            interpret=self.backend['interpret'],
        )
        return jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), state)

    def _fits_on_chip(self, params: Params, topology: Topology) -> bool:
        """A generous estimate for the backward kernel. A tile with a giant molecule may not fit."""
        nodes, edges = topology.sender.num_targets, topology.sender.targets.shape[1]
        activations = (
            (nodes + edges) * self.config.latent_size * (12 + 6 * self.config.num_mlp_layers)
        )
        weights = 4 * sum(x.size for x in jax.tree.leaves(params))
        needed = 4 * (activations + weights + 6 * nodes * edges)
        return needed <= tiles.vmem_bytes(self.backend['interpret']) * 5 // 8
