import json
import os
import pty
import statistics
import subprocess
import sys
import termios
from pathlib import Path

import pytest

from ogbg_molpcba import config as configuration
from tests.ogbg_molpcba.support import ROOT, flags, start


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        ('--config=test --config.latent_sise=3', "'latent_sise'. Did you mean 'latent_size'"),
        ('--config=test --config.batch_size=0', 'batch_size must be above 0'),
        ('--config=test --config.batch_size=1.5', 'batch_size must be a whole number'),
        ('--config=test --config.learning_rate=nan', 'learning_rate'),
        ('--config=test --config.dropout_rate=1', 'dropout_rate'),
        ('--config=test --config.fused=maybe', 'True or False'),
        ('--config=test --config.model=GCN', "one of 'GraphConvNet'"),
        ('--config=test --config.weight_decay=0.1', 'adamw'),
        ('--config=test --config.best_metric=rmse', 'not a score for classification'),
        ('--config=test --config.implementation=mosaic_gpu --config.latent_size=8', 'mosaic_gpu'),
        ('--config=test --config.dataset=absent.csv', "'absent.csv' is not a file"),
        ('--config=test --config.dataset=ogbg_molhvi', "Did you mean 'ogbg_molhiv'"),
        ('--config=test --config.dataset=.', 'not an OGB folder'),
        ('--config=test --config.label_columns=y', 'is for tables'),
        ('--config=test --seeds=1,1', 'different seeds'),
        ('--config=test --num_processes=2', 'go together'),
        ('--config=test --wrokdir=x', 'unrecognized'),
        ('--config=absent.py', 'no config file absent.py'),
        ('sweep --config=test', 'no sweep'),
        ('eval --workdir=absent', 'does not exist'),
        ('eval', '--workdir'),
        ('export --workdir=absent --output=.', 'is a folder'),
    ],
)
def test_a_mistake_gives_one_message_and_leaves_nothing(arguments, message, command):
    with pytest.raises(SystemExit, match=message):
        command(*arguments.split())
    assert not list(Path().iterdir())


def test_a_mistake_has_no_traceback_and_a_non_zero_exit():
    process = start('--config=test', '--config.fusd=False')
    output, log = process.communicate()
    assert (process.returncode, output) == (1, '')
    assert log == "Error: Unknown config key 'fusd'. Did you mean 'fused'?\n"


def test_eval_cannot_change_the_model(finished, command):
    with pytest.raises(SystemExit, match='add_self_loops was fixed'):
        command('eval', '--workdir', finished, '--noconfig.add_self_loops')


@pytest.mark.parametrize('path', sorted(ROOT.glob('configs/*.py')), ids=lambda path: path.stem)
def test_shipped_configs_load_by_path_and_by_name(path):
    assert (
        configuration.read_config_file(str(path))[0] == configuration.read_config_file(path.stem)[0]
    )


def test_a_missing_key_has_the_flax_examples_value():
    flax = {
        'optimizer': 'adam',
        'learning_rate': 1e-3,
        'batch_size': 256,
        'num_train_steps': 100_000,
        'log_every_steps': 100,
        'eval_every_steps': 1_000,
        'checkpoint_every_steps': 10_000,
        'dropout_rate': 0.1,
        'add_virtual_node': False,
        'add_undirected_edges': True,
        'add_self_loops': True,
        'skip_connections': True,
    }
    Path('empty.py').write_text('def get_config():\n    return {}\n')
    for name in ('empty.py', 'default'):
        assert flax.items() <= configuration.read_config_file(name)[0].to_dict().items()


def test_the_shipped_sweep_has_every_combination():
    settings = []
    configuration.read_config_file('hparam_sweep')[1]['sweep'](lambda **x: settings.append(x))
    assert len({tuple(setting.items()) for setting in settings}) == 32


