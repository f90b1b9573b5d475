"""Every operation on every back end, against float64."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies
from jax.experimental.pallas import tpu as pltpu

import kernels
from kernels.benchmark import oracle
from kernels.benchmark.cases import CASES, Case
from tests.kernels.accuracy import assert_accurate

FULL_PASS = Case('fast_gelu_mul', 0.1, residual=True, layer_norm=True)
RESIDUAL_NORM = Case(residual=True, layer_norm=True)
WITH_DROPOUT = [RESIDUAL_NORM, *(case for case in CASES if case.dropout_rate)]


@pytest.mark.parametrize(
    ('case', 'dtype'),
    [
        *[(case, 'float32') for case in WITH_DROPOUT],
        *[(case, 'bfloat16') for case in WITH_DROPOUT if not case.residual],
        *[
            (case, dtype)
            for case in (RESIDUAL_NORM, FULL_PASS)
            for dtype in ('bfloat16', 'float16')
        ],
        (Case('tanh'), 'float16'),
    ],
    ids=str,
)
def test_output_and_every_gradient(case, dtype, backend):
    backend.skip_unless_supported(dtype)
    assert_accurate(case, backend, (3, 3, backend.width(200)), dtype)


@pytest.mark.parametrize('width', [1, 3, 17, 300])
def test_padded_columns_stay_out_of_the_statistics(width, backend):
    backend.skip_unless_supported(width=width)
    assert_accurate(RESIDUAL_NORM, backend, (9, width))


def test_the_overhang_of_the_last_block_stays_out_of_the_sums(backend):
    backend.skip_if_slow_interpreter()
    assert_accurate(FULL_PASS, backend, (513, 256))


def test_no_rows(backend):
    assert_accurate(FULL_PASS, backend, (0, 128))


def test_more_than_65536_rows(backend):
    backend.skip_if_slow_interpreter()
    assert_accurate(Case('relu', 0.1, layer_norm=True), backend, (65_539, backend.width(16)))


def test_bfloat16_parameter_gradients_add_up_in_float32(backend):
    backend.skip_if_slow_interpreter()
    x = jnp.tile(jnp.array([1, -1], jnp.bfloat16), (4097, 64))
    _, backward = jax.vjp(lambda *p: kernels.layer_norm(x, *p, **backend), *jnp.ones((2, 128)))
    d_scale, d_bias = backward(jnp.ones_like(x))
    np.testing.assert_allclose(d_scale[:2], [4097, -4097], rtol=1e-4)
    np.testing.assert_array_equal(d_bias, 4097)


@pytest.mark.parametrize('optional', [(), ('scale',), ('bias',), ('scale', 'bias')], ids=str)
def test_begin_norm_axis_with_scale_and_bias_each_optional(optional, backend):
    x, dy = np.random.default_rng(0).normal(size=(2, 3, 2, 64)).astype(np.float32)
    params = {name: x[i] for i, name in enumerate(optional)}
    y, backward = jax.vjp(
        lambda x, params: kernels.layer_norm(x, **params, begin_norm_axis=1, **backend), x, params
    )
    d_x, d_params = backward(dy)

    flat = {'scale': np.ones(128), 'bias': np.zeros(128)} | {
        k: v.ravel() for k, v in params.items()
    }
    inputs = {'x': x.reshape(3, 128), 'scale': flat['scale'], 'offset': flat['bias']}
    expected = oracle.exact(Case(layer_norm=True), inputs, None, [dy.reshape(3, 128)])
    found = {'y': y, 'd_x': d_x, 'd_scale': d_params.get('scale'), 'd_offset': d_params.get('bias')}
    for name, value in found.items():
        if value is not None:
            np.testing.assert_allclose(value.ravel(), expected[name].ravel(), atol=5e-6)


def test_the_tpu_kernel_reads_nothing_out_of_bounds():
    strict = {'implementation': 'mosaic_tpu', 'interpret': pltpu.InterpretParams(detect_races=True)}
    assert_accurate(FULL_PASS, strict, (513, 256))


@hypothesis.settings(
    max_examples=6,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture],
)
@hypothesis.given(
    case=strategies.sampled_from(CASES),
    leading=strategies.lists(strategies.integers(1, 5), max_size=2),
    width=strategies.integers(8, 520),
    seed=strategies.integers(0, 2**31),
)
def test_any_operation_and_shape(backend, case, leading, width, seed):
    assert_accurate(case, backend, (*leading, backend.width(width)), seed=seed)


@pytest.mark.parametrize('case', WITH_DROPOUT, ids=str)
def test_the_oracle_agrees_with_finite_differences(case):
    inputs, cotangents = case.inputs((3, 5), 'float32')
    inputs = {name: np.asarray(x, np.float64) for name, x in inputs.items()}
    key = jax.random.key(0)

    def objective(**changes):
        results = oracle.exact(case, inputs | changes, key, cotangents)
        outputs = [results[name] for name in ('y', 'activated') if name in results]
        return sum(np.vdot(y, np.asarray(dy)) for y, dy in zip(outputs, cotangents, strict=True))

    grads = oracle.exact(case, inputs, key, cotangents)
    for name, x in inputs.items():
        step = 1e-6 * np.random.default_rng(1).normal(size=x.shape)
        change = (objective(**{name: x + step}) - objective(**{name: x - step})) / 2
        assert np.vdot(grads[f'd_{name}'], step) == pytest.approx(change, rel=1e-5, abs=1e-13)
