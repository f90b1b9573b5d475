import json
import subprocess
import sys

import pytest

import kernels
from kernels import activations
from kernels.benchmark.__main__ import main

SMALL = ['--shapes=16x128', '--dtypes=float32', '--rounds=1']


def test_reports_errors_for_every_back_end_and_never_times_the_interpreter(tmp_path):
    main([*SMALL, '--operations=residual+layer_norm', f'--output={tmp_path}/report.json'])
    rows = json.loads((tmp_path / 'report.json').read_text())['results']
    ours = [row for row in rows if 'correct' in row]
    assert {'xla', 'reference'} < {row['implementation'] for row in ours}
    for row in ours:
        assert row['correct']
        assert set(row['errors']) == {'y', 'd_x', 'd_residual', 'd_scale', 'd_offset'}
        assert ('forward_seconds' in row) == (row['ran'] == 'on device')


def test_a_wrong_result_is_a_failure(monkeypatch, request):
    request.addfinalizer(kernels.autodiff.apply.clear_cache)
    broken = activations.ACTIVATIONS['silu']._replace(gradient=lambda x, dy: dy)
    monkeypatch.setitem(activations.ACTIVATIONS, 'silu', broken)
    with pytest.raises(SystemExit, match=r'Wrong results: .*silu on xla'):
        main([*SMALL, '--operations=silu', '--no-interpret'])


def test_the_package_imports_nothing_of_molecules_or_training():
    code = 'import sys, kernels.benchmark.__main__; print(*sys.modules)'
    modules = subprocess.check_output([sys.executable, '-c', code], text=True).split()
    assert not {'ogbg_molpcba', 'jraph', 'rdkit', 'ml_collections'} & set(modules)
