import functools
import json

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

import kernels
from ogbg_molpcba import Predictor, default_config, models
from ogbg_molpcba import config as configuration
from ogbg_molpcba.benchmark.stock_operations import StockOperations
from ogbg_molpcba.data.features import featurise
from ogbg_molpcba.data.walks import with_walks
from ogbg_molpcba.executor import Executor
from ogbg_molpcba.self_check import differences, relative_difference
from ogbg_molpcba.training.step import gradient
from tests.ogbg_molpcba.support import FIXTURES, LABELS, SMILES, random_params, tiny_config

MODELS = ['GraphConvNet', 'GraphNet', 'BondNet']
AWKWARD = ['C', '[Na+].[Cl-]', 'C' * 200, 'F[U](F)(F)(F)(F)(F)(F)(F)(F)(F)(F)F', *SMILES[:8]]


def awkward(config):
    molecules = featurise(AWKWARD).molecules
    return with_walks(molecules) if configuration.needs_walks(config) else molecules


def fused_against_reference(config):
    fused, reference = (
        configuration.changed(config, fused=fused, matmul_precision='highest')
        for fused in (True, False)
    )
    found = differences(
        Executor(fused),
        Executor(reference),
        random_params(config),
        awkward(config),
        LABELS[: len(AWKWARD)],
    )
    return max(found.values())


@pytest.mark.optimised
@pytest.mark.parametrize('fused', [True, False])
@pytest.mark.parametrize('path', sorted(FIXTURES.glob('golden/*.npz')), ids=lambda path: path.stem)
def test_logits_loss_and_gradients_match_the_flax_example(path, fused):
    golden = np.load(path)
    options = json.loads(str(golden['config']))
    config = default_config(**options, fused=fused, batch_size=8, matmul_precision='highest')
    params = unflatten_dict({k: golden[k] for k in golden if k.startswith('params/')}, sep='/')
    smiles = golden['smiles'].tolist()
    assert relative_difference(Predictor(config, params).logits(smiles), golden['logits']) < 1e-4

    executor, molecules = Executor(config), featurise(smiles).molecules
    batch = executor.batcher(molecules).batch(molecules, np.arange(8), golden['labels'])
    grads, totals = jax.jit(lambda *x: gradient(executor, False, *x))(params, batch)
    assert totals.loss / totals.labels == pytest.approx(golden['loss'], rel=1e-4)
    for name, grad in flatten_dict(grads['params'], sep='/').items():
        assert relative_difference(grad, golden[f'grads/{name}']) < 1e-4, name


@pytest.mark.parametrize(('name', 'size'), [('default', 695_936), ('default_graph_net', 3_652_992)])
def test_number_of_parameters(name, size):
    shapes = models.param_shapes(configuration.read_config_file(name)[0])
    assert sum(x.size for x in jax.tree.leaves(shapes)) == size


@pytest.mark.parametrize(
    'options',
    [
        {'model': 'GraphConvNet', 'activation': 'squared_relu', 'add_virtual_node': True},
        {'model': 'GraphConvNet', 'activation': 'tanh', 'add_undirected_edges': False},
        {'model': 'GraphConvNet', 'layer_norm': False, 'skip_connections': False},
        {
            'model': 'GraphNet',
            'activation': 'fast_gelu_mul',
            'add_self_loops': False,
            'num_mlp_layers': 1,
        },
        {'model': 'GraphNet', 'activation': 'silu', 'layer_norm': False, 'num_mlp_layers': 1},
        {'model': 'GraphNet', 'skip_connections': False, 'use_edge_model': False},
        {'model': 'BondNet', 'activation': 'gelu', 'num_mlp_layers': 1},
        {'model': 'BondNet', 'activation': 'fast_gelu_mul', 'add_virtual_node': True},
    ],
    ids=lambda options: '-'.join(map(str, options.values())),
)
def test_fused_equals_reference(options):
    assert fused_against_reference(tiny_config(**options)) < 1e-4


@pytest.mark.parametrize(
    ('platform', 'options', 'kernel'),
    [
        ('tpu', {'model': 'GraphConvNet', 'latent_size': 128}, 'graph_conv_step'),
        ('tpu', {'model': 'GraphNet', 'latent_size': 128, 'num_mlp_layers': 1}, 'graph_net_step'),
        (
            'tpu',
            {'model': 'BondNet', 'latent_size': 128, 'activation': 'fast_gelu_mul'},
            'bond_net_step',
        ),
        ('tpu', {'model': 'GraphConvNet'}, 'layer_norm'),
        ('gpu', {'model': 'GraphConvNet'}, 'layer_norm'),
        ('gpu', {'model': 'GraphNet', 'num_mlp_layers': 1}, 'relu_layer_norm'),
        ('gpu', {'model': 'BondNet'}, 'relu_layer_norm'),
    ],
)
def test_the_accelerators_path_in_the_interpreter(platform, options, kernel):
    implementation = {'tpu': 'mosaic_tpu', 'gpu': 'triton'}[platform]
    config = tiny_config(implementation=implementation, **options)
    molecules, params = awkward(config), random_params(config)
    tiles = Executor(config).batcher(molecules).batch(molecules, np.arange(len(molecules)))
    weights = np.where(tiles.molecule >= 0, np.cos(tiles.molecule), 0)[..., None]

    def results(config, **options):
        def loss(params):
            logits, _ = models.forward(config, params, tiles.graphs, jax.random.key(0), **options)
            return (logits * weights).sum()

        with jax.default_matmul_precision('highest'):
            traced = jax.jit(jax.value_and_grad(loss)).trace(params)
            return traced.lower().compile()(params), str(traced.jaxpr)

    found, program = results(config, platform=platform, interpret=True)
    expected, _ = results(configuration.changed(config, implementation='reference'))
    assert f'{kernel}_backward' in program
    assert max(jax.tree.leaves(jax.tree.map(relative_difference, found, expected))) < 1e-4


