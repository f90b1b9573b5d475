"""Runs that are stopped, damaged, moved or shared among processes."""

import csv
import json
import shutil
import signal
import socket
import time

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ogbg_molpcba
from ogbg_molpcba import UserError
from ogbg_molpcba import config as configuration
from ogbg_molpcba.data import cache
from ogbg_molpcba.data.sources import data_dir
from ogbg_molpcba.storage import checkpoints
from ogbg_molpcba.storage.logs import read_records
from ogbg_molpcba.storage.reports import compare
from ogbg_molpcba.storage.run import Run, exclusively
from ogbg_molpcba.training.job import train
from tests.ogbg_molpcba.support import FIXTURES, LABELS, finish, flags, records, start, write_table


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / 'moved')


def arguments(config, workdir):
    return ['--config=default', f'--workdir={workdir}', *flags(**config.to_dict())]


def assert_same_run(found, expected):
    ours, theirs = (Run.open(folder).checkpoints().latest() for folder in (found, expected))
    np.testing.assert_equal(ours._asdict(), theirs._asdict())
    assert records(found) == records(expected)
    assert (found / 'results.json').read_text() == (expected / 'results.json').read_text()
    events = EventAccumulator(str(found)).Reload().Scalars('train_loss')
    assert [event.step for event in events] == [record['step'] for record in records(expected)]


