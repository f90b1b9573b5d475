"""What the two GPU back ends share: the device's limits, and how work is shared out."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from kernels.block import Arrays, Kernel, Operands, Unsupported

_MAX_ELEMENTS = 2**31 - 2**24  # offsets are 32-bit, and the last block overhangs
_MULTIPROCESSORS = 132  # of an H100


def check(backend: str, operands: Operands, min_capability: float) -> None:
    if operands.template.size > _MAX_ELEMENTS:
        raise Unsupported(
            f'{backend} takes up to {_MAX_ELEMENTS} elements, not {operands.template.size}'
        )
    capability = compute_capability()
    if capability is not None and capability < min_capability:
        raise Unsupported(
            f'{backend} needs compute capability {min_capability}, and this GPU has {capability}'
        )


def compute_capability() -> float | None:
    """That of this process's NVIDIA GPU, if it has one."""
    device = jax.local_devices()[0]
    return float(device.compute_capability) if 'cuda' in device.client.platform_version else None


def share_out(blocks: int, kernel: Kernel, per_multiprocessor: int) -> tuple[int, int]:
    """Returns the number of programs, and of blocks for each.

    Every program writes a row of partial sums, so a kernel with sums gets fewer, longer ones.
    """
    steps = 1
    if kernel.sums:
        fewest = min(blocks // _MULTIPROCESSORS, 4)  # unless that leaves multiprocessors idle
        steps = max(pl.cdiv(blocks, per_multiprocessor * _MULTIPROCESSORS), fewest)
    return pl.cdiv(blocks, steps), steps


def partial_sums(kernel: Kernel, operands: Operands, programs: int) -> jax.ShapeDtypeStruct | None:
    """All of a kernel's sums share one array, so that one more launch finishes them."""
    shape = (programs, len(kernel.sums), operands.template.shape[1])
    return operands.result(shape, jnp.float32) if kernel.sums else None


def finish_sums(kernel: Kernel, partial: jax.Array | None = None) -> Arrays:
    return {} if partial is None else dict(zip(kernel.sums, partial.sum(axis=0), strict=True))
