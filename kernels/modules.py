"""What the Linen and NNX modules share: mapping Flax's LayerNorm options onto the kernel's."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax.linen.dtypes import canonicalize_dtype
from jax import Array

from kernels import operations
from kernels.backends import report_fallback


def kernel_axis(module: Any, x: Array, mask: Array | None) -> int | None:
    """The `begin_norm_axis` for a module's options, or None if only Flax can compute them."""
    reduced, features = (
        sorted(np.atleast_1d(axes) % x.ndim)
        for axes in (module.reduction_axes, module.feature_axes)
    )
    if mask is not None or module.axis_name is not None:
        reason = 'the LayerNorm kernel takes no mask and no axis_name'
    elif not reduced == features == list(range(x.ndim - len(reduced), x.ndim)):
        reason = 'the LayerNorm kernel needs reduction_axes and feature_axes to be the last axes'
    elif x.dtype not in operations.DTYPES:
        reason = f'the LayerNorm kernel does not take {x.dtype}'
    else:
        return int(reduced[0])
    if module.implementation not in ('auto', 'reference'):
        raise ValueError(f"{reason}; implementation='auto' would leave this to Flax.")
    report_fallback(reason)
    return None


def normalise(
    module: Any,
    x: Array,
    scale: Array | None,
    bias: Array | None,
    residual: Array | None,
    axis: int,
) -> Array:
    dtype = canonicalize_dtype(x, scale, bias, dtype=module.dtype)
    wider = jnp.promote_types(x.dtype, dtype)  # rounded once, at the end, as Flax does
    return operations.layer_norm(
        x.astype(wider),
        scale,
        bias,
        epsilon=module.epsilon,
        begin_norm_axis=axis,
        residual=None if residual is None else residual.astype(wider),
        implementation=module.implementation,
        interpret=module.interpret,
    ).astype(dtype)


def activate(module: Any, inputs: tuple[Array, ...], key: Array | None) -> Array:
    """Without a key there is no dropout."""
    operations.check_activation(module.activation)
    return getattr(operations, module.activation)(
        *inputs,
        dropout_rate=0.0 if key is None else module.dropout_rate,
        key=key,
        implementation=module.implementation,
        interpret=module.interpret,
    )
