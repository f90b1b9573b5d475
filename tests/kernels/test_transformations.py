"""The operations under JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kernels
from kernels.benchmark.cases import Case

KEY = jax.random.key(0)
X, WEIGHTS = np.random.default_rng(0).normal(size=(2, 2, 3, 128)).astype(np.float32)
SCALE = X[0, 0]


def layer(backend, x, scale, key=KEY):
    return kernels.activation_layer_norm(
        x,
        activation='silu',
        bias=scale,
        scale=scale,
        residual=x,
        dropout_rate=0.2,
        key=key,
        **backend,
    )


def assert_same_as_reference(function, backend, *arguments):
    def results(backend):
        def loss(*arguments):
            y = function(functools.partial(layer, backend), *arguments)
            return jnp.sum(y * WEIGHTS), y

        return jax.jit(jax.grad(loss, range(len(arguments)), has_aux=True))(*arguments)

    for found, expected in zip(
        *map(jax.tree.leaves, (results(backend), results({'implementation': 'reference'}))),
        strict=True,
    ):
        np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())


@pytest.fixture(autouse=True)
def only_custom_rules(request):
    if 'backend' in request.fixturenames and request.getfixturevalue('backend').name == 'reference':
        pytest.skip('this is what the others are compared with')


def test_vmap_over_inputs_parameters_and_keys(backend):
    keys = jax.random.split(KEY)
    assert_same_as_reference(lambda f, x, s: jax.vmap(f)(x, s, keys), backend, X, X[:, 0])


def test_vmap_over_parameters_alone(backend):
    assert_same_as_reference(lambda f, x, s: jax.vmap(f, (None, 0))(x, s), backend, X[0], X[:, 0])


def test_checkpoint(backend):
    if backend.name == 'mosaic_gpu' and backend['interpret']:
        pytest.skip('checkpoint refuses the callbacks of this interpreter; see the compile checks')
    assert_same_as_reference(lambda f, *x: jax.checkpoint(f)(*x), backend, X, SCALE)


def test_scan(backend):
    def scanned(f, x, scales):
        return jax.lax.scan(lambda x, scale: (f(x, scale), None), x, scales)[0]

    assert_same_as_reference(scanned, backend, X, X[:, 0])


@pytest.mark.parametrize('check_vma', [True, False])
def test_shard_map_sums_parameter_gradients_over_devices(check_vma, backend):
    if backend['interpret'] and (check_vma or backend.name == 'mosaic_gpu'):
        pytest.skip('the interpreter cannot do this; see the compile checks')
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ('rows',))

    def sharded(f, *arguments):
        specs = {'in_specs': (jax.P('rows'), jax.P()), 'out_specs': jax.P('rows')}
        return jax.shard_map(f, mesh=mesh, check_vma=check_vma, **specs)(*arguments)

    assert_same_as_reference(sharded, backend, X, SCALE)


@pytest.mark.parametrize(
    'case',
    [
        Case('tanh', 0.2),
        Case('relu', 0.2),
        Case('fast_gelu_mul', 0.2, residual=True, layer_norm=True),
    ],
    ids=str,
)
def test_gradient_of_a_gradient(case, backend):
    inputs, _ = case.inputs((3, 128), 'float32')

    def second_order(function):
        def gradient_size(inputs):
            grads = jax.grad(lambda x: jnp.sum(function(x, KEY)[0] ** 2 * WEIGHTS[0]))(inputs)
            return sum(jnp.sum(grad**2) for grad in grads.values())

        return jax.jit(jax.grad(gradient_size))(inputs)

    found, expected = second_order(case.fused(**backend)), second_order(case.stock(same_mask=True))
    for name in inputs:
        np.testing.assert_allclose(
            found[name], expected[name], atol=1e-4 * abs(expected[name]).max()
        )


def test_reference_gives_forward_mode():
    case = Case('gelu', 0.2, residual=True, layer_norm=True)
    (inputs, _), (tangents, _) = (case.inputs((3, 16), 'float32', seed) for seed in (0, 1))
    found, expected = (
        jax.jvp(functools.partial(function, key=KEY), (inputs,), (tangents,))[1]
        for function in (case.fused(implementation='reference'), case.stock(same_mask=True))
    )
    np.testing.assert_allclose(found, expected, atol=2e-5)
