"""Which back end runs, what it saves, and what the Pallas kernels look like."""

import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import subjaxprs

import kernels
from kernels import activations, recipe
from kernels.backends import gpu, triton
from kernels.benchmark.cases import CASES, Case, with_gradients
from tests.kernels.accuracy import assert_accurate

FULL_PASS = Case('fast_gelu_mul', 0.1, residual=True, layer_norm=True)
INTERPRETED_TRITON = {'implementation': 'triton', 'interpret': True}


def traced(case, shape=(9, 300), **backend):
    inputs, cotangents = case.inputs(shape, 'float32')
    function = jax.jit(with_gradients(case.fused(**backend)))
    return function.trace(inputs, jax.random.key(0), cotangents)


def lowered(case, platform):
    device = jax.sharding.AbstractDevice('NVIDIA H100 80GB HBM3', None, 'gpu')
    mesh = jax.sharding.AbstractMesh((), (), abstract_device=device if platform == 'cuda' else None)
    with jax.sharding.use_abstract_mesh(mesh):
        return traced(case).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.filterwarnings('ignore:The Pallas Triton backend is deprecated')
@pytest.mark.parametrize(('platform', 'call'), [('tpu', 'tpu_custom_call'), ('cuda', 'triton')])
@pytest.mark.parametrize('case', [CASES[1], Case('relu', 0.1), FULL_PASS], ids=str)
def test_auto_lowers_to_a_forward_and_a_backward_kernel(case, platform, call):
    calls = [line for line in lowered(case, platform).splitlines() if 'custom_call @' in line]
    calls = [line for line in calls if call in line]
    assert len(calls) == 2
    assert '_forward' in calls[0]
    assert '_backward' in calls[1]


def test_auto_on_a_cpu_is_plain_xla():
    text = lowered(FULL_PASS, 'cpu')
    assert 'custom_call' not in text
    assert 'while' not in text  # the interpreter loops over its grid


def unmasked_accesses(case):
    def equations(jaxpr):
        yield from jaxpr.eqns
        for inner in subjaxprs(jaxpr):
            yield from equations(inner)

    accesses, unmasked = 0, []
    for equation in equations(traced(case, implementation='triton').jaxpr.jaxpr):
        name = equation.primitive.name
        if name in ('get', 'swap', 'addupdate', 'masked_load', 'masked_swap'):
            accesses += 1
            if not name.startswith('masked'):
                unmasked.append(equation)
                continue
            arguments = equation.params['args_tree'].unflatten(equation.invars)
            if arguments[2 if name == 'masked_load' else 3] is None:
                unmasked.append(equation)
    assert accesses >= 5
    return unmasked


@pytest.mark.parametrize('case', CASES, ids=str)
def test_every_triton_load_and_store_is_masked(case):
    assert not unmasked_accesses(case)


@pytest.mark.parametrize(
    ('case', 'dtype', 'saved'),
    [
        (Case('relu', 0.1), 'float32', ['y']),
        (Case('relu', 0.1), 'bfloat16', ['y']),
        (Case('tanh', 0.1), 'float32', ['y']),
        (Case('tanh', 0.1), 'bfloat16', ['x']),
        (Case('gelu', 0.1), 'float32', ['x']),
        (Case('fast_gelu_mul', 0.1), 'float32', ['gate', 'x']),
        (Case('relu', 0.1, residual=True, layer_norm=True), 'float32', ['residual', 'x']),
    ],
    ids=str,
)
def test_what_is_saved_for_the_backward_pass(case, dtype, saved):
    inputs, _ = case.inputs((7, 16), dtype)
    (y, *_), backward = jax.vjp(functools.partial(case.fused(), key=jax.random.key(0)), inputs)
    large = [x for x in jax.tree.leaves(backward) if x.size >= 7 * 16]
    known = inputs | {'y': y}
    names = [name for x in large for name in known if np.array_equal(x, known[name])]
    assert (len(large), sorted(names)) == (len(saved), saved)


@pytest.mark.parametrize(('capability', 'width'), [(7.5, 131), (9.0, 20_001)])
def test_auto_says_once_that_it_uses_xla_and_a_named_back_end_raises(
    capability, width, monkeypatch, caplog
):
    monkeypatch.setattr(gpu, 'compute_capability', lambda: capability)
    x = np.ones((2, width), np.float32)
    with caplog.at_level(logging.WARNING, 'kernels'):
        np.testing.assert_array_equal(kernels.relu(x), x)
        np.testing.assert_array_equal(kernels.layer_norm(x), 0)
    assert caplog.text.count('Using XLA') == 1
    assert kernels.resolve_implementation('auto', width, 'float32') == 'xla'
    with pytest.raises(kernels.Unsupported, match='triton'):
        kernels.relu(x, implementation='triton')


