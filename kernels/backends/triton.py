"""Runs a kernel on a GPU through Triton: each program takes a few blocks of whole rows."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from kernels.backends import gpu
from kernels.block import Arrays, Block, Kernel, Operands, Unsupported

_BLOCK_ELEMENTS = 2048  # 16 to a thread, at four warps
MAX_WIDTH = 16384


class _PaddedBlock(Block):
    """Triton's blocks are a power of two wide; the added columns stay out of every sum."""

    def sum(self, x: Array) -> Array:
        return super().sum(jnp.where(self.column < self.width, x, 0.0))


def check(operands: Operands) -> None:
    gpu.check('triton', operands, min_capability=8.0)
    width = operands.template.shape[1]
    if width > MAX_WIDTH:
        raise Unsupported(f'triton takes rows up to {MAX_WIDTH} wide, not {width}')


def launch(kernel: Kernel, operands: Operands, interpret: Any) -> Arrays:
    rows, width = operands.template.shape
    dtype = operands.template.dtype
    block_width = pl.next_power_of_2(width)
    # Measured on an H100: a long recipe is faster in smaller blocks.
    is_long = len(operands.rows) + (operands.seed is not None) > 3
    block_elements = _BLOCK_ELEMENTS // (2 if is_long else 1)
    block_rows = min(max(block_elements // block_width, 1), pl.next_power_of_2(rows))
    programs, steps = gpu.share_out(pl.cdiv(rows, block_rows), kernel, per_multiprocessor=4)

    def body(
        row_refs: Any, vector_refs: Any, seed_ref: Any, output_refs: Any, sum_ref: Any
    ) -> None:
        program = pl.program_id(0)
        column = lax.broadcasted_iota(jnp.int32, (1, block_width), 1)
        vectors = {name: _load(ref, column < width) for name, ref in vector_refs.items()}
        seed = None if seed_ref is None else _load_seed(seed_ref)

        def run_block(step: Array, sums: Arrays) -> Arrays:
            start = step * block_rows
            row = program * steps * block_rows + start
            row += lax.broadcasted_iota(jnp.int32, (block_rows, 1), 0)
            inside = (row < rows) & (column < width)
            window = pl.ds(start, block_rows)
            block = _PaddedBlock(row.astype(jnp.uint32), column.astype(jnp.uint32), width, seed)
            values = {name: _load(ref.at[window], inside) for name, ref in row_refs.items()}
            results = kernel.body(block, values | vectors)
            for name, ref in output_refs.items():
                pltriton.store(ref.at[window], results[name].astype(dtype), mask=inside)
            return {name: sums[name] + jnp.where(inside, results[name], 0.0) for name in sums}

        zeros = dict.fromkeys(kernel.sums, jnp.zeros((block_rows, block_width), jnp.float32))
        sums = lax.fori_loop(0, steps, run_block, zeros)
        for position, name in enumerate(kernel.sums):
            total = sums[name].sum(axis=0, keepdims=True)
            pltriton.store(sum_ref.at[pl.ds(position, 1)], total, mask=column < width)

    row_spec = pl.BlockSpec((steps * block_rows, block_width), lambda program: (program, 0))
    vector_spec = pl.BlockSpec((1, block_width), lambda program: (0, 0))
    sum_spec = pl.BlockSpec((None, len(kernel.sums), block_width), lambda program: (program, 0, 0))
    outputs, partial_sums = pl.pallas_call(
        body,
        name=kernel.name,
        grid=(programs,),
        in_specs=(
            dict.fromkeys(operands.rows, row_spec),
            dict.fromkeys(operands.vectors, vector_spec),
            None if operands.seed is None else pl.BlockSpec((1, 2), lambda program: (0, 0)),
        ),
        out_specs=(dict.fromkeys(kernel.outputs, row_spec), sum_spec if kernel.sums else None),
        out_shape=(
            dict.fromkeys(kernel.outputs, operands.result((rows, width), dtype)),
            gpu.partial_sums(kernel, operands, programs),
        ),
        compiler_params=pltriton.CompilerParams(
            num_warps=min(max(block_width // 512, 4), 16), num_stages=1
        ),
        interpret=interpret,
    )(operands.rows, *jax.tree.map(lambda x: x[None], (operands.vectors, operands.seed)))
    return outputs | gpu.finish_sums(kernel, partial_sums)


def _load(ref: Any, mask: Array) -> Array:
    return pltriton.load(ref, mask=mask, other=0).astype(jnp.float32)


def _load_seed(ref: Any) -> tuple[Array, Array]:
    mask = jnp.ones((1, 1), bool)
    first, second = (pltriton.load(ref.at[:, pl.ds(i, 1)], mask=mask, other=0) for i in (0, 1))
    return first, second
