"""A counter-based dropout mask: a pure function of the key, the row and the column."""

import jax
import numpy as np
from jax import Array

_GOLDEN_RATIO = np.uint32(0x9E3779B9)


def seed_from_key(key: Array) -> Array:
    """Returns the two uint32 words that stand for a JAX key inside a kernel."""
    words = jax.random.key_data(key)
    if words.ndim != 1:
        raise ValueError(f'key must be one JAX key, but it has shape {words.shape[:-1]}.')
    return words if words.shape == (2,) else jax.random.bits(key, (2,), np.uint32)


def _mix(x: Array) -> Array:
    """MurmurHash3's finaliser: a bijection in which every bit reaches every other."""
    x = (x ^ (x >> np.uint32(16))) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> np.uint32(13))) * np.uint32(0xC2B2AE35)
    return x ^ (x >> np.uint32(16))


def keep_mask(seed: tuple[Array, Array], row: Array, column: Array, rate: float) -> Array:
    """Is true with probability 1 - rate. All arrays are uint32.

    Each row walks its own arithmetic sequence, so there is no flat index that could wrap.
    """
    start = _mix(_mix(row + seed[0]) + seed[1])
    stride = _mix((start ^ seed[0]) + _GOLDEN_RATIO) | np.uint32(1)
    bits = _mix(start + stride + stride * column)
    # 24 bits, compared as signed integers, which every back end has.
    return (bits >> np.uint32(8)).astype(np.int32) >= np.int32(round(rate * 2**24))
