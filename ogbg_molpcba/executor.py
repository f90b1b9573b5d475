"""Runs a model over a mesh of devices: the tiles of a batch are shared among them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import jraph
import numpy as np
from jax import Array, lax
from jax.experimental import multihost_utils
from ml_collections import ConfigDict

from ogbg_molpcba import models
from ogbg_molpcba.batching.batcher import Batcher
from ogbg_molpcba.batching.graphs import Wiring
from ogbg_molpcba.batching.order import ahead
from ogbg_molpcba.data.molecules import Molecules
from ogbg_molpcba.models.layers import Params

AXIS = 'tiles'
# On a CPU a tile's activations should stay in cache. Elsewhere its products should be small.
_TILE_NODES = {'cpu': 640, 'tpu': 230, 'gpu': 210}

# At these sizes cuBLAS is about as fast as XLA's own products, and needs no long search.
_GPU_OPTIONS = {'xla_gpu_enable_triton_gemm': False}


class Executor:
    def __init__(self, config: ConfigDict, devices: Sequence[Any] | None = None) -> None:
        devices = devices or jax.devices()
        self.config = config
        self.platform = devices[0].platform
        self.mesh = jax.sharding.Mesh(np.array(devices), (AXIS,))
        self.sharded = jax.NamedSharding(self.mesh, jax.P(AXIS))
        self.replicated = jax.NamedSharding(self.mesh, jax.P())
        self.forward = functools.partial(models.forward, config, platform=self.platform)
        self._loops = config.fused and self.platform == 'cpu'
        self.eval_step = self.jit(
            self.on_each_device(self._apply, (jax.P(), jax.P(AXIS)), jax.P(AXIS))
        )

    def batcher(
        self, molecules: Molecules | None = None, indices: np.ndarray | slice = slice(None)
    ) -> Batcher:
        """A batcher with shapes fitted to these molecules, or one for any molecules."""
        wiring = Wiring.of(self.config)
        sizes = None
        if molecules is not None:
            sizes = wiring.sizes(molecules.num_atoms[indices], molecules.num_bonds[indices])
        tile_nodes = _TILE_NODES[self.platform] if self.config.fused else None
        return Batcher(wiring, self.config.batch_size, self.mesh.size, tile_nodes, sizes)

    def shard(self, tree: Any) -> Any:
        return _place(tree, self.sharded)

    def replicate(self, tree: Any) -> Any:
        return _place(tree, self.replicated)

    def jit(self, function: Callable[..., Any], **options: Any) -> Any:
        tuned = self.config.fused and self.platform == 'gpu'
        return jax.jit(function, compiler_options=_GPU_OPTIONS if tuned else None, **options)

    def on_each_device(self, function: Callable[..., Any], inputs: Any, outputs: Any) -> Any:
        # Unchecked, so that gradients stay on their device until one explicit sum at the end.
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )

    def sum_over_tiles(self, function: Callable[[Any], Any], tiles: Any) -> Any:
        """Adds up `function` of a device's tiles: one by one on a CPU, else all in one call."""
        if not self._loops:
            return function(tiles)
        tiles = _one_by_one(tiles)
        shapes = jax.eval_shape(function := jax.jit(function), jax.tree.map(lambda x: x[0], tiles))
        zeros = jax.tree.map(jnp.zeros_like, shapes)

        def add(total: Any, tile: Any) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, total, function(tile)), None

        return lax.scan(add, zeros, tiles)[0]

    def apply(
        self, params: Params, molecules: Molecules, batcher: Batcher, embeddings: bool = False
    ) -> dict[str, np.ndarray]:
        """The 'logits', and on request the 'embeddings', of each molecule: once each, in order."""
        names = ('logits', 'embeddings') if embeddings else ('logits',)
        widths = models.output_widths(self.config, params)
        results = {name: np.empty((len(molecules), widths[name]), np.float32) for name in names}
        # Files are often sorted by size, so batches take molecules from all over.
        order = np.random.default_rng(0).permutation(len(molecules))

        def prepare(start: int) -> tuple[np.ndarray, Any]:
            batch = batcher.batch(molecules, order[start : start + batcher.batch_size])
            return batch.molecule, self.shard(batch.graphs)

        def collect(index: np.ndarray, outputs: tuple[Array, Array]) -> None:
            for name, values in zip(names, outputs, strict=False):
                if not values.is_fully_addressable:
                    values = multihost_utils.process_allgather(values, tiled=True)
                results[name][index[index >= 0]] = np.asarray(values)[index >= 0]

        running = []  # the device works on one batch while the host collects the one before
        for index, graphs in ahead(prepare, range(0, len(order), batcher.batch_size)):
            running.append((index, self.eval_step(params, graphs)))
            if len(running) > 1:
                collect(*running.pop(0))
        if running:
            collect(*running.pop())
        return results

    def _apply(self, params: Params, tiles: jraph.GraphsTuple) -> tuple[Array, Array]:
        if not self._loops:
            return self.forward(params, tiles)
        outputs = lax.map(functools.partial(self.forward, params), _one_by_one(tiles))
        return jax.tree.map(lambda x: x[:, 0], outputs)


def _one_by_one(tiles: Any) -> Any:
    return jax.tree.map(lambda x: x[:, None], tiles)


def _place(tree: Any, sharding: jax.NamedSharding) -> Any:
    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)
    # Every process holds the same arrays, and hands its own devices their parts.
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(np.shape(x), sharding, np.asarray(x).__getitem__),
        tree,
    )
