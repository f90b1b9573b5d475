"""Takes all the figures of one benchmark run."""

import functools
import logging
import statistics
from collections.abc import Callable
from typing import Any

import jax
from ml_collections import ConfigDict

from kernels.benchmark.timing import interleaved
from ogbg_molpcba import config as configuration
from ogbg_molpcba import devices, self_check
from ogbg_molpcba.benchmark import floor
from ogbg_molpcba.benchmark.side import Side
from ogbg_molpcba.benchmark.stock_operations import StockOperations
from ogbg_molpcba.data.molecules import Dataset
from ogbg_molpcba.data.sources import load_dataset
from ogbg_molpcba.errors import UserError
from ogbg_molpcba.executor import Executor
from ogbg_molpcba.tasks import Tasks
from ogbg_molpcba.training.initial import initial_params

Report = dict[str, Any]
_SAMPLE_SECONDS = 0.1  # many steps of an accelerator, so that its queue of batches runs dry
_log = logging.getLogger(__name__)


def measure(config: ConfigDict, steps: int, breakdown: bool, peer: bool) -> Report:
    config = configuration.changed(config, fused=True)
    devices.announce(config)
    dataset = load_dataset(config)
    config.num_classes = len(dataset.task_names)
    params = jax.device_get(initial_params(config, dataset))
    _log.info('Compiling, then timing %d rounds.', steps)
    others = {'pytorch_geometric': _peer(config, dataset, steps)} if peer else {}
    fused = Side(Executor(config), dataset, params, steps)
    reference = Side(_reference_executor(config), dataset, params, steps)
    sides = {'fused': fused, 'reference': reference}
    if breakdown:
        others['without_kernels'] = Side(
            _without_kernels(config), dataset, params, steps
        ).train_step

    product, flops = floor.matrix_product(fused.executor)
    calls = {name: side.train_step for name, side in sides.items()} | others
    times = interleaved(calls | {'product': product}, steps, _SAMPLE_SECONDS)
    report: Report = {name: _step_figures(times[name], config.batch_size) for name in calls}
    eval_times = interleaved({name: x.evaluate for name, x in sides.items()}, max(steps // 3, 1))
    for name, side in sides.items():
        eval_speed = len(side.evaluated) / statistics.median(eval_times[name])
        report[name] |= side.figures | {'eval_molecules_per_second': eval_speed}
        if side.executor.platform == 'gpu':
            report[name]['device_busy'] = side.gpu_seconds() / report[name]['step_seconds']

    rate = flops / statistics.median(times['product'])
    first = fused.feed.shuffle.at(1)
    differences = self_check.differences(
        fused.executor,
        reference.executor,
        params,
        dataset.molecules.take(first),
        Tasks.of(dataset).standardise(dataset.labels[first]),
        dataset.regression,
    )
    return report | {
        'device': jax.devices()[0].device_kind,
        'jax': jax.__version__,
        'backend': devices.backend_name(config),
        'config': config.to_dict(),
        'speedup': report['reference']['step_seconds'] / report['fused']['step_seconds'],
        'matrix_product_flops_per_second': rate,
        'floor_seconds': floor.product_flops(fused, dataset.regression) / rate,
        'logit_difference': differences['logits'],
        'gradient_difference': max(x for name, x in differences.items() if name != 'logits'),
        'disagreement': self_check.disagreement(differences, config.dtype),
    }


def _reference_executor(config: ConfigDict) -> Executor:
    """On a CPU the reference has one device, as in a run of its own."""
    alone = jax.default_backend() == 'cpu' and not devices.user_set_cpu_devices()
    return Executor(
        configuration.changed(config, fused=False), jax.devices()[:1] if alone else None
    )


def _without_kernels(config: ConfigDict) -> Executor:
    executor = Executor(configuration.changed(config, implementation='xla'))
    executor.forward = functools.partial(executor.forward, operations=StockOperations())
    return executor


def _peer(config: ConfigDict, dataset: Dataset, steps: int) -> Callable[[], Any]:
    try:
        from ogbg_molpcba.benchmark import peer
    except ModuleNotFoundError as error:
        raise UserError(
            '--peer needs PyTorch Geometric: pip install torch torch_geometric'
        ) from error
    return peer.make_train_step(config, dataset, steps, gpu=jax.default_backend() == 'gpu')


def _step_figures(seconds: list[float], batch_size: int) -> dict[str, float]:
    return {
        'step_seconds': statistics.median(seconds),
        'step_seconds_min': min(seconds),
        'step_seconds_max': max(seconds),
        'molecules_per_second': batch_size / statistics.median(seconds),
    }
