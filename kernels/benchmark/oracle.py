"""The right answers, in float64 NumPy, and how far from them a result may be."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from kernels.benchmark.cases import Case

_EPSILON = 1e-6
_STEP = 1e-30  # of the complex-step derivative, which is exact to rounding


def _gelu(x: np.ndarray) -> np.ndarray:
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x * x * x)))


_FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    'relu': lambda x: np.where(x.real > 0, x, 0),
    'squared_relu': lambda x: np.where(x.real > 0, x * x, 0),
    'tanh': np.tanh,
    'gelu': _gelu,
    'silu': lambda x: x / (1 + np.exp(-x)),
    'fast_gelu_mul': _gelu,
}


def exact(
    case: Case, inputs: Mapping[str, Any], key: Any, cotangents: Sequence[Any]
) -> dict[str, np.ndarray]:
    """What `with_gradients` of the case should return."""
    given = {name: np.asarray(value, np.float64) for name, value in inputs.items()}
    dy, *d_activated = (np.asarray(value, np.float64) for value in cotangents)
    y = given['x']
    results = {}
    if case.activation:
        stepped = _FUNCTIONS[case.activation](y + given['bias'] + _STEP * 1j)
        value, slope = stepped.real, stepped.imag / _STEP
        gate = given.get('gate', 1.0) + given.get('gate_bias', 0.0)
        kept = np.asarray(case.keep_mask(y.shape, key), np.float64) / (1 - case.dropout_rate)
        y = results['activated'] = value * gate * kept
    if case.layer_norm:
        z = y + given.get('residual', 0.0)
        deviation = np.sqrt(z.var(axis=-1, keepdims=True) + _EPSILON)
        h = (z - _mean(z)) / deviation
        y = h * given['scale'] + given['offset']
        results |= {'d_scale': _sum_rows(dy * h), 'd_offset': _sum_rows(dy)}
        g = dy * given['scale']
        results['d_residual'] = (g - _mean(g) - h * _mean(g * h)) / deviation
        dy = results['d_residual'] + sum(d_activated)
    if case.activation:
        d_gate, dy = dy * kept * value, dy * kept * gate * slope
        results |= {'d_gate': d_gate, 'd_gate_bias': _sum_rows(d_gate), 'd_bias': _sum_rows(dy)}
    results |= {'y': y, 'd_x': dy}
    names = [*('y', 'activated')[: case.num_outputs], *(f'd_{name}' for name in inputs)]
    return {name: results[name] for name in names}


def errors(found: Mapping[str, Any], expected: Mapping[str, np.ndarray]) -> dict[str, float]:
    """Each array's largest error, over its largest magnitude (at least 1). NaN is infinite."""

    def error(name: str) -> float:
        difference = np.abs(np.asarray(found[name], np.float64) - expected[name]).max(initial=0)
        return float(np.nan_to_num(difference / np.abs(expected[name]).max(initial=1), nan=np.inf))

    return {name: error(name) for name in expected}


def allowed(unfused_error: float, dtype: Any) -> float:
    """Twice the unfused error, plus a little: FlashAttention's rule, with a ceiling.

    Half-precision Flax can be very wrong, and must not excuse us. `dtype` is the result's own.
    """
    rounding = float(jnp.finfo(dtype).eps)
    return min(2 * unfused_error + max(2e-6, rounding / 2), max(1e-3, rounding))


def _mean(x: np.ndarray) -> np.ndarray:
    return x.mean(axis=-1, keepdims=True)


def _sum_rows(x: np.ndarray) -> np.ndarray:
    return x.sum(axis=tuple(range(x.ndim - 1)))
