"""Before a fused run on a TPU or a GPU, compares one batch with the reference.

A user may be the first to run these kernels on their kind of device.
"""

import functools
import logging
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import kernels
from ogbg_molpcba import config as configuration
from ogbg_molpcba.data.molecules import Molecules
from ogbg_molpcba.errors import UserError
from ogbg_molpcba.executor import Executor
from ogbg_molpcba.models.layers import Params
from ogbg_molpcba.storage.checkpoints import flatten
from ogbg_molpcba.training.step import gradient

CHECKED_PLATFORMS = ('tpu', 'gpu')
_log = logging.getLogger(__name__)


class Tolerance(NamedTuple):
    logits: float
    gradients: float  # wider: rounding tips a few inputs over a ReLU's corner


_TOLERANCES = {'float32': Tolerance(1e-3, 2e-2), 'bfloat16': Tolerance(5e-2, 0.25)}


def relative_difference(found: Any, expected: Any) -> float:
    """The largest difference, over the largest magnitude. NaN counts as infinite."""
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    difference = np.abs(found - expected).max() / max(np.abs(expected).max(), 1e-30)
    return float(np.nan_to_num(difference, nan=np.inf))


def differences(
    fused: Executor,
    reference: Executor,
    params: Params,
    molecules: Molecules,
    labels: np.ndarray | None = None,
    regression: bool = False,
) -> dict[str, float]:
    """Compares one batch without dropout: its logits, and given labels, every gradient."""
    indices = np.arange(len(molecules))

    def outputs(executor: Executor) -> dict[str, Any]:
        # At full precision, or the rounding of matrix products would hide a small fault.
        exact = configuration.changed(executor.config, matmul_precision='highest')
        executor = Executor(exact, list(executor.mesh.devices))
        batcher, placed = executor.batcher(molecules), executor.replicate(params)
        found = executor.apply(placed, molecules, batcher)
        if labels is not None:
            batch = executor.shard(batcher.batch(molecules, indices, labels))
            grads, _ = executor.jit(functools.partial(gradient, executor, regression))(
                placed, batch
            )
            found |= {f'gradient of {name}': x for name, x in flatten(grads['params']).items()}
        return found

    found, expected = outputs(fused), outputs(reference)
    return {name: relative_difference(found[name], expected[name]) for name in found}


def disagreement(found: dict[str, float], dtype: str) -> str:
    """Describes the first difference that is more than rounding, if there is one."""
    for name, difference in found.items():
        tolerance = _TOLERANCES[dtype]
        limit = tolerance.gradients if name.startswith('gradient') else tolerance.logits
        if difference > limit:
            return f'{name}: {difference:.2g} relative, where {limit:g} is allowed'
    return ''


def check_evaluation(executor: Executor, params: Params, molecules: Molecules) -> None:
    first_batch = np.arange(min(len(molecules), executor.config.batch_size))
    _check(executor, params, molecules.take(first_batch))


def check_training(
    executor: Executor, params: Params, molecules: Molecules, labels: np.ndarray, regression: bool
) -> None:
    _check(executor, params, molecules, labels, regression)


def _check(
    executor: Executor,
    params: Params,
    molecules: Molecules,
    labels: np.ndarray | None = None,
    regression: bool = False,
) -> None:
    config = executor.config
    if not (config.fused and config.self_check and executor.platform in CHECKED_PLATFORMS):
        return
    _log.info('Checking one batch against the reference.')

    reference = Executor(configuration.changed(config, fused=False), list(executor.mesh.devices))
    found = differences(executor, reference, params, molecules, labels, regression)
    if labels is not None and config.dropout_rate:
        found['dropout'] = _dropout_difference(executor)
    if problem := disagreement(found, config.dtype):
        raise UserError(
            f'The fused model differs from the reference on this device ({problem}), so its '
            'results cannot be trusted. Please report this. Meanwhile use '
            '--config.implementation=xla or --config.fused=False. '
            '--config.self_check=False skips this check.'
        )
    _log.info('The fused model agrees with the reference to %.1g.', max(found.values()))


def _dropout_difference(executor: Executor) -> float:
    """Flax draws other masks, so dropout is compared with the kernel's own plain form."""
    config = executor.config
    x = jax.random.normal(jax.random.key(0), (1000, config.latent_size), config.dtype)

    def value_and_gradient(implementation: str) -> jax.Array:
        options = {'dropout_rate': config.dropout_rate, 'implementation': implementation}
        y, backward = jax.vjp(lambda x: kernels.silu(x, key=jax.random.key(1), **options), x)
        return jnp.stack([y, *backward(x)])

    return relative_difference(*map(value_and_gradient, (config.implementation, 'reference')))
