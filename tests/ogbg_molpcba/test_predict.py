import csv
import json
import shutil

import numpy as np
import onnxruntime
import pytest

import kernels
import ogbg_molpcba
from ogbg_molpcba import Ensemble, Predictor, UserError, predict
from ogbg_molpcba.export.inputs import onnx_inputs
from ogbg_molpcba.export.onnx_model import to_onnx
from ogbg_molpcba.tasks import Tasks
from ogbg_molpcba.training.job import train
from tests.ogbg_molpcba.support import SMILES, random_params, tiny_config


@pytest.fixture
def run(finished, command, tmp_path):
    def run(text, *options, name='in.csv'):
        (tmp_path / name).write_text(text, encoding='utf-8')
        files = [f'--input={tmp_path / name}', f'--output={tmp_path}/out.csv']
        command('predict', f'--workdir={finished}', *files, *options)
        with (tmp_path / 'out.csv').open(encoding='utf-8', newline='') as file:
            return list(csv.reader(file))

    return run


def numbers(rows, start, stop):
    return np.array([row[start:stop] for row in rows], float)


def test_one_row_for_each_row_with_a_bad_one_blank(run, finished, caplog):
    header, *rows = run('name,smiles,oxygen\né,CCO,1\nb,CC(C,0\nc,CCN,\nd,,0\n')
    assert header == ['name', 'smiles', 'oxygen', 'amine', 'oxygen_predicted', 'error']
    assert rows[1] == ['b', 'CC(C', '0', '', '', 'not valid SMILES syntax']
    assert [row[0] + row[-1] for row in rows[::2]] + rows[3][-1:] == ['é', 'c', 'empty SMILES']
    assert '4 rows' in caplog.text
    assert '2 invalid' in caplog.text
    expected = ogbg_molpcba.load(finished).predict(['CCO', 'CC(C', 'CCN'])
    np.testing.assert_allclose(numbers(rows[::2], 3, 5), expected[::2], atol=1e-6)
    assert np.isnan(expected[1]).all()


@pytest.mark.parametrize('count', [1, 31, 500])
def test_rows_come_out_once_and_in_order_however_they_are_chunked(
    count, run, finished, monkeypatch
):
    monkeypatch.setattr(predict, '_CHUNK_ROWS', 97)
    smiles = (SMILES * 5)[:count]
    _, *rows = run(
        ''.join(f'{text} compound {i}\n' for i, text in enumerate(smiles)), name='in.smi'
    )
    assert [row[1] for row in rows] == [f'compound {i}' for i in range(count)]
    expected = np.tile(ogbg_molpcba.load(finished).predict(SMILES), (5, 1))[:count]
    np.testing.assert_allclose(numbers(rows, 2, 4), expected, atol=1e-5)


def test_a_list_without_a_header_or_a_bond_loses_no_row(run):
    _, *rows = run('C(\nc1ccnc1\nC\n""\nCCO\nO\n[Na+].[Cl-]\n', name='in.txt')
    assert [row[0] for row in rows] == ['C(', 'c1ccnc1', 'C', '', 'CCO', 'O', '[Na+].[Cl-]']
    assert np.isfinite(numbers(rows[4:], 1, 3)).all()


def test_an_output_that_is_not_finite_is_a_bad_row(tmp_path):
    params = random_params(config := tiny_config())
    params['params']['Dense_1']['bias'][0] = np.nan
    (tmp_path / 'in.smi').write_text('CCO\n')
    predict.predict_file(Predictor(config, params), tmp_path / 'in.smi', tmp_path / 'out.csv')
    assert (tmp_path / 'out.csv').read_text().endswith(",,,the model's output is not finite\n")


def test_text_stays_text_in_a_spreadsheet(run):
    header, *rows = run('smiles,=note\nC,=1+1\nC,@x\nC,(-)-menthol\nC,-1.5\nC,-a\n')
    assert [row[1] for row in [header, *rows]] == [
        "'=note",
        "'=1+1",
        "'@x",
        '(-)-menthol',
        '-1.5',
        "'-a",
    ]


def test_a_failure_half_way_leaves_the_old_output(run, tmp_path, monkeypatch):
    monkeypatch.setattr(predict, '_CHUNK_ROWS', 2)
    (tmp_path / 'out.csv').write_text('before')
    with pytest.raises(SystemExit, match='line 7'):
        run('smiles,name\n' + 'C,a\n' * 5 + 'C,1,2-diol\n')
    assert (tmp_path / 'out.csv').read_text() == 'before'
    assert sorted(path.name for path in tmp_path.iterdir()) == ['in.csv', 'out.csv']


