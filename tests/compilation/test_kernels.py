"""Every kernel, forward and backward, through the real TPU and CUDA compilers."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import kernels
from kernels.backends import mosaic_gpu, mosaic_tpu, triton
from tests.compilation.targets import compile_for, kernel_names, launches, total_bytes

BACKENDS = [('v5e', 'auto'), ('v6e', 'auto'), ('h100', 'auto'), ('h100', 'mosaic_gpu')]
KEY = jax.ShapeDtypeStruct((2,), jnp.uint32)


def with_gradient(function):
    def both(cotangent, key, *arguments):
        y, backward = jax.vjp(lambda *x: function(key, *x), *arguments)
        return y, backward(cotangent)

    return both


def compile_chain(target, function, shape, dtype):
    rows, vector = jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct(shape[-1:], 'float32')
    return compile_for(target, with_gradient(function), rows, KEY, rows, rows, vector, vector)


def chain(activations, implementation):
    """LayerNorm, and each activation alone and fused with it, with every optional operand."""

    def function(key, x, other, scale, bias):
        backend = {'implementation': implementation}
        x = kernels.layer_norm(x, scale, bias, residual=other, **backend)
        for name in activations:
            options = {'bias': bias, 'dropout_rate': 0.1, 'key': key, **backend}
            if name == 'fast_gelu_mul':
                options |= {'gate': other, 'gate_bias': scale}
            y, activated = kernels.activation_layer_norm(
                getattr(kernels, name)(x, **options),
                activation=name,
                residual=x,
                scale=scale,
                offset=bias,
                return_activated=True,
                **options,
            )
            x = y * activated
        return x

    return function


def names_in_chain(activations):
    names = ['layer_norm', *activations, *(f'{name}_layer_norm' for name in activations)]
    return {f'{name}_{direction}' for name in names for direction in ('forward', 'backward')}


@pytest.mark.parametrize(
    ('target', 'implementation', 'dtype'),
    [
        (*backend, dtype)
        for backend in BACKENDS
        for dtype in ('float32', 'bfloat16', 'float16')
        if dtype != 'float16' or backend[0] == 'h100'
    ],
)
def test_every_kernel(target, implementation, dtype):
    hlo = compile_chain(target, chain(kernels.ACTIVATIONS, implementation), (6660, 256), dtype)
    assert kernel_names(hlo) == names_in_chain(kernels.ACTIVATIONS)


@pytest.mark.parametrize(
    ('target', 'implementation', 'shape'),
    [
        *[
            ('v5e', 'auto', shape)
            for shape in [(1, 1), (9, 3), (1000, 300), (99, mosaic_tpu.MAX_WIDTH)]
        ],
        *[
            ('h100', 'auto', shape)
            for shape in [(1, 1), (9, 3), (1000, 300), (99, triton.MAX_WIDTH)]
        ],
        *[
            ('h100', 'mosaic_gpu', shape)
            for shape in [(1, 128), (999, 384), (99, mosaic_gpu.MAX_WIDTH)]
        ],
    ],
    ids=str,
)
def test_awkward_shapes_and_the_widest_row(target, implementation, shape):
    # The gated activation has the most operands, so it needs the most on-chip memory.
    hlo = compile_chain(target, chain(['fast_gelu_mul'], implementation), shape, 'float32')
    assert kernel_names(hlo) == names_in_chain(['fast_gelu_mul'])


@pytest.mark.parametrize(('target', 'implementation'), [BACKENDS[0], *BACKENDS[2:]])
def test_under_vmap_and_checkpoint(target, implementation):
    def function(key, x, other, scale, bias):
        mapped = jax.vmap(jax.checkpoint(chain(['gelu'], implementation)), (0, 0, 0, 0, None))
        return mapped(jax.random.split(key, 3), x, other, jnp.stack([scale] * 3), bias)

    hlo = compile_chain(target, function, (3, 100, 256), 'float32')
    assert kernel_names(hlo) == names_in_chain(['gelu'])


@pytest.mark.parametrize(('target', 'implementation'), [BACKENDS[0], *BACKENDS[2:]])
def test_under_a_shard_map_that_checks_varying_axes(target, implementation):
    rows, everywhere = jax.P('x'), jax.P()
    specs = {'in_specs': (everywhere, rows, rows, everywhere, everywhere), 'out_specs': rows}
    function = jax.shard_map(chain(['gelu'], implementation), **specs)
    hlo = compile_chain(target, function, (512, 256), 'float32')
    assert kernel_names(hlo) == names_in_chain(['gelu'])


@pytest.mark.parametrize(
    ('target', 'shape', 'dtype'),
    [
        ('v5e', (64, 256), 'float16'),
        ('v5e', (8, 40_000), 'float32'),
        ('h100', (8, 40_000), 'float32'),
    ],
    ids=str,
)
def test_auto_leaves_to_xla_what_no_kernel_supports(target, shape, dtype):
    assert not kernel_names(compile_chain(target, chain([], 'auto'), shape, dtype))


@pytest.mark.parametrize('rows', [6_656, 33_280])
def test_residual_layer_norm_moves_fewer_bytes_than_xla_on_an_h100(rows):
    def stock(key, x, residual, scale, bias):
        return nn.LayerNorm().apply({'params': {'scale': scale, 'bias': bias}}, x + residual)

    def counted(function):
        def both(cotangent, key, *arguments):
            y, backward = jax.vjp(lambda *x: function(key, *x), *arguments)
            # As in a network, the cotangent arrives only after y is made.
            y, cotangent = jax.lax.optimization_barrier((y, cotangent))
            d_x, _, *d_params = backward(cotangent)
            return y, d_x, d_params  # the residual's gradient is x's, which both sides would copy

        x, vector = jax.ShapeDtypeStruct((rows, 256), 'f4'), jax.ShapeDtypeStruct((256,), 'f4')
        return launches(compile_for('h100', both, x, KEY, x, x, vector, vector))

    ours, theirs = counted(chain([], 'auto')), counted(stock)
    ratio = total_bytes(ours) / total_bytes(theirs)
    print(f'\n{rows} rows: {len(ours)} launches against {len(theirs)}; {ratio:.2f} of the bytes')
    assert len(ours) < len(theirs)
    assert ratio < 1
    # The least there is: x, residual and y forward; x, residual, dy and dx backward.
    assert total_bytes(ours) < 1.05 * 7 * rows * 256 * 4
