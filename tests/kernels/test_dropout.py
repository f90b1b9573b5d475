import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kernels
from kernels.backends import mosaic_tpu, triton
from kernels.dropout import keep_mask

KEY = jax.random.key(0)


def mask(key, shape=(2048, 256), rate=0.5, **backend):
    return np.asarray(kernels.relu(np.ones(shape, 'f4'), dropout_rate=rate, key=key, **backend)) > 0


def assert_independent(first, second):
    """Fair, independent masks agree half of the time; this allows five standard deviations."""
    assert abs(np.mean(first == second) - 0.5) < 5 * 0.5 / np.sqrt(first.size)


def test_every_back_end_draws_the_same_mask(backend):
    shape = (11, 256) if backend.name == 'mosaic_gpu' else (1100, 300)
    np.testing.assert_array_equal(
        mask(KEY, shape, **backend), mask(KEY, shape, implementation='xla')
    )


@pytest.mark.parametrize(('module', 'elements'), [(triton, 512), (mosaic_tpu, 2048)])
def test_the_mask_does_not_depend_on_the_block_size(module, elements, monkeypatch):
    monkeypatch.setattr(module, '_BLOCK_ELEMENTS', elements)
    name = module.__name__.rpartition('.')[2]
    found = mask(KEY, (77, 100), implementation=name, interpret=True)  # a shape not traced before
    np.testing.assert_array_equal(found, mask(KEY, (77, 100), implementation='xla'))


@pytest.mark.parametrize('rate', [0.01, 0.1, 0.5, 0.9])
def test_rate_overall_and_in_each_row_and_column(rate):
    dropped = ~mask(KEY, (2048, 2048), rate)
    assert abs(dropped.mean() - rate) < 5 * np.sqrt(rate * (1 - rate) / dropped.size)
    for axis in (0, 1):
        binomial = rate * (1 - rate) / 2048
        assert dropped.mean(axis).var() == pytest.approx(binomial, rel=0.15)


def test_kept_values_are_scaled_and_the_extreme_rates_work():
    x = jnp.full((8, 100), 3.0)
    assert set(np.unique(kernels.relu(x, dropout_rate=0.25, key=KEY))) == {0, 4}
    np.testing.assert_array_equal(kernels.relu(x, dropout_rate=0.0), x)
    y, backward = jax.vjp(lambda x: kernels.tanh(x, dropout_rate=1.0, key=KEY), x)
    np.testing.assert_array_equal([y, *backward(x)], 0)


@pytest.mark.parametrize('axis', [0, 1])
def test_rows_and_columns_are_independent(axis):
    signs = np.moveaxis(2.0 * mask(KEY, (1024, 1024)) - 1, axis, 0)
    correlations = (signs @ signs.T)[np.triu_indices(1024, 1)] / np.sqrt(1024)
    assert correlations.std() == pytest.approx(1, rel=0.01)
    assert np.abs(correlations).max() < 6


@pytest.mark.parametrize(
    'keys',
    [
        pytest.param(lambda: [jax.random.key(seed) for seed in range(3)], id='small seeds'),
        pytest.param(lambda: [jax.random.fold_in(KEY, step) for step in range(3)], id='fold_in'),
        pytest.param(lambda: list(jax.random.split(KEY, 3)), id='split'),
        pytest.param(lambda: list(jnp.array([[0, 0], [1, 0], [0, 1]], 'u4')), id='raw words'),
        pytest.param(lambda: list(jax.random.split(jax.random.key(0, impl='rbg'), 3)), id='rbg'),
    ],
)
def test_keys_are_independent_even_with_rows_shifted(keys):
    first, *others = map(mask, keys())
    for other in others:
        for shift in (-1, 0, 1):
            assert_independent(first, np.roll(other, shift, axis=0))


def test_counters_do_not_wrap_after_2_to_the_32_elements():
    seed, column = (np.uint32(1), np.uint32(2)), jnp.arange(256, dtype='u4')
    rows = jnp.arange(512, dtype='u4')[:, None]
    near, far = (keep_mask(seed, rows + start, column, 0.5) for start in (0, 2**32 // 256))
    assert_independent(np.asarray(near), np.asarray(far))
