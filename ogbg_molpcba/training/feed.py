"""The batches of a training run, on its devices."""

from collections.abc import Iterable, Iterator

import jax
import numpy as np

from ogbg_molpcba.batching.graphs import Batch, Source, build_batch
from ogbg_molpcba.batching.order import Shuffle, ahead
from ogbg_molpcba.data.molecules import Dataset
from ogbg_molpcba.executor import AXIS, Executor

# A GPU takes a step in less time than the host needs to build a batch and send it.
BUILDING_PLATFORMS = ('gpu',)
_MAX_DEVICE_BYTES = 2**31


class Feed:
    """A GPU holds the data set and builds its own batches; the host only picks the molecules."""

    def __init__(self, executor: Executor, dataset: Dataset, labels: np.ndarray) -> None:
        train, config = dataset.splits['train'], executor.config
        self.shuffle = Shuffle(train, config.batch_size, config.seed)
        self.batcher = executor.batcher(dataset.molecules, train)
        self._executor = executor
        self._molecules = dataset.molecules
        self._source = Source.of(dataset.molecules, labels)
        size = sum(x.nbytes for x in jax.tree.leaves(self._source))
        self._on_device = executor.platform in BUILDING_PLATFORMS and size <= _MAX_DEVICE_BYTES
        if self._on_device:
            self._source = executor.replicate(self._source)
        self._build_on_device = jax.jit(self._build_own_tiles, static_argnums=2)

    def batch(self, step: int) -> Batch:
        molecule, shape = self.batcher.arrange(self._molecules, self.shuffle.at(step))
        if not self._on_device:
            batch = build_batch(self._source, molecule, self.batcher.wiring, shape)
            return self._executor.shard(batch)
        if jax.process_count() > 1:
            molecule = self._executor.shard(molecule)
        return self._build_on_device(self._source, molecule, shape)

    def batches(self, steps: Iterable[int]) -> Iterator[Batch]:
        return ahead(self.batch, steps)

    def _build_own_tiles(
        self, source: Source, molecule: jax.Array, shape: tuple[int, int]
    ) -> Batch:
        def build(source: Source, molecule: jax.Array) -> Batch:
            return build_batch(source, molecule, self.batcher.wiring, shape)

        tiled = jax.P(AXIS)
        return self._executor.on_each_device(build, (jax.P(), tiled), tiled)(source, molecule)
