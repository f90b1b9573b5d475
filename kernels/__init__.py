"""Fused normalisation and activations for JAX, on TPU, GPU and CPU behind one call."""

import importlib
from types import ModuleType

from kernels.activations import NAMES as ACTIVATIONS
from kernels.backends import IMPLEMENTATIONS, resolve_implementation
from kernels.block import Unsupported
from kernels.operations import (
    activation_layer_norm,
    fast_gelu_mul,
    gelu,
    layer_norm,
    relu,
    silu,
    squared_relu,
    tanh,
)

__all__ = [
    'ACTIVATIONS',
    'IMPLEMENTATIONS',
    'Unsupported',
    'activation_layer_norm',
    'fast_gelu_mul',
    'gelu',
    'layer_norm',
    'relu',
    'resolve_implementation',
    'silu',
    'squared_relu',
    'tanh',
]


def __getattr__(name: str) -> ModuleType:
    # The modules load on first use, so that the operations need no Flax.
    if name not in ('linen', 'nnx'):
        raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
    return importlib.import_module(f'{__name__}.{name}')
