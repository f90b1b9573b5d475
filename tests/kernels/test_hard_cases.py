"""Inputs on which well-known libraries have been wrong."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kernels


def row(values, backend, dtype='float32'):
    """The values, repeated to a width that the back end takes."""
    return jnp.asarray(np.resize(values, (1, backend.width(len(values)))), dtype)


def value_and_slope(operation, x, backend):
    y, backward = jax.vjp(functools.partial(operation, **backend), x)
    return np.asarray(y, np.float32)[0], np.asarray(backward(jnp.ones_like(x))[0], np.float32)[0]


def test_variance_survives_a_large_mean(backend):
    y = kernels.layer_norm(row([40000, 40001, 40002, 40003], backend), **backend)
    np.testing.assert_allclose(y[0, :4], [-1.34164, -0.44721, 0.44721, 1.34164], atol=1e-5)


@pytest.mark.parametrize('width', [256, 300])
def test_constant_rows_give_the_bias_and_finite_gradients(width, backend):
    width = backend.width(width)
    x = jnp.array([[1234.0], [1234.567], [0.0]]) * jnp.ones(width)
    scale, bias, *dy = np.random.default_rng(0).normal(size=(5, width)).astype(np.float32)
    y, backward = jax.vjp(functools.partial(kernels.layer_norm, **backend), x, scale, bias)
    d_x, d_scale, _ = backward(jnp.array(dy))
    np.testing.assert_array_equal(y, [bias] * 3)
    np.testing.assert_array_equal(d_scale, 0)
    assert np.isfinite(d_x).all()


def test_second_derivative(backend):
    def summed(t):
        x = row([1, 0], backend) * t
        y = kernels.layer_norm(x, row([1, 2], backend)[0], epsilon=0.25, **backend)
        return y.sum() * 2 / x.size

    assert jax.grad(jax.grad(summed))(0.7) == pytest.approx(0.774914, abs=1e-5)


@pytest.mark.parametrize(('value', 'dtype'), [(150, 'float16'), (1e20, 'float32')])
def test_gelu_gradient_far_out(value, dtype, backend):
    backend.skip_unless_supported(dtype)
    _, slope = value_and_slope(kernels.gelu, row([value, -value], backend, dtype), backend)
    np.testing.assert_allclose(slope[:2], [1, 0], atol=1e-30)


def test_gelu_keeps_its_negative_tail(backend):
    y = kernels.gelu(row([-6], backend), **backend)
    np.testing.assert_allclose(y, -8.44e-11, rtol=1e-3)


def test_bfloat16_tanh_gradient_keeps_its_tail(backend):
    _, slope = value_and_slope(kernels.tanh, row([4], backend, 'bfloat16'), backend)
    np.testing.assert_allclose(slope, 1.341e-3, rtol=1e-2)


def test_relu_at_zero_and_nan_in_every_lane(backend):
    x = row([0.0, np.nan, -0.0, 1.0, -1.0, np.inf, -np.inf] * 37, backend)
    expected = value_and_slope(jax.nn.relu, x, {})
    np.testing.assert_array_equal(value_and_slope(kernels.relu, x, backend), expected)


@pytest.mark.parametrize('implementation', ['triton', 'mosaic_gpu'])
def test_gpu_kernels_refuse_offsets_that_would_wrap(implementation):
    x = jax.ShapeDtypeStruct((2**23 + 1, 256), jnp.bfloat16)
    with pytest.raises(ValueError, match='elements'):
        jax.eval_shape(functools.partial(kernels.relu, implementation=implementation), x)
