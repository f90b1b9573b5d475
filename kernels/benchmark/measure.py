"""Measures one case, at one shape and dtype, on every back end."""

import functools
import importlib.util
import logging
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import kernels
from kernels.benchmark import oracle
from kernels.benchmark.cases import Case, Function, with_gradients
from kernels.benchmark.timing import interleaved
from kernels.block import Arrays

Row = dict[str, Any]
PALLAS = ('mosaic_tpu', 'triton', 'mosaic_gpu')
STOCK = 'flax'
_PEER = 'tokamax'
_log = logging.getLogger(__name__)


def runs_here(implementation: str, width: int, dtype: Any) -> bool:
    try:
        kernels.resolve_implementation(implementation, width, dtype)
    except ValueError:
        return False
    return True


def on_device(case: Case, shape: tuple[int, int], dtype: str, rounds: int) -> list[Row]:
    """Error, time and memory: of stock Flax, of each back end that runs here, and of tokamax."""
    arguments = inputs, key, cotangents = _arguments(case, shape, dtype)
    functions = {STOCK: case.stock()}
    for name in (*PALLAS, 'xla', 'reference'):
        if runs_here(name, shape[1], dtype):
            functions[name] = case.fused(implementation=name)
    functions |= _peer(case, arguments)

    # A residual's gradient is often x's. Returning one array twice would time a copy.
    def once_each(function: Function, *arguments: Any) -> Arrays:
        results = with_gradients(function)(*arguments)
        return {k: v for k, v in results.items() if case.activation or k != 'd_residual'}

    both = {name: jax.jit(functools.partial(once_each, f)) for name, f in functions.items()}
    calls: dict[str, Callable[[], Any]] = {'copy': functools.partial(_copy, inputs['x'])}
    for name, function in functions.items():
        calls[f'{name} forward'] = functools.partial(jax.jit(function), inputs, key)
        calls[f'{name} both'] = functools.partial(both[name], *arguments)
    seconds = {name: statistics.median(x) for name, x in interleaved(calls, rounds).items()}

    judge = _judge(case, arguments)
    copy_bandwidth = 2 * inputs['x'].nbytes / seconds['copy']
    # The least traffic: each input and result once, and what the backward pass reads again.
    reread = _saved_bytes(functions['xla'], inputs, key)
    rows = []
    for name, function in functions.items():
        results = calls[f'{name} both']()
        least_bytes = sum(x.nbytes for x in jax.tree.leaves((inputs, cotangents, results)))
        row: Row = {'implementation': name, 'ran': 'on device'}
        for part, label in (('forward', 'forward'), ('both', 'forward_backward')):
            row[f'{label}_seconds'] = seconds[f'{name} {part}']
            row[f'{label}_speedup'] = seconds[f'{STOCK} {part}'] / seconds[f'{name} {part}']
        row['saved_bytes'] = _saved_bytes(function, inputs, key)
        moved = least_bytes + reread
        row['share_of_copy_bandwidth'] = moved / seconds[f'{name} both'] / copy_bandwidth
        if name != STOCK:
            row |= judge({'d_residual': results['d_x']} | results)
        if name == _PEER:
            del row['correct']  # not ours to fail on
        rows.append(row)
    return rows


def interpreted(case: Case, shape: tuple[int, int], dtype: str) -> list[Row]:
    """The error alone, of each Pallas back end that has no device here."""
    arguments = _arguments(case, shape, dtype)
    judge = _judge(case, arguments)
    rows = []
    for name in PALLAS:
        if runs_here(name, shape[1], dtype):
            continue
        function = jax.jit(with_gradients(case.fused(implementation=name, interpret=True)))
        try:
            results = function(*arguments)
        except kernels.Unsupported:
            continue
        rows.append({'implementation': name, 'ran': 'interpreted', **judge(results)})
    return rows


def _arguments(case: Case, shape: tuple[int, int], dtype: str) -> tuple[Any, ...]:
    inputs, cotangents = case.inputs(shape, dtype)
    return inputs, jax.random.key(0), cotangents


def _judge(case: Case, arguments: tuple[Any, ...]) -> Callable[[Arrays], Row]:
    expected = oracle.exact(case, *arguments)
    unfused = oracle.errors(
        jax.jit(with_gradients(case.stock(same_mask=True)))(*arguments), expected
    )

    def judge(results: Arrays) -> Row:
        errors = oracle.errors(results, expected)
        correct = all(errors[k] <= oracle.allowed(unfused[k], results[k].dtype) for k in errors)
        return {'errors': errors, 'unfused_errors': unfused, 'correct': correct}

    return judge


def _saved_bytes(function: Function, inputs: Arrays, key: jax.Array) -> int:
    """What JAX keeps from the forward pass for the backward one, before XLA fuses anything."""
    backward = jax.eval_shape(lambda x: jax.vjp(lambda x: function(x, key), x)[1], inputs)
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(backward))


_copy = jax.jit(jnp.negative)  # reads and writes every element; XLA would drop a plain copy


def _peer(case: Case, arguments: tuple[Any, ...]) -> dict[str, Function]:
    if case.activation or not importlib.util.find_spec(_PEER):
        return {}

    def function(inputs: Arrays, key: jax.Array) -> tuple[jax.Array, ...]:
        x = inputs['x'] + inputs.get('residual', 0)
        return (importlib.import_module(_PEER).layer_norm(x, inputs['scale'], inputs['offset']),)

    try:
        jax.block_until_ready(jax.jit(with_gradients(function))(*arguments))
    except Exception as error:  # whatever stops another library only leaves it out
        _log.warning('%s is installed but does not run here: %s', _PEER, str(error)[:200])
        return {}
    return {_PEER: function}
