"""Before a fused run on a TPU or a GPU, compares one batch with the reference.

A user may be the first to run these kernels on their kind of device.
"""

import functools
import logging
from typing import Any, NamedTuple

import jax
import numpy as np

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
    dropout: bool = False,
) -> dict[str, float]:
    """Compares one batch: its logits, unless with dropout; and given labels, every gradient."""
    key = np.asarray(jax.random.PRNGKey(0)) if dropout else None
    indices = np.arange(len(molecules))

    def outputs(executor: Executor) -> dict[str, Any]:
        # At full precision, or the rounding of matrix products would hide a small fault.
        executor = _changed(executor, matmul_precision='highest')
        batcher, placed = executor.batcher(molecules), executor.replicate(params)
        found = {} if dropout else executor.apply(placed, molecules, batcher)
        if labels is not None:
            batch = executor.shard(batcher.batch(molecules, indices, labels))
            step = executor.jit(functools.partial(gradient, executor, regression))
            grads, _ = step(placed, batch, executor.replicate(key))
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


def check(
    executor: Executor,
    params: Params,
    molecules: Molecules,
    labels: np.ndarray | None = None,
    regression: bool = False,
) -> None:
    """Compares the first batch of `molecules`. Given labels, training is checked too."""
    config = executor.config
    if not (config.fused and config.self_check and executor.platform in CHECKED_PLATFORMS):
        return
    _log.info('Checking one batch against the reference.')
    molecules = molecules.take(np.arange(min(len(molecules), config.batch_size)))
    reference = _changed(executor, fused=False)
    found = differences(executor, reference, params, molecules, labels, regression)
    if labels is not None and config.dropout_rate:
        # Flax draws other masks, so dropout is compared with the kernels' own plain form.
        plain = _changed(executor, implementation='reference')
        dropped = differences(executor, plain, params, molecules, labels, regression, dropout=True)
        found |= {f'{name} with dropout': value for name, value in dropped.items()}
    if problem := disagreement(found, config.dtype):
        raise UserError(
            f'The fused model differs from the reference on this device ({problem}), so its '
            'results cannot be trusted. Please report this. Meanwhile use '
            '--config.implementation=xla or --config.fused=False. '
            '--config.self_check=False skips this check.'
        )
    _log.info('The fused model agrees with the reference to %.1g.', max(found.values()))


def _changed(executor: Executor, **changes: Any) -> Executor:
    return Executor(configuration.changed(executor.config, **changes), list(executor.mesh.devices))