def test_an_ensemble_with_embeddings(run, finished, short_run, tmp_path):
    train(short_run(seed=1, num_train_steps=2), tmp_path / 'other')
    header, *rows = run('smiles\nCCO\nc1ccccc1N\n', f'--workdir={tmp_path}/other', '--embeddings')
    assert header[1:6] == ['amine', 'oxygen', 'amine_std', 'oxygen_std', 'embedding_0']
    ensemble, smiles = ogbg_molpcba.load([finished, tmp_path / 'other']), ['CCO', 'c1ccccc1N']
    each = [member.predict(smiles) for member in ensemble.members]
    embeddings = [member.embeddings(smiles) for member in ensemble.members]
    expected = np.hstack([np.mean(each, 0), np.std(each, 0), *embeddings])
    np.testing.assert_allclose(numbers(rows, 1, -1), expected, atol=1e-6)
    from_python = [ensemble.predict(smiles), ensemble.spread(smiles), ensemble.embeddings(smiles)]
    np.testing.assert_allclose(np.hstack(from_python), expected, atol=1e-6)

    head = ensemble.members[0].params['params']['Dense_1']
    logits = embeddings[0] @ np.asarray(head['kernel']) + np.asarray(head['bias'])
    np.testing.assert_allclose(1 / (1 + np.exp(-logits)), each[0], atol=1e-3)


def test_mistakes_from_python():
    config = tiny_config()
    model = Predictor(config, random_params(config))
    assert model.predict([]).shape == (0, 2)
    with pytest.raises(TypeError, match='list of SMILES'):
        model.predict('CCO')
    with pytest.raises(UserError, match=r'Dense_0\.bias is \(16,\), and should be \(8,\)'):
        Predictor(tiny_config(latent_size=8), model.params)
    with pytest.raises(UserError, match='same tasks'):
        Ensemble([model, Predictor(config, model.params, Tasks(('a', 'b')))])


@pytest.mark.parametrize('activation', kernels.ACTIVATIONS)
@pytest.mark.parametrize('model', ['GraphConvNet', 'GraphNet', 'BondNet'])
def test_onnxruntime_agrees_with_predict(model, activation):
    # Each activation also gets its own graph options, and every other one is a regression.
    variant = kernels.ACTIVATIONS.index(activation)
    switches = ['add_virtual_node', 'add_undirected_edges', 'add_self_loops', 'skip_connections']
    options = {
        key: i != variant for i, key in enumerate([*switches, 'layer_norm', 'use_edge_model'])
    }
    config = tiny_config(model=model, activation=activation, fused=False, **options)
    config.matmul_precision = 'highest'
    config.num_mlp_layers = 1 if model == 'GraphNet' else 2  # six squarings in a step overflow
    tasks = Tasks(('a', 'b'), regression=bool(variant % 2), mean=(1.0, -2.0), scale=(0.5, 3.0))
    params = random_params(config)
    exported = to_onnx(config, params, tasks)
    assert {node.domain for node in exported.graph.node} == {''}

    session = onnxruntime.InferenceSession(exported.SerializeToString())
    smiles = ['C', '[Na+].[Cl-]', *SMILES[:3]]
    expected = Predictor(config, params, tasks).predict(smiles)
    for count in (1, 2, 5):
        [found] = session.run(
            ['predictions'], onnx_inputs(smiles[:count], walks=model == 'BondNet')
        )
        np.testing.assert_allclose(found, expected[:count], atol=1e-4)


def test_export_from_a_moved_folder(finished, command, tmp_path):
    workdir = shutil.copytree(finished, tmp_path / 'moved')
    command('export', f'--workdir={workdir}', f'--output={tmp_path}/model.onnx')
    session = onnxruntime.InferenceSession(tmp_path / 'model.onnx')
    assert json.loads(session.get_modelmeta().custom_metadata_map['task_names']) == [
        'amine',
        'oxygen',
    ]
    [found] = session.run(['predictions'], onnx_inputs(SMILES))
    expected = ogbg_molpcba.load(finished, matmul_precision='highest').predict(SMILES)
    np.testing.assert_allclose(found, expected, atol=1e-4)