def test_a_config_without_our_keys_runs_and_the_same_command_resumes(short_run, command, caplog):
    Path('old.py').write_text(
        'import ml_collections\n'
        'def get_config():\n'
        '    return ml_collections.ConfigDict({"optimizer": "adam", "num_classes": 128})\n'
    )
    keys = short_run(num_train_steps=2).to_dict()
    del keys['num_classes']
    arguments = ['--config', 'old.py', *flags(**keys)]
    command(*arguments)
    assert 'Fused run; back end: ' in caplog.text
    [workdir] = Path('runs').glob('old-*')
    assert json.loads((workdir / 'config.json').read_text())['num_classes'] == 2
    command(*arguments)
    assert 'Resuming from step 2' in caplog.text
    command(*arguments, '--config.fused', 'False')
    assert 'Reference run' in caplog.text

    table = command('compare', '--workdir', *Path('runs').iterdir())
    assert sorted(line.split('|')[3].strip() for line in table.splitlines()[2:4]) == [
        'False',
        'True',
    ]
    assert Path('comparison.png').exists()


def test_several_seeds_give_a_mean_and_a_standard_deviation(short_run, command):
    keys = short_run(num_train_steps=2).to_dict()
    table = command('--config=default', '--workdir=seeds', '--seeds=0,1', *flags(**keys))
    results = [json.loads(path.read_text()) for path in Path('seeds').glob('*/results.json')]
    scores = [each['test']['mean_average_precision'] for each in results]
    summary = json.loads(Path('seeds/summary.json').read_text())
    assert summary['mean']['test mean AP'] == pytest.approx(statistics.mean(scores))
    assert summary['std']['test mean AP'] == pytest.approx(statistics.stdev(scores))
    assert summary['std']['test mean AP'] > 0
    assert '| std' in table


def test_a_sweep_ends_in_a_table_with_the_best_first(short_run, command):
    Path('mine.py').write_text(
        'def get_config():\n    return {}\n'
        'def sweep(add):\n    add(seed=0)\n    add(seed=1)\n    add(seed=2)\n'
    )
    keys = short_run(num_train_steps=2).to_dict()
    header, _, *rows = command(
        'sweep', '--config=mine.py', '--workdir=s', *flags(**keys | {'best_metric': 'roc_auc'})
    ).splitlines()
    assert header.split('|')[4].strip() == 'validation ROC-AUC'
    scores = [float(row.split('|')[4]) for row in rows]
    assert scores == sorted(set(scores), reverse=True)
    assert len(Path('s/sweep.csv').read_text().splitlines()) == 4


def test_a_terminal_gets_a_progress_bar(short_run):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    arguments = [
        sys.executable,
        ROOT / 'main.py',
        '--config=default',
        *flags(**short_run().to_dict()),
    ]
    environment = os.environ | {'JAX_NUM_CPU_DEVICES': '2'}
    with (
        subprocess.Popen(arguments, stderr=theirs, env=environment),
        os.fdopen(ours, 'rb', 0) as screen,
    ):
        os.close(theirs)
        shown = b''
        while b'Results:' not in shown:
            shown += screen.read(4096)
    for part in (b'Training: 100%', b'left', b'loss 0.', b'molecules/s'):
        assert part in shown


def test_benchmark_reports_both_sides(short_run):
    keys = short_run(message_passing_steps=1).to_dict()
    process = start(
        'benchmark',
        '--config=default',
        '--steps=2',
        '--output=b.json',
        '--breakdown',
        '--plot=b.png',
        *flags(**keys),
    )
    table, log = process.communicate()
    assert process.returncode == 0, log
    report = json.loads(Path('b.json').read_text())
    ratio = report['reference']['step_seconds'] / report['fused']['step_seconds']
    assert f'{ratio:.2f}x' in table
    assert 0 < report['gradient_difference'] < 1e-4
    assert report['logit_difference'] < 1e-5
    assert 'with stock operations' in table
    assert Path('b.png').read_bytes().startswith(b'\x89PNG')
