import csv
import json
import logging
import shutil

import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import kernels
import ogbg_molpcba
from ogbg_molpcba import UserError, self_check
from ogbg_molpcba.storage.run import Run
from ogbg_molpcba.training.initial import initial_params
from ogbg_molpcba.training.job import train
from ogbg_molpcba.training.optimizer import make_optimizer, make_schedule
from tests.ogbg_molpcba.support import LABELS, SMILES, flags, records, tiny_config, write_table


def losses(workdir):
    return [record[key] for record in records(workdir) for key in record if key.endswith('loss')]


def test_what_a_run_leaves_behind(finished):
    log = records(finished)
    assert [record['step'] for record in log] == [2, 4, 5, 6, 8, 10, 12]
    scores = {r['step']: r['validation_mean_average_precision'] for r in log if len(r) > 3}
    assert list(scores) == [5, 10, 12]

    results = json.loads((finished / 'results.json').read_text())
    assert results['step'] == max(scores, key=scores.get)
    assert results['validation']['mean_average_precision'] == scores[results['step']]
    assert results['validation']['num_molecules'] == results['test']['num_molecules'] == 16
    assert {results['step'], 12} <= set(Run.open(finished).checkpoints().steps())

    events = EventAccumulator(str(finished)).Reload().Scalars('train_loss')
    assert [(e.step, e.value) for e in events] == [(r['step'], r['train_loss']) for r in log]
    with (finished / 'tasks.csv').open() as file:
        row = list(csv.DictReader(file))[-1]
    assert (row['split'], row['task'], float(row['positives'])) == (
        'test',
        'oxygen',
        LABELS[1::7, 1].sum(),
    )
    assert (finished / 'curves.png').read_bytes().startswith(b'\x89PNG')
    assert (finished / 'splits.csv').read_text().split()[:3] == [
        'row,split',
        '2,validation',
        '3,test',
    ]


@pytest.mark.parametrize('fused', [True, False])
def test_eval_prints_the_runs_results(fused, finished, command):
    printed = json.loads(command('eval', f'--workdir={finished}', *flags(fused=fused)))
    stored = json.loads((finished / 'results.json').read_text())
    assert printed['step'] == stored['step']
    for split in ('validation', 'test'):
        assert printed[split] == pytest.approx(stored[split], rel=1e-5)


def test_eval_refuses_data_that_has_changed_unless_it_is_named(finished, command, tmp_path):
    workdir = shutil.copytree(finished, tmp_path / 'run')
    config = json.loads((workdir / 'config.json').read_text())
    config['dataset'] = str(write_table(tmp_path / 'flipped.csv', 1 - LABELS))
    (workdir / 'config.json').write_text(json.dumps(config))
    with pytest.raises(SystemExit, match=r'labels in .* have changed'):
        command('eval', f'--workdir={workdir}')
    printed = json.loads(command('eval', f'--workdir={workdir}', *flags(dataset=config['dataset'])))
    stored = json.loads((finished / 'results.json').read_text())
    assert printed['test']['roc_auc'] == pytest.approx(1 - stored['test']['roc_auc'])
    everything = flags(dataset=config['dataset'], split='test')
    printed = json.loads(command('eval', f'--workdir={workdir}', *everything))
    assert printed['test']['num_molecules'] == len(SMILES)


def test_fused_and_reference_on_any_number_of_devices_log_the_same(
    short_run, two_devices, tmp_path, monkeypatch
):
    # Unevenly missing labels: a mean over devices would differ from the mean over labels.
    labels = np.where(np.random.default_rng(0).random(LABELS.shape) < 0.4, np.nan, LABELS)
    table = write_table(tmp_path / 'sparse.csv', labels)
    options = {'dropout_rate': 0.0, 'num_train_steps': 6, 'matmul_precision': 'highest'}
    found = []
    for fused, count in [(False, 1), (True, 1), (True, 3), (True, 8)]:
        monkeypatch.setattr(jax, 'devices', lambda count=count: two_devices[:count])
        workdir = tmp_path / f'{fused}-{count}'
        results = train(
            short_run(dataset=table, fused=fused, message_passing_steps=1, **options), workdir
        )
        assert results['num_devices'] == min(count, len(two_devices))
        found.append([*losses(workdir), *results['test'].values()])
    np.testing.assert_allclose(found[1:], [found[0]] * 3, rtol=1e-4)


