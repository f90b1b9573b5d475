"""Times the fused model against the reference, in turn, on the same batches."""

import functools
import itertools
import logging
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict
from tabulate import tabulate

from kernels.benchmark.timing import interleaved
from ogbg_molpcba import config as configuration
from ogbg_molpcba import devices, self_check
from ogbg_molpcba.batching.order import Shuffle
from ogbg_molpcba.data.molecules import Dataset
from ogbg_molpcba.data.sources import load_dataset
from ogbg_molpcba.errors import UserError
from ogbg_molpcba.executor import Executor
from ogbg_molpcba.files import write_json
from ogbg_molpcba.models.layers import Params, matmul_precision
from ogbg_molpcba.tasks import Tasks
from ogbg_molpcba.training.initial import initial_params
from ogbg_molpcba.training.optimizer import make_optimizer
from ogbg_molpcba.training.step import TrainState, gradient, make_train_step

_EVAL_BATCHES = 4
_BUILT_BATCHES = 100
_PRODUCT_ROWS, _PRODUCT_REPEATS = {'cpu': 512, 'gpu': 32_768, 'tpu': 32_768}, 200
_ROWS = {  # key: title, unit, whether more is better
    'step_seconds': ('Train step, median (ms)', 1e-3, False),
    'step_seconds_min': ('  fastest', 1e-3, False),
    'step_seconds_max': ('  slowest', 1e-3, False),
    'molecules_per_second': ('Training, molecules/s', 1, True),
    'eval_molecules_per_second': ('Evaluation, molecules/s', 1, True),
    'temporary_bytes': ('Temporary memory, all devices (MB)', 1e6, False),
    'compile_seconds': ('Compiling one shape (s)', 1, False),
    'batching_molecules_per_second': ('Building batches, molecules/s', 1, None),
    'node_padding': ('Node padding (%)', 0.01, None),
    'edge_padding': ('Edge padding (%)', 0.01, None),
    'num_devices': ('Devices', 1, None),
}
_log = logging.getLogger(__name__)


class _Side:
    """The fused or the reference run, set up as `train` sets it up."""

    def __init__(self, config: ConfigDict, dataset: Dataset, params: Params, steps: int) -> None:
        alone = (
            not (config.fused or devices.user_set_cpu_devices()) and jax.default_backend() == 'cpu'
        )
        self.executor = executor = Executor(config, jax.devices()[:1] if alone else None)
        train, tasks = dataset.splits['train'], Tasks.of(dataset)
        batcher = executor.batcher(dataset.molecules, train)
        shuffle = Shuffle(train, config.batch_size, config.seed)
        labels = tasks.standardise(dataset.labels)

        start = time.perf_counter()
        batches = [
            batcher.batch(dataset.molecules, shuffle.at(step + 1), labels)
            for step in range(max(steps, _BUILT_BATCHES))
        ]
        speed = len(batches) * config.batch_size / (time.perf_counter() - start)
        self.figures = {
            'num_devices': executor.mesh.size,
            'batching_molecules_per_second': speed,
            'node_padding': _padding([batch.graphs.n_node for batch in batches]),
            'edge_padding': _padding([batch.graphs.n_edge for batch in batches]),
        }

        optimizer = make_optimizer(config, config.num_train_steps)
        self.params = executor.replicate(params)
        self._state = executor.replicate(jax.device_get(TrainState(params, optimizer.init(params))))
        self._key = executor.replicate(np.asarray(jax.random.PRNGKey(0)))
        self._step = make_train_step(executor, optimizer, tasks.regression)
        self.batches = [executor.shard(batch) for batch in batches[:steps]]
        start = time.perf_counter()
        compiled = self._step.lower(self._state, self.batches[0], self._key).compile()
        self.figures['compile_seconds'] = time.perf_counter() - start
        memory = compiled.memory_analysis().temp_size_in_bytes
        self.figures['temporary_bytes'] = memory * executor.mesh.size

        for batch in {
            x.graphs.senders.shape + x.graphs.nodes.shape: x for x in self.batches
        }.values():
            self._take_step(batch)  # compiles every shape that will be timed
        self._cycle = itertools.cycle(self.batches)
        self._held_out = dataset.molecules.take(train[: _EVAL_BATCHES * config.batch_size])
        self._eval_batcher = executor.batcher(self._held_out)
        self.num_evaluated = len(self._held_out)

    def train_step(self) -> Any:
        return self._take_step(next(self._cycle))

    def evaluate(self) -> Any:
        return self.executor.apply(self.params, self._held_out, self._eval_batcher)

    def _take_step(self, batch: Any) -> Any:
        self._state, loss = self._step(self._state, batch, self._key)
        return loss.block_until_ready() if self.executor.platform == 'cpu' else loss


