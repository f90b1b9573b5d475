"""Chooses the launcher that runs a kernel."""

import functools
import logging
from collections.abc import Callable
from types import ModuleType

import jax

from kernels.backends import gpu, mosaic_gpu, mosaic_tpu, triton, xla
from kernels.block import Arrays, Kernel, Operands, Unsupported

_PALLAS: dict[str, ModuleType] = {
    'mosaic_tpu': mosaic_tpu,
    'triton': triton,
    'mosaic_gpu': mosaic_gpu,
}
_PREFERRED = {'tpu': 'mosaic_tpu', 'cuda': 'triton'}
IMPLEMENTATIONS = ('auto', *_PALLAS, 'xla', 'reference')


def launch(implementation: str, interpret: object, kernel: Kernel, operands: Operands) -> Arrays:
    if implementation == 'xla' or operands.template.size == 0:
        return xla.launch(kernel, operands)
    if implementation != 'auto':
        _PALLAS[implementation].check(operands)
        return _PALLAS[implementation].launch(kernel, operands, interpret)

    branches: dict[str, Callable[[Operands], Arrays]] = {}
    for platform, name in _PREFERRED.items():
        try:
            _PALLAS[name].check(operands)
        except Unsupported as reason:
            if platform == _platform():
                report_fallback(str(reason))
        else:
            branches[platform] = functools.partial(
                _PALLAS[name].launch, kernel, interpret=interpret
            )
    return jax.lax.platform_dependent(
        operands, default=functools.partial(xla.launch, kernel), **branches
    )


def resolve_implementation(implementation: str, width: int, dtype: jax.typing.DTypeLike) -> str:
    """Names the back end that would run rows of this width on the default device.

    Raises ValueError if a named back end cannot run them there.
    """
    operands = Operands({'x': jax.ShapeDtypeStruct((1, width), dtype)}, {}, None)  # type: ignore[dict-item]
    name = _PREFERRED.get(_platform(), 'xla') if implementation == 'auto' else implementation
    if name not in _PALLAS:
        return name
    try:
        needed = 'tpu' if name == 'mosaic_tpu' else 'cuda'
        if _platform() != needed:
            raise Unsupported(f'{name} needs a {needed} device, and JAX has only {_platform()}')
        _PALLAS[name].check(operands)
    except Unsupported:
        if implementation == 'auto':
            return 'xla'
        raise
    return name


def _platform() -> str:
    return jax.default_backend() if gpu.compute_capability() is None else 'cuda'


@functools.cache
def report_fallback(reason: str) -> None:
    logging.getLogger('kernels').warning('Using XLA in place of a Pallas kernel: %s.', reason)
