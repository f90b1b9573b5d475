"""One side of the benchmark: a model set up as `train` sets it up."""

import itertools
import time
from typing import Any

import jax
import numpy as np

from kernels.benchmark.trace import busy_seconds, device_spans
from ogbg_molpcba.data.molecules import Dataset
from ogbg_molpcba.executor import Executor
from ogbg_molpcba.models.layers import Params
from ogbg_molpcba.tasks import Tasks
from ogbg_molpcba.training.feed import Feed
from ogbg_molpcba.training.optimizer import make_optimizer
from ogbg_molpcba.training.step import TrainState, make_train_step

_EVAL_BATCHES = 8
_BUILT_BATCHES = 100
_TRACED_STEPS = 20


class Side:
    """Its steps are end to end: each takes a batch from the same feed that training uses."""

    def __init__(self, executor: Executor, dataset: Dataset, params: Params, steps: int) -> None:
        self.executor, config = executor, executor.config
        labels = Tasks.of(dataset).standardise(dataset.labels)
        self.feed = feed = Feed(executor, dataset, labels)
        self.figures = _batching_figures(feed, dataset, labels) | {
            'num_devices': executor.mesh.size
        }

        optimizer = make_optimizer(config, config.num_train_steps)
        self.params = executor.replicate(params)
        self._state = executor.replicate(jax.device_get(TrainState(params, optimizer.init(params))))
        self._key = executor.replicate(np.asarray(jax.random.PRNGKey(0)))
        self._step = make_train_step(executor, optimizer, dataset.regression)
        start = time.perf_counter()
        compiled = self._step.lower(self._state, feed.batch(1), self._key).compile()
        self.figures['compile_seconds'] = time.perf_counter() - start
        memory = compiled.memory_analysis().temp_size_in_bytes
        self.figures['temporary_bytes'] = memory * executor.mesh.size

        timed = range(1, steps + 1)
        shapes = {feed.batcher.arrange(dataset.molecules, feed.shuffle.at(i))[1]: i for i in timed}
        self._batches = feed.batches(itertools.chain(shapes.values(), itertools.cycle(timed)))
        for _ in shapes:
            self.train_step()  # compiles every shape that will be timed

        chosen = np.concatenate([feed.shuffle.at(i + 1) for i in range(_EVAL_BATCHES)])
        self.evaluated = dataset.molecules.take(chosen)
        self._eval_batcher = executor.batcher(self.evaluated)

    def train_step(self) -> Any:
        self._state, loss = self._step(self._state, next(self._batches), self._key)
        return loss.block_until_ready() if self.executor.platform == 'cpu' else loss

    def evaluate(self) -> Any:
        return self.executor.apply(self.params, self.evaluated, self._eval_batcher)

    def gpu_seconds(self) -> float:
        """How long the GPU works on each step, by the profiler."""
        spans = device_spans(lambda: [self.train_step() for _ in range(_TRACED_STEPS)])
        return busy_seconds(spans) / _TRACED_STEPS


def _batching_figures(feed: Feed, dataset: Dataset, labels: np.ndarray) -> dict[str, float]:
    start = time.perf_counter()
    graphs = [
        feed.batcher.batch(dataset.molecules, feed.shuffle.at(step + 1), labels).graphs
        for step in range(_BUILT_BATCHES)
    ]
    seconds = time.perf_counter() - start
    nodes, edges = np.array([x.n_node for x in graphs]), np.array([x.n_edge for x in graphs])
    return {
        'batching_molecules_per_second': _BUILT_BATCHES * feed.batcher.batch_size / seconds,
        'node_padding': float(nodes[..., -1].sum() / nodes.sum()),
        'edge_padding': float(edges[..., -1].sum() / edges.sum()),
    }