@pytest.mark.parametrize(
    'options',
    [
        {'model': 'BondNet', 'dtype': 'bfloat16', 'optimizer': 'adamw', 'weight_decay': 0.1},
        {'model': 'BondNet', 'dtype': 'bfloat16', 'fused': False, 'num_mlp_layers': 1},
    ],
    ids=['fused', 'reference'],
)
def test_bfloat16_learns_with_float32_parameters(options, short_run, tmp_path):
    steps = {'num_train_steps': 150, 'eval_every_steps': 150, 'checkpoint_every_steps': 150}
    results = train(
        short_run(**options, **steps, message_passing_steps=1, log_every_steps=150), tmp_path
    )
    assert results['test']['roc_auc'] > 0.85
    assert {x.dtype for x in jax.tree.leaves(Run.open(tmp_path).best_params()[1])} == {
        np.dtype('f4')
    }


def test_regression_with_missing_labels_in_large_units(short_run, tmp_path):
    values = np.array([[1000 + 50 * text.count('C'), 0.1 * len(text)] for text in SMILES])
    table = write_table(tmp_path / 'values.csv', np.where(np.eye(*values.shape), np.nan, values))
    steps = {'num_epochs': 40, 'eval_every_steps': 100, 'checkpoint_every_steps': 100}
    config = short_run(
        dataset=table, model='BondNet', message_passing_steps=1, log_every_steps=100, **steps
    )
    results = train(config, tmp_path / 'run')
    assert records(tmp_path / 'run')[-1]['step'] == 40 * 80 // 16
    errors = ogbg_molpcba.load(tmp_path / 'run').predict(SMILES[1::7]) - values[1::7]
    rmse = np.sqrt([np.mean(errors[:, 0] ** 2), np.mean(errors[1:, 1] ** 2)])
    assert results['test']['rmse'] == pytest.approx(rmse.mean(), rel=1e-3)
    assert rmse[0] < values[:, 0].std() / 2


def test_a_giant_unlabelled_batches_and_a_one_class_validation_split(short_run, tmp_path, caplog):
    labels = np.full(LABELS.shape, np.nan)
    labels[::7], labels[1::7], labels[2:6] = 0, LABELS[1::7], LABELS[2:6]
    table = write_table(tmp_path / 'odd.csv', labels, ['C' * 200] * 3 + SMILES[3:])
    options = {'batch_size': 2, 'message_passing_steps': 1, 'checkpoint_every_steps': 40}
    config = short_run(dataset=table, num_train_steps=40, eval_every_steps=20, **options)
    results = train(config, tmp_path / 'run')
    assert 'Only 0 of 2 tasks' in caplog.text
    assert 'by validation loss' in caplog.text
    log = records(tmp_path / 'run')
    assert None in [record['train_loss'] for record in log]
    assert results['validation']['loss'] == min(r.get('validation_loss', np.inf) for r in log)
    assert results['validation']['roc_auc'] is None


def test_early_stopping_on_the_chosen_metric(short_run, tmp_path):
    # Validation has the opposite labels, so learning makes it worse.
    labels = np.where(np.arange(len(LABELS))[:, None] % 7 == 0, 1 - LABELS, LABELS)
    table = write_table(tmp_path / 'opposite.csv', labels)
    config = short_run(dataset=table, num_train_steps=500, patience=2, best_metric='loss')
    results = train(config, tmp_path / 'run')
    log = records(tmp_path / 'run')
    assert log[-1]['step'] == results['step'] + 10 < 500
    assert results['validation']['loss'] == min(r.get('validation_loss', np.inf) for r in log)
    assert train(config, tmp_path / 'run') == results
    assert records(tmp_path / 'run') == log


