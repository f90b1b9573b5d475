"""Runs a kernel on a Hopper or later GPU through Mosaic: a warpgroup takes one row at a time."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels.backends import gpu
from kernels.block import Arrays, Block, Kernel, Operands, Unsupported, vary_together

_THREADS = 128  # in a warpgroup; a row lies in their registers
MAX_WIDTH = 8192
# Older jax wants an index.
_WHOLE = [()] if 'idx' in inspect.signature(plgpu.load).parameters else []


class _Row(Block):
    def sum(self, x: Array) -> Array:
        return jnp.sum(x)


def check(operands: Operands) -> None:
    gpu.check('mosaic_gpu', operands, min_capability=9.0)
    width = operands.template.shape[1]
    if width % _THREADS or width > MAX_WIDTH:
        raise Unsupported(
            f'mosaic_gpu takes widths that are multiples of {_THREADS}, up to {MAX_WIDTH}, '
            f'not {width}'
        )


def launch(kernel: Kernel, operands: Operands, interpret: Any) -> Arrays:
    rows, width = operands.template.shape
    dtype = operands.template.dtype
    programs, steps = gpu.share_out(rows, kernel, per_multiprocessor=16)
    per_access = next(n for n in (4, 2, 1) if width % (n * _THREADS) == 0)
    layout = plgpu.Layout.WG_STRIDED((width,), vec_size=per_access)
    inputs, structure = jax.tree.flatten(operands)

    # Layouts say which thread holds which element. The interpreter has no threads, and no layouts.
    def spread(x: Array) -> Array:
        return x if interpret else plgpu.layout_cast(x, layout)

    def load(ref: Any) -> Array:
        x = ref[...] if interpret else plgpu.load(ref, *_WHOLE, layout=layout, optimized=False)
        return x.astype(jnp.float32)

    def body(*refs: Any) -> None:
        row_refs, vector_refs, seed_ref = jax.tree.unflatten(structure, refs[: len(inputs)])
        output_refs = dict(zip(kernel.outputs, refs[len(inputs) :], strict=False))
        program = lax.axis_index('program')
        column = spread(lax.broadcasted_iota(jnp.uint32, (width,), 0))
        vectors = {name: load(ref) for name, ref in vector_refs.items()}
        seed = None if seed_ref is None else (seed_ref[0], seed_ref[1])

        def run_row(row: Array, sums: Arrays) -> Arrays:
            values = {name: load(ref.at[row]) for name, ref in row_refs.items()}
            results = kernel.body(
                _Row(row.astype(jnp.uint32), column, width, seed), values | vectors
            )
            for name in kernel.outputs:
                output_refs[name][row] = results[name].astype(dtype)
            return {name: sums[name] + results[name] for name in sums}

        zero = spread(jnp.zeros(width, jnp.float32))
        start = program * steps
        stop = jnp.minimum(start + steps, rows)
        sums = lax.fori_loop(start, stop, run_row, dict.fromkeys(kernel.sums, zero))
        for position, name in enumerate(kernel.sums):
            refs[-1][program, position] = sums[name]

    sums = [gpu.partial_sums(kernel, operands, programs)] if kernel.sums else []
    results = plgpu.kernel(
        body,
        out_type=[operands.result((rows, width), dtype)] * len(kernel.outputs) + sums,
        grid=(programs,),
        grid_names=('program',),
        kernel_name=kernel.name,
        compiler_params=plgpu.CompilerParams(),
        interpret=_interpreter() if interpret is True else interpret or None,
    )(*inputs)
    # Inside `shard_map`, `plgpu.kernel` forgets over which axes its results vary.
    results = vary_together((operands.template, results))[1]
    outputs = dict(zip(kernel.outputs, results, strict=False))
    return outputs | gpu.finish_sums(kernel, *results[len(outputs) :])


def _interpreter() -> Any:
    # Not exported by the oldest jax that we support.
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    return InterpretGPUParams()
