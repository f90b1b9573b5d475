"""Compares a back end with float64."""

import functools

import jax

from kernels.benchmark import oracle
from kernels.benchmark.cases import with_gradients
from tests.optimiser import optimiser


@functools.cache
@optimiser(on=True)
def _problem(case, shape, dtype, seed):
    inputs, cotangents = case.inputs(shape, dtype, seed)
    arguments = inputs, jax.random.key(seed), cotangents
    expected = oracle.exact(case, *arguments)
    unfused = jax.jit(with_gradients(case.stock(same_mask=True)))(*arguments)
    return arguments, expected, oracle.errors(unfused, expected)


def assert_accurate(case, backend, shape, dtype='float32', seed=0):
    arguments, expected, unfused = _problem(case, shape, dtype, seed)
    results = jax.jit(with_gradients(case.fused(**backend)))(*arguments)
    assert results['y'].dtype == dtype
    for name, error in oracle.errors(results, expected).items():
        assert results[name].shape == expected[name].shape
        assert error <= oracle.allowed(unfused[name], results[name].dtype), f'{name} is wrong'
