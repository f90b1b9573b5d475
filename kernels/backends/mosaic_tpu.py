"""Runs a kernel on a TPU: a pipeline over blocks of whole rows in VMEM."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from kernels.block import Arrays, Block, Kernel, Operands, Unsupported

# Operands are double-buffered and the body has temporaries; together they must fit in 16 MiB.
_BLOCK_ELEMENTS = 128 * 1024
_LANES = 128
_ROW_MULTIPLE = 16  # a bfloat16 tile
MAX_WIDTH = _BLOCK_ELEMENTS // _ROW_MULTIPLE


def check(operands: Operands) -> None:
    width = operands.template.shape[1]
    if any(x.dtype == jnp.float16 for x in (operands.template, *operands.vectors.values())):
        raise Unsupported('mosaic_tpu has no float16; bfloat16 works')
    if width > MAX_WIDTH:
        raise Unsupported(f'mosaic_tpu takes rows up to {MAX_WIDTH} wide, not {width}')


def launch(kernel: Kernel, operands: Operands, interpret: Any) -> Arrays:
    rows, width = operands.template.shape
    dtype = operands.template.dtype
    rows_that_fit = _BLOCK_ELEMENTS // (pl.cdiv(width, _LANES) * _LANES)
    block_rows = min(rows, rows_that_fit // _ROW_MULTIPLE * _ROW_MULTIPLE)

    def body(input_refs: Any, seed_ref: Any, output_refs: Any, sum_refs: Any) -> None:
        step = pl.program_id(0)
        row = step * block_rows + lax.broadcasted_iota(jnp.int32, (block_rows, width), 0)
        block = Block(
            row=row.astype(jnp.uint32),
            column=lax.broadcasted_iota(jnp.int32, row.shape, 1).astype(jnp.uint32),
            width=width,
            seed=None if seed_ref is None else (seed_ref[0, 0], seed_ref[0, 1]),
        )
        values = {name: ref[...].astype(jnp.float32) for name, ref in input_refs.items()}
        results = kernel.body(block, values)
        for name, ref in output_refs.items():
            ref[...] = results[name].astype(dtype)

        @pl.when(step == 0)
        def _() -> None:
            for ref in sum_refs.values():
                ref[...] = jnp.zeros(ref.shape, ref.dtype)

        for name, ref in sum_refs.items():
            # The last block overhangs the array and may hold NaN there: select, never multiply.
            ref[...] += jnp.where(row < rows, results[name], 0.0).sum(axis=0, keepdims=True)

    row_spec = pl.BlockSpec((block_rows, width), lambda step: (step, 0))
    vector_spec = pl.BlockSpec((1, width), lambda step: (0, 0))
    seed_spec = pl.BlockSpec((1, 2), lambda step: (0, 0), memory_space=pltpu.SMEM)
    outputs, sums = pl.pallas_call(
        body,
        name=kernel.name,
        grid=(pl.cdiv(rows, block_rows),),
        in_specs=(
            dict.fromkeys(operands.rows, row_spec) | dict.fromkeys(operands.vectors, vector_spec),
            None if operands.seed is None else seed_spec,
        ),
        out_specs=(
            dict.fromkeys(kernel.outputs, row_spec),
            dict.fromkeys(kernel.sums, vector_spec),
        ),
        out_shape=(
            dict.fromkeys(kernel.outputs, operands.result((rows, width), dtype)),
            dict.fromkeys(kernel.sums, operands.result((1, width), jnp.float32)),
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=('arbitrary' if kernel.sums else 'parallel',)
        ),
        interpret=interpret,
    )(
        operands.rows | {name: vector[None] for name, vector in operands.vectors.items()},
        None if operands.seed is None else operands.seed[None],
    )
    return outputs | {name: total[0] for name, total in sums.items()}