def test_warm_up_then_cosine_decay():
    schedule = make_schedule(
        tiny_config(learning_rate=1, schedule='cosine', warmup_fraction=0.2), 100
    )
    np.testing.assert_allclose([*map(schedule, [0, 20, 60, 100])], [0.05, 1, 0.5, 0], atol=1e-6)


def test_clipping_momentum_and_weight_decay():
    params = {'kernel': np.float32([[2]]), 'bias': np.float32([2])}

    def updates(gradient, **keys):
        optimizer = make_optimizer(tiny_config(learning_rate=1, **keys), 10)
        grads, state = jax.tree.map(lambda x: x * 0 + gradient, params), optimizer.init(params)
        for _ in range(2):
            update, state = optimizer.update(grads, state, params)
        return [update['kernel'].item(), update['bias'].item()]

    assert updates(9, optimizer='sgd', momentum=0.5, clip_norm=2**0.5) == pytest.approx([-1.5] * 2)
    assert updates(0, optimizer='adamw', weight_decay=0.1) == pytest.approx([-0.2, 0])


def test_fine_tuning_keeps_the_body_under_a_new_head(finished, short_run, tmp_path):
    from ogbg_molpcba.data.sources import load_dataset

    config = short_run(init_from=finished, label_columns='oxygen', num_classes=1)
    start = initial_params(config, load_dataset(config))['params']
    source = Run.open(finished).best_params()[1]['params']
    assert start.pop('Dense_1')['kernel'].shape == (16, 1)
    del source['Dense_1']
    jax.tree.map(np.testing.assert_array_equal, start, source)
    assert train(config, tmp_path / 'tuned')['test']['num_scored_tasks'] == 1
    with pytest.raises(UserError, match=r'--config\.latent_size=16'):
        train(short_run(init_from=finished, latent_size=8), tmp_path)


def test_profile_leaves_a_trace(short_run, tmp_path):
    train(short_run(profile=True, num_train_steps=4), tmp_path)
    assert list(tmp_path.glob('plugins/profile/*/*.xplane.pb'))


class TestSelfCheck:
    @pytest.fixture(autouse=True)
    def as_on_an_accelerator(self, monkeypatch, caplog):
        monkeypatch.setattr(self_check, 'CHECKED_PLATFORMS', (jax.default_backend(),))
        caplog.set_level(logging.INFO, 'ogbg_molpcba')

    def test_right_kernels_pass(self, short_run, tmp_path, caplog):
        train(short_run(num_train_steps=1), tmp_path)
        assert 'agrees with the reference' in caplog.text

    def test_a_wrong_gradient_stops_training_before_its_first_step(
        self, short_run, tmp_path, monkeypatch
    ):
        right = kernels.layer_norm

        def wrong(x, scale, *rest, **options):
            return right(x, jax.lax.stop_gradient(scale), *rest, **options)

        monkeypatch.setattr(kernels, 'layer_norm', wrong)
        with pytest.raises(UserError, match=r'gradient of LayerNorm_0\.scale.*self_check=False'):
            train(short_run(), tmp_path)
        assert not (tmp_path / 'metrics.jsonl').exists()

    def test_a_wrong_dropout_mask_stops_training(self, short_run, tmp_path, monkeypatch):
        right = kernels.relu

        def wrong(x, *, key=None, **options):
            is_plain = key is None or options['implementation'] == 'reference'
            return right(x, key=key if is_plain else jax.random.fold_in(key, 1), **options)

        monkeypatch.setattr(kernels, 'relu', wrong)
        with pytest.raises(UserError, match='with dropout'):
            train(short_run(), tmp_path)

    def test_wrong_logits_stop_evaluation_unless_the_check_is_off(
        self, finished, command, monkeypatch
    ):
        monkeypatch.setattr(kernels, 'relu', kernels.gelu)
        with pytest.raises(SystemExit, match=r'differs from the reference.*logits'):
            command('eval', f'--workdir={finished}')
        assert 'roc_auc' in command('eval', f'--workdir={finished}', *flags(self_check=False))