def benchmark(config: ConfigDict, steps: int, output: Path | None) -> str:
    config = configuration.changed(config, fused=True)
    devices.announce(config)
    dataset = load_dataset(config)
    config.num_classes = len(dataset.task_names)
    params = jax.device_get(initial_params(config, dataset))
    _log.info('Compiling both sides, then timing %d steps of each.', steps)
    sides = {
        name: _Side(configuration.changed(config, fused=name == 'fused'), dataset, params, steps)
        for name in ('fused', 'reference')
    }
    fused = sides['fused']
    product, product_flops = _matrix_product(fused.executor)
    step_times = interleaved(
        {k: x.train_step for k, x in sides.items()} | {'product': product}, steps
    )
    eval_times = interleaved({k: x.evaluate for k, x in sides.items()}, max(steps // 3, 1))
    for name, side in sides.items():
        median = statistics.median(step_times[name])
        side.figures |= {
            'step_seconds': median,
            'step_seconds_min': min(step_times[name]),
            'step_seconds_max': max(step_times[name]),
            'molecules_per_second': config.batch_size / median,
            'eval_molecules_per_second': side.num_evaluated / statistics.median(eval_times[name]),
        }

    rate = product_flops / statistics.median(step_times['product'])
    floor = _product_flops(fused, dataset) * (1 - fused.figures['node_padding']) / rate
    first = dataset.splits['train'][: config.batch_size]
    labels = Tasks.of(dataset).standardise(dataset.labels[first])
    differences = self_check.differences(
        fused.executor,
        sides['reference'].executor,
        params,
        dataset.molecules.take(first),
        labels,
        dataset.regression,
    )
    report = {
        'device': jax.devices()[0].device_kind,
        'jax': jax.__version__,
        'backend': devices.backend_name(config),
        'config': config.to_dict(),
        **{name: side.figures for name, side in sides.items()},
        'speedup': sides['reference'].figures['step_seconds'] / fused.figures['step_seconds'],
        'matrix_product_flops_per_second': rate,
        'floor_seconds': floor,
        'logit_difference': differences['logits'],
        'gradient_difference': max(x for name, x in differences.items() if name != 'logits'),
    }
    if output:
        write_json(output, report)
    if problem := self_check.disagreement(differences, config.dtype):
        raise UserError(f'{_format(report)}\nThe two sides differ ({problem}).')
    return _format(report)


def _padding(counts: list[np.ndarray]) -> float:
    return float(sum(x[:, -1].sum() for x in counts) / sum(x.sum() for x in counts))


def _matrix_product(executor: Executor) -> tuple[Callable[[], Any], int]:
    """A chain of products of the model's width on every device, and its operation count."""
    config = executor.config
    rows, width = _PRODUCT_ROWS[executor.platform] * executor.mesh.size, config.latent_size
    generator = np.random.default_rng(0)
    x = executor.shard(generator.normal(size=(rows, width)).astype(jnp.dtype(config.dtype)))
    rotation = np.linalg.qr(generator.normal(size=(width, width)))[0].astype(x.dtype)

    def chain(x: jax.Array) -> jax.Array:
        with matmul_precision(config):
            return jax.lax.fori_loop(0, _PRODUCT_REPEATS, lambda _, x: x @ rotation, x)

    function = jax.jit(executor.on_each_device(chain, executor.sharded.spec, executor.sharded.spec))
    return lambda: function(x), 2 * rows * width**2 * _PRODUCT_REPEATS


def _product_flops(side: _Side, dataset: Dataset) -> float:
    """The operations in the matrix products of a fused step, on all devices."""

    def count(jaxpr: Any) -> int:
        total = 0
        for equation in jaxpr.eqns:
            if equation.primitive.name == 'dot_general':
                contracted = equation.params['dimension_numbers'][0][0]
                depth = np.prod([equation.invars[0].aval.shape[axis] for axis in contracted])
                total += 2 * int(depth) * equation.outvars[0].aval.size
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                total += equation.params.get('length', 1) * count(inner)
        return total

    trace = jax.make_jaxpr(functools.partial(gradient, side.executor, dataset.regression))
    return count(trace(side.params, side.batches[0]).jaxpr) * side.executor.mesh.size


def _format(report: dict[str, Any]) -> str:
    rows = []
    for key, (title, unit, more_is_better) in _ROWS.items():
        fused, reference = report['fused'][key], report['reference'][key]
        ratio = fused / reference if more_is_better else reference / max(fused, 1e-12)
        gain = '' if more_is_better is None else f'{ratio:.2f}x'
        rows.append([title, fused / unit, reference / unit, gain])
    floor = report['floor_seconds']
    return (
        f'{tabulate(rows, ["", "fused", "reference", "gain"], floatfmt=",.1f")}\n\n'
        f'Floor: {floor * 1e3:.1f} ms of matrix products at '
        f'{report["matrix_product_flops_per_second"] / 1e9:.0f} GFLOP/s. The fused step takes '
        f'{report["fused"]["step_seconds"] / floor:.2f} times that; at the floor the gain would be '
        f'{report["reference"]["step_seconds"] / floor:.1f}x.\n'
        f'Largest relative difference: logits {report["logit_difference"]:.1e}, '
        f'gradients {report["gradient_difference"]:.1e}.'
    )