X = np.ones((4, 8), np.float32)


@pytest.mark.parametrize(
    ('call', 'message'),
    [
        (lambda: kernels.layer_norm(X, X[0, :3]), r'scale has shape \(3,\).*\(4, 8\).*\(8,\)'),
        (lambda: kernels.layer_norm(X, None, X), r'bias has shape \(4, 8\)'),
        (lambda: kernels.layer_norm(X, residual=X[:1]), r'residual has shape \(1, 8\)'),
        (lambda: kernels.layer_norm(X, residual=X.astype('f2')), 'residual is float16'),
        (lambda: kernels.layer_norm(X, begin_norm_axis=2), 'begin_norm_axis 2'),
        (lambda: kernels.layer_norm(X, epsilon=-1), 'epsilon'),
        (lambda: kernels.layer_norm(X[:, :0]), 'nothing to normalise'),
        (lambda: kernels.relu(X.astype('i4')), 'x must be float32.*int32'),
        (lambda: kernels.relu(X, dropout_rate=0.1), 'needs a key'),
        (lambda: kernels.relu(X, dropout_rate=1.5), 'dropout_rate.*1.5'),
        (lambda: kernels.relu(X, dropout_rate=jnp.array(0.1)), 'dropout_rate.*float'),
        (lambda: kernels.relu(X, dropout_rate=0.1, key=jnp.zeros((3, 2), 'u4')), 'one JAX key'),
        (lambda: kernels.relu(X, implementation='cuda'), "implementation.*'cuda'"),
        (lambda: kernels.relu(X, implementation='mosaic_gpu'), 'mosaic_gpu'),
        (lambda: kernels.relu(X.astype('f2'), implementation='mosaic_tpu'), 'no float16'),
        (lambda: kernels.fast_gelu_mul(X, X[0]), r'gate has shape \(8,\)'),
        (lambda: kernels.activation_layer_norm(X, activation='elu'), "activation.*'elu'"),
        (lambda: kernels.activation_layer_norm(X, activation='fast_gelu_mul'), 'needs a gate'),
        (lambda: kernels.activation_layer_norm(X, gate=X), 'takes no gate'),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.skipif(jax.default_backend() == 'tpu', reason='needs a machine without a TPU')
def test_a_named_back_end_never_turns_into_another():
    with pytest.raises((ValueError, AssertionError), match=r'(?i)interpret|TPU|CompilerParams'):
        kernels.relu(X, implementation='mosaic_tpu')


class TestTheSuiteBites:
    """Each test breaks the library on purpose, and expects one of the suite's checks to fail."""

    @pytest.fixture(autouse=True)
    def forget_traces(self):
        kernels.autodiff.apply.clear_cache()
        yield
        kernels.autodiff.apply.clear_cache()

    def test_a_store_without_a_mask(self, monkeypatch):
        store = triton.pltriton.store
        monkeypatch.setattr(triton.pltriton, 'store', lambda ref, value, mask: store(ref, value))
        assert unmasked_accesses(Case('relu'))

    def test_padded_columns_in_a_sum(self, monkeypatch):
        monkeypatch.delattr(triton._PaddedBlock, 'sum')
        with pytest.raises(AssertionError, match='y is wrong'):
            assert_accurate(Case(layer_norm=True), INTERPRETED_TRITON, (9, 300))

    def test_a_missing_gradient_term(self, monkeypatch):
        silu = activations.ACTIVATIONS['silu']
        broken = silu._replace(gradient=lambda x, dy: dy * jax.nn.sigmoid(x))
        monkeypatch.setitem(activations.ACTIVATIONS, 'silu', broken)
        with pytest.raises(AssertionError, match=r'd_\w+ is wrong'):
            assert_accurate(Case('silu'), INTERPRETED_TRITON, (9, 300))

    def test_a_one_pass_variance(self, monkeypatch):
        from tests.kernels.conftest import Backend
        from tests.kernels.test_hard_cases import test_variance_survives_a_large_mean

        def one_pass(block, x, epsilon):
            inverse = jax.lax.rsqrt(block.mean(x * x) - block.mean(x) ** 2 + epsilon)
            return (x - block.mean(x)) * inverse, inverse

        monkeypatch.setattr(recipe, '_normalise', one_pass)
        with pytest.raises(AssertionError):
            test_variance_survives_a_large_mean(Backend('xla'))
