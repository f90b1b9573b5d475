import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import kernels

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(2, 3, 16)).astype(np.float32)
INITS = {'scale_init': nn.initializers.normal(1), 'bias_init': nn.initializers.normal(1)}
OPTIONS = [{}, {'use_bias': False, 'epsilon': 0.1}, {'use_scale': False}, {'dtype': jnp.bfloat16}]


def assert_alike(found, expected):
    assert found.dtype == expected.dtype
    tolerance = 2e-6 if found.dtype == np.float32 else 1e-2
    np.testing.assert_allclose(found.astype('f4'), expected.astype('f4'), atol=tolerance)


@pytest.mark.parametrize(
    'options',
    [*OPTIONS, {'reduction_axes': (1, 2), 'feature_axes': (1, 2)}, {'reduction_axes': (1, 2)}],
    ids=str,
)
def test_linen_layer_norm_is_a_drop_in(options):
    ours, stock = kernels.linen.LayerNorm(**INITS, **options), nn.LayerNorm(**INITS, **options)
    params = stock.init(KEY, X)
    jax.tree.map(np.testing.assert_array_equal, ours.init(KEY, X), params)
    assert_alike(ours.apply(params, X, residual=X[::-1]), stock.apply(params, X + X[::-1]))


@pytest.mark.parametrize('options', OPTIONS, ids=str)
def test_nnx_layer_norm_is_a_drop_in(options):
    ours, stock = (
        module(16, **INITS, **options, rngs=nnx.Rngs(0))
        for module in (kernels.nnx.LayerNorm, nnx.LayerNorm)
    )
    jax.tree.map(np.testing.assert_array_equal, nnx.state(ours), nnx.state(stock))
    assert_alike(ours(X), stock(X))


def test_a_named_back_end_refuses_what_only_flax_computes():
    with pytest.raises(ValueError, match='mask'):
        kernels.linen.LayerNorm(implementation='xla').init(KEY, X, mask=X > 0)


def test_linen_activation_drops_only_when_not_deterministic():
    module = kernels.linen.Activation('tanh', dropout_rate=0.5)
    assert_alike(module.apply({}, X, deterministic=True), jnp.tanh(X))
    assert 0.3 < np.mean(module.apply({}, X, deterministic=False, rngs={'dropout': KEY}) == 0) < 0.7


def test_nnx_activation_draws_a_new_mask_for_each_call_until_eval():
    module = kernels.nnx.Activation('fast_gelu_mul', 0.5, rngs=nnx.Rngs(0))
    assert not np.array_equal(module(X, X), module(X, X))
    module.eval()
    assert_alike(module(X, X), nn.gelu(X) * X)