def wait_until(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.mark.optimised
def test_stopped_again_and_again_equals_never_stopped(short_run, tmp_path):
    config = short_run(num_train_steps=70, log_every_steps=4, eval_every_steps=10)
    finish(start(*arguments(config, tmp_path / 'whole')))
    workdir = tmp_path / 'stopped'

    def saving(after):
        names = [path.name for path in workdir.glob('checkpoints/*tmp*')]
        return any(int(name.partition('.')[0]) > after for name in names)

    def saved(step):
        return max(checkpoints.Checkpoints(workdir / 'checkpoints').steps(), default=0) >= step

    def logged(step):
        return f'"step": {step},' in (workdir / 'metrics.jsonl').read_text()

    for moment, number in [
        (lambda: saving(after=0), signal.SIGKILL),
        (lambda: saved(9), signal.SIGKILL),
        (lambda: logged(20), signal.SIGKILL),
        (lambda: saving(after=28), signal.SIGKILL),
        (lambda: logged(40), signal.SIGINT),
        (lambda: logged(52), signal.SIGTERM),
    ]:
        process = start(*arguments(config, workdir))
        wait_until(moment, process)
        process.send_signal(number)
        _, log = process.communicate(timeout=200)
        if number != signal.SIGKILL:
            assert process.returncode == 128 + number
            assert f'saved at step {Run.open(workdir).checkpoints().steps()[-1]}.' in log
            assert 'Traceback' not in log
    finish(start(*arguments(config, workdir)))
    assert_same_run(workdir, tmp_path / 'whole')
    assert list((data_dir(config) / 'compiled').glob('jit_train_step-*'))


@pytest.mark.parametrize('damage', [lambda x: x[: len(x) // 2], lambda x: x[:-999] + bytes(999)])
def test_a_damaged_latest_checkpoint_falls_back(damage, copy, finished, short_run, caplog):
    for data in (copy / 'checkpoints/12').rglob('d/*'):
        data.write_bytes(damage(data.read_bytes()))
    train(short_run(), copy)
    assert 'is damaged' in caplog.text
    assert 'Falling back' in caplog.text
    assert_same_run(copy, finished)


def test_a_damaged_best_checkpoint_gives_way_to_the_latest(tmp_path, caplog):
    store = checkpoints.Checkpoints(tmp_path)
    for step in (1, 2):
        store.save(step, {'x': np.array([step])}, checkpoints.Selection(step=1, score=0.5))
    assert store.best().step == 1
    (tmp_path / '1/manifest.ocdbt').write_bytes(b'')
    assert store.best().step == 2
    assert 'in place of the best' in caplog.text


def test_a_spoilt_line_of_the_log_is_passed_over(copy, finished):
    with (copy / 'metrics.jsonl').open('ab') as log:
        log.write(b'\0\0\xff{"step": 13}\n{"step": 1')
    assert read_records(copy) == read_records(finished)


def test_a_folder_of_other_files_is_not_overwritten(short_run, tmp_path):
    before = write_table(tmp_path / 'splits.csv').read_text()
    with pytest.raises(UserError, match=r'would overwrite .*splits\.csv'):
        train(short_run(), tmp_path)
    assert (tmp_path / 'splits.csv').read_text() == before


def test_a_full_disk_loses_no_checkpoint(copy, short_run):
    import resource

    before = Run.open(copy).checkpoints().steps()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    store = Run.open(copy).checkpoints()
    state = store.latest()
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))  # real writes fail part-way
    try:
        with pytest.raises(UserError, match='Cannot save step 13'):
            store.save(13, state.arrays, state.best)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert store.steps() == before
    train(short_run(num_train_steps=13), copy)
    assert store.latest().step == 13


def test_a_non_finite_loss_names_the_step_and_keeps_the_state_before(short_run, tmp_path):
    with pytest.raises(UserError, match='not finite at step 2') as error:
        train(short_run(learning_rate=1e30), tmp_path)
    assert 'after step 1 is saved' in str(error.value)
    latest = Run.open(tmp_path).checkpoints().latest()
    assert latest.step == 1
    assert all(np.isfinite(x).all() for x in latest.arrays.values())


def test_another_model_or_other_data_is_refused_by_name(copy, short_run, tmp_path):
    before = (copy / 'config.json').read_text()
    flipped = write_table(tmp_path / 'flipped.csv', 1 - LABELS)
    for changes, message in [
        ({'latent_size': 8, 'seed': 1}, 'latent_size was 16 and is now 8; seed was 0'),
        ({'dataset': flipped}, 'data differs in its labels'),
        ({'split': 'random'}, 'data differs in its splits'),
        ({'num_train_steps': 3}, 'already at step 12'),
    ]:
        with pytest.raises(UserError, match=message):
            train(short_run(**changes), copy)
    assert (copy / 'config.json').read_text() == before


def test_a_moved_run_goes_on_unfused_for_more_steps_with_its_data_moved(
    copy, short_run, table, tmp_path
):
    before = records(copy)
    moved = shutil.copy(table, tmp_path / 'elsewhere.csv')
    train(short_run(num_train_steps=14, fused=False, dataset=moved), copy)
    assert records(copy)[:-1] == before
    assert records(copy)[-1]['step'] == 14


def test_comparing_runs_of_different_data_warns(copy, finished, tmp_path, caplog):
    compare([finished, copy], tmp_path / 'same.png')
    assert 'different data' not in caplog.text
    description = json.loads((copy / 'run.json').read_text())
    description['data']['splits'] = 'another hash'
    (copy / 'run.json').write_text(json.dumps(description))
    compare([finished, copy], tmp_path / 'different.png')
    assert 'different data' in caplog.text


def test_a_second_process_in_a_live_workdir_is_refused(short_run, tmp_path):
    with exclusively(tmp_path), pytest.raises(UserError, match='Another process'):
        train(short_run(), tmp_path)


def test_a_run_from_a_newer_release_is_refused(copy):
    description = json.loads((copy / 'run.json').read_text()) | {'format_version': 99}
    (copy / 'run.json').write_text(json.dumps(description))
    with pytest.raises(UserError, match='format version 99'):
        ogbg_molpcba.load(copy)


def test_a_run_and_prepared_data_of_format_1_still_open(tmp_path):
    workdir = shutil.copytree(FIXTURES / 'run_v1', tmp_path / 'run')
    with (workdir / 'expected.csv').open() as file:
        rows = list(csv.DictReader(file))
    model = ogbg_molpcba.load(workdir, matmul_precision='highest')
    expected = [[float(row[name]) for name in model.task_names] for row in rows]
    np.testing.assert_allclose(model.predict([row['smiles'] for row in rows]), expected, atol=1e-5)

    run = Run.open(workdir)
    train(
        configuration.changed(run.config, dataset=workdir / 'assays.csv', num_train_steps=5),
        workdir,
    )
    assert [record['step'] for record in records(workdir)] == [4, 5]

    shutil.copytree(FIXTURES / 'prepared_v1', tmp_path / 'prepared/v1')
    assert cache.cached(tmp_path, 'v1', prepare=None).fingerprint() == run.fingerprint


def test_two_processes_train_save_resume_and_evaluate(short_run, tmp_path):
    def both(*arguments):
        with socket.socket() as free:
            free.bind(('127.0.0.1', 0))
            hosts = [f'--coordinator=127.0.0.1:{free.getsockname()[1]}', '--num_processes=2']
        processes = [start(*arguments, *hosts, f'--process_id={i}', devices=1) for i in (0, 1)]
        try:
            return [finish(process) for process in processes]
        finally:
            for process in processes:
                process.kill()

    workdir = tmp_path / 'two'
    both(*arguments(short_run(num_train_steps=5), workdir))
    (_, first_log), (_, second_log) = both(*arguments(short_run(), workdir))
    assert 'Resuming from step 5' in first_log
    assert 'Step' not in second_log
    assert len(list(workdir.glob('events.*'))) == 1

    finish(start(*arguments(short_run(), tmp_path / 'one')))
    for found, expected in zip(records(workdir), records(tmp_path / 'one'), strict=True):
        assert found == pytest.approx(expected, rel=1e-4)
    (printed, _), (silent, _) = both('eval', f'--workdir={workdir}')
    assert json.loads(printed) == json.loads((workdir / 'results.json').read_text())
    assert not silent
