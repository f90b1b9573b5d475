import socket

import jax
import pytest

from ogbg_molpcba import cli, devices
from ogbg_molpcba.training.job import train
from tests.ogbg_molpcba.support import tiny_config, write_table
from tests.optimiser import optimiser

SHORT_RUN = {
    'num_train_steps': 12,
    'log_every_steps': 2,
    'eval_every_steps': 5,
    'checkpoint_every_steps': 3,
    'learning_rate': 0.01,
}


@pytest.fixture(scope='session', autouse=True)
def private_caches(tmp_path_factory):
    """Keeps tests out of the user's cache, and lets them share compiled programs."""
    cache = tmp_path_factory.mktemp('cache')
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv('XDG_CACHE_HOME', str(cache))
        patch.setenv('TFDS_DATA_DIR', str(cache / 'tfds'))
        patch.setenv('no_proxy', '127.0.0.1')
        devices.set_up(fused=True, cache_dir=cache / 'ogbg_molpcba' / 'compiled')
        yield


@pytest.fixture(autouse=True)
def optimised_only_if_marked(request):
    with optimiser(on='optimised' in request.keywords):
        yield


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    look_up = socket.getaddrinfo

    def guarded(host, *arguments, **options):
        assert host == '127.0.0.1', f'a test tried to reach {host}'
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, 'getaddrinfo', guarded)


@pytest.fixture(autouse=True)
def two_devices(monkeypatch):
    """Eight devices on a small machine are slow. Tests of sharding ask for more by name."""
    devices = jax.devices()
    monkeypatch.setattr(jax, 'devices', lambda *_: devices[:2])
    monkeypatch.setattr(jax, 'local_devices', lambda *_, **__: devices[:2])
    return devices


@pytest.fixture(scope='session')
def table(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp('data') / 'assays.csv')


@pytest.fixture(scope='session')
def short_run(table):
    return lambda **changes: tiny_config(**{'dataset': table, **SHORT_RUN, **changes})


@pytest.fixture
def finished(short_run, tmp_path_factory):
    """A finished run, trained once and shared. Copy it before changing it."""
    workdir = tmp_path_factory.getbasetemp() / 'finished'
    if not (workdir / 'results.json').exists():
        train(short_run(), workdir)
    return workdir


@pytest.fixture
def command(capsys):
    """Runs the command line in this process, and returns what it printed."""

    def run(*arguments):
        capsys.readouterr()
        cli.main([*map(str, arguments)])
        return capsys.readouterr().out

    return run
