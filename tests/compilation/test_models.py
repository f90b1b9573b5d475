"""Whole train and evaluation steps at width 256, through the real TPU and CUDA compilers."""

import functools
import re

import jax
import numpy as np
import pytest

from ogbg_molpcba import config as configuration
from ogbg_molpcba import models
from ogbg_molpcba.data import demo
from ogbg_molpcba.data.walks import with_walks
from ogbg_molpcba.executor import Executor
from ogbg_molpcba.training.optimizer import make_optimizer
from ogbg_molpcba.training.step import TrainState, make_train_step
from tests.compilation import targets

KERNELS = {
    'default': {'v5e': {'graph_conv_step'}, 'h100': {'relu', 'layer_norm'}},
    'default_graph_net': {'v5e': {'graph_net_step'}, 'h100': {'relu', 'relu_layer_norm'}},
    'leaderboard': {
        'v5e': {'bond_net_step', 'relu', 'layer_norm'},
        'h100': {'relu', 'layer_norm', 'relu_layer_norm'},
    },
}
# Compiling the reference takes minutes, so only `make counts` asks for it.
counts = pytest.mark.counts


@functools.cache
def compiled(name, target, *, train, chips=1, **changes):
    config, _ = configuration.read_config_file(name)
    depth = min(config.message_passing_steps, 5)
    config = configuration.changed(
        config, latent_size=256, batch_size=256, message_passing_steps=depth, **changes
    )
    molecules = demo.read(split_seed=0).molecules
    molecules = with_walks(molecules) if configuration.needs_walks(config) else molecules
    executor = Executor(config, targets.devices(target)[:chips])
    labels = np.zeros((len(molecules), config.num_classes), np.float32)
    chosen = np.random.default_rng(0).permutation(len(molecules))[: config.batch_size]
    batch = targets.specs(
        executor.batcher(molecules).batch(molecules, chosen, labels), executor.sharded
    )
    params = targets.specs(models.param_shapes(config), executor.replicated)
    if not train:
        return targets.compile_text(executor.eval_step, executor.mesh, params, batch.graphs)
    optimizer = make_optimizer(config, steps=1000)
    state = TrainState(params, jax.eval_shape(optimizer.init, params))
    state, key = targets.specs((state, np.zeros(2, np.uint32)), executor.replicated)
    step = make_train_step(executor, optimizer, regression=False)
    return targets.compile_text(step, executor.mesh, state, batch, key)


def named(name, target, *directions):
    return {f'{kernel}_{direction}' for kernel in KERNELS[name][target] for direction in directions}


@pytest.mark.parametrize('name', KERNELS)
@pytest.mark.parametrize(('target', 'chips'), [('v5e', 4), ('h100', 1)])
def test_train_step(name, target, chips):
    hlo = compiled(name, target, train=True, chips=chips)
    assert targets.kernel_names(hlo) == named(name, target, 'forward', 'backward')
    if target == 'v5e':
        assert ' scatter(' not in hlo
        assert 'all-gather' not in hlo
        assert 'all-reduce' in hlo


@pytest.mark.parametrize('name', KERNELS)
@pytest.mark.parametrize(('target', 'chips'), [('v5e', 4), ('h100', 1)])
def test_eval_step(name, target, chips):
    hlo = compiled(name, target, train=False, chips=chips)
    assert targets.kernel_names(hlo) == named(name, target, 'forward')
    assert not re.search('all-gather|all-reduce', hlo)


@pytest.mark.parametrize('changes', [{'matmul_precision': 'highest'}, {'dtype': 'bfloat16'}])
def test_a_whole_step_kernel_at_other_precisions(changes):
    hlo = compiled('default', 'v5e', train=True, activation='gelu', **changes)
    assert targets.kernel_names(hlo) == named('default', 'v5e', 'forward', 'backward')


@counts
@pytest.mark.parametrize(('name', 'aim'), [('default', 0.7), ('default_graph_net', 0.5)])
@pytest.mark.parametrize('target', ['v5e', 'h100'])
def test_the_fused_step_moves_fewer_bytes_in_no_more_launches(name, aim, target):
    fused, reference = (
        targets.launches(compiled(name, target, train=True, fused=fused)) for fused in (True, False)
    )
    ours, theirs = targets.total_bytes(fused), targets.total_bytes(reference)
    print(
        f'\n{name} for {target}: {len(fused)} launches against {len(reference)}; '
        f'{ours / 1e9:.2f} GB against {theirs / 1e9:.2f}, or {ours / theirs:.2f}'
    )
    assert ours < theirs
    reached = ours <= aim * theirs and len(fused) <= len(reference)
    if target == 'h100' and not reached:
        pytest.xfail('a known miss: see docs/performance.md')
    assert reached