@pytest.mark.parametrize('fused', [True, False])
@pytest.mark.parametrize('model', MODELS)
def test_logits_do_not_depend_on_neighbours_or_padding(model, fused):
    config = tiny_config(model=model, fused=fused, add_virtual_node=True, batch_size=4)
    config.matmul_precision = 'highest'
    predictor = Predictor(config, random_params(config))
    smiles = ['C', '[Na+].[Cl-]', 'CCO', 'c1ccccc1O', 'CC(C)N', 'O']
    alone = np.concatenate([predictor.logits([text]) for text in smiles])
    np.testing.assert_allclose(predictor.logits(smiles), alone, atol=1e-5)
    np.testing.assert_allclose(predictor.logits(smiles[::-1])[::-1], alone, atol=1e-5)


@pytest.mark.parametrize(
    ('model', 'option'),
    [
        *[
            ('GraphConvNet', o)
            for o in ('add_virtual_node', 'add_undirected_edges', 'add_self_loops')
        ],
        *[(model, o) for model in MODELS[:2] for o in ('skip_connections', 'layer_norm')],
        ('GraphNet', 'use_edge_model'),
    ],
)
def test_each_boolean_option_has_its_effect(model, option):
    def run(value):
        config = tiny_config(model=model, message_passing_steps=1, **{option: value})
        params = random_params(config)
        return list(params['params']), Predictor(config, params).logits(SMILES[:4])

    (names_on, on), (names_off, off) = run(True), run(False)
    assert relative_difference(on, off) > 1e-3
    dropped = {name.partition('_')[0] for name in set(names_on) - set(names_off)}
    assert dropped == {'layer_norm': {'LayerNorm'}, 'use_edge_model': {'MLP'}}.get(option, set())


@pytest.mark.parametrize('fused', [True, False])
def test_padding_cannot_overflow_in_a_deep_network_without_layer_norm(fused):
    options = {'layer_norm': False, 'message_passing_steps': 12, 'num_mlp_layers': 1}
    config = tiny_config(model='GraphNet', fused=fused, batch_size=512, **options)
    executor, molecules = Executor(config), featurise(['CC', 'CCCCCCCCCCCC']).molecules
    batch = executor.batcher(molecules).batch(molecules, np.array([0]), LABELS[:2])
    grads, _ = jax.jit(lambda *x: gradient(executor, False, *x))(random_params(config), batch)
    assert all(np.isfinite(grad).all() for grad in jax.tree.leaves(grads))


def test_dropout_is_independent_across_layers_steps_tiles_and_devices(monkeypatch):
    from ogbg_molpcba import executor as executor_module
    from ogbg_molpcba.training.optimizer import make_optimizer
    from ogbg_molpcba.training.step import TrainState, make_train_step

    masks, relu = [], kernels.relu

    def spy(x, *, key, **options):
        ones = np.ones((64, 256), np.float32)
        jax.debug.callback(masks.append, relu(ones, dropout_rate=0.5, key=key) > 0)
        return relu(x, key=key, **options)

    monkeypatch.setattr(kernels, 'relu', spy)
    monkeypatch.setitem(executor_module._TILE_NODES, 'cpu', 60)
    config, molecules = tiny_config(), featurise(SMILES).molecules
    executor = Executor(config, jax.local_devices())
    batch = executor.batcher(molecules).batch(molecules, np.arange(16), LABELS)
    optimizer, params = make_optimizer(config, 2), random_params(config)
    state = executor.replicate(TrainState(params, optimizer.init(params)))
    step = make_train_step(executor, optimizer, regression=False)
    for _ in range(2):
        state, _ = jax.block_until_ready(step(state, executor.shard(batch), jax.random.key(0)))

    calls = len(batch.molecule) if executor.platform == 'cpu' else executor.mesh.size
    assert len(masks) == 2 * calls * 4
    signs = 2.0 * np.reshape(masks, (len(masks), -1)) - 1
    correlations = (signs @ signs.T)[np.triu_indices(len(masks), 1)] / np.sqrt(signs.shape[1])
    assert np.abs(correlations).max() < 5


@pytest.mark.parametrize('name', ['default', 'default_graph_net'])
def test_the_benchmarks_peer_has_as_many_parameters(name):
    peer = pytest.importorskip('ogbg_molpcba.benchmark.peer', exc_type=ImportError)
    config, _ = configuration.read_config_file(name)
    ours = sum(x.size for x in jax.tree.leaves(models.param_shapes(config)))
    assert sum(x.numel() for x in peer.make_model(config).parameters()) == ours


@pytest.mark.parametrize('model', MODELS)
def test_the_benchmarks_stock_operations_compute_what_the_kernels_do(model):
    config = tiny_config(model=model, message_passing_steps=1, matmul_precision='highest')
    molecules, params = awkward(config), random_params(config)
    tiles = Executor(config).batcher(molecules).batch(molecules, np.arange(4)).graphs
    found, expected = (
        jax.jit(functools.partial(models.forward, config, operations=operations))(params, tiles)[0]
        for operations in (StockOperations(), kernels)
    )
    assert relative_difference(found, expected) < 1e-4
