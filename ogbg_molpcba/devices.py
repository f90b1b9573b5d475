"""Sets JAX up for a command, and says what it will run on."""

import logging
import os
from pathlib import Path

import jax
import joblib
from ml_collections import ConfigDict

import kernels
from ogbg_molpcba.errors import UserError

_MAX_CPU_DEVICES = 16  # each holds a copy of the gradient, so more gain little
_log = logging.getLogger(__name__)


def user_set_cpu_devices() -> bool:
    flags = os.environ.get('XLA_FLAGS', '')
    return 'JAX_NUM_CPU_DEVICES' in os.environ or 'host_platform_device_count' in flags


def set_up(fused: bool, cache_dir: Path | None) -> None:
    """Call before JAX first uses a device. What the user has set is left alone."""
    # XLA shares one operation among cores poorly, so the fused path gives each core its own tiles.
    if fused and not user_set_cpu_devices():
        jax.config.update('jax_num_cpu_devices', min(joblib.cpu_count(), _MAX_CPU_DEVICES))
    if cache_dir is None:
        jax.config.update('jax_enable_compilation_cache', False)
    elif jax.config.values['jax_compilation_cache_dir'] is None:
        jax.config.update('jax_compilation_cache_dir', str(cache_dir))
        if 'JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS' not in os.environ:
            jax.config.update('jax_persistent_cache_min_compile_time_secs', 0.2)


def join_hosts(coordinator: str | None, num_processes: int | None, process_id: int | None) -> None:
    """With no arguments, JAX finds the other hosts of a TPU pod or a Slurm job."""
    detection = 'deactivate' if coordinator else None
    try:
        jax.distributed.initialize(
            coordinator, num_processes, process_id, cluster_detection_method=detection
        )
    except (ValueError, RuntimeError) as error:
        raise UserError(f'Cannot join the other hosts: {error}') from error
    if jax.default_backend() == 'cpu':
        # With jax 0.12, CPU hosts wait forever in a step that one of them loaded from the cache.
        jax.config.update('jax_enable_compilation_cache', False)


def backend_name(config: ConfigDict) -> str:
    """What computes LayerNorm and the activations here. Refuses a back end that cannot."""
    if not config.fused:
        return 'stock Flax and jraph'
    try:
        return kernels.resolve_implementation(
            config.implementation, config.latent_size, config.dtype
        )
    except ValueError as error:
        raise UserError(f"config.implementation: {error}. 'auto' works anywhere.") from error


def announce(config: ConfigDict) -> None:
    backend = backend_name(config)
    _log.info(
        'Device: %d x %s. %s run; back end: %s (jax %s)',
        jax.device_count(),
        jax.devices()[0].device_kind,
        'Fused' if config.fused else 'Reference',
        backend,
        jax.__version__,
    )
