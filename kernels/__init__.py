"""Fused normalisation and activations for JAX, on TPU, GPU and CPU behind one call."""

from kernels.activations import NAMES as ACTIVATIONS
from kernels.backends import IMPLEMENTATIONS, resolve_implementation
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
