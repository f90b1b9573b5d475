"""OGB folders, zips, downloads and the TFDS route. Only a loopback server is ever contacted."""

import functools
import gzip
import http.server
import json
import shutil
import socket
import struct
import sys
import threading
import zipfile

import numpy as np
import pytest
from tensorboardX.record_writer import masked_crc32c

from ogbg_molpcba import UserError, default_config
from ogbg_molpcba.data import cache, download, ogb, tfds
from ogbg_molpcba.data.features import featurise
from ogbg_molpcba.data.sources import load_dataset
from tests.ogbg_molpcba.support import LABELS, SMILES, ogb_files, write_zip


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    with socket.socket() as closed:
        closed.bind(('127.0.0.1', 0))
        monkeypatch.setattr(download, 'BASE_URL', f'http://127.0.0.1:{closed.getsockname()[1]}')
        yield


@pytest.fixture
def served(tmp_path, monkeypatch):
    folder = tmp_path / 'served'
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(('127.0.0.1', 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(download, 'BASE_URL', f'http://127.0.0.1:{server.server_port}')
        yield folder
        server.shutdown()


@pytest.fixture
def load(tmp_path):
    return lambda name: load_dataset(default_config(dataset=name, data_dir=tmp_path / 'data'))


def expect_as_pcba(archive, monkeypatch):
    ours = download.OGB_SETS['ogbg_molpcba']._replace(sha256=cache.sha256(archive))
    monkeypatch.setitem(download.OGB_SETS, 'ogbg_molpcba', ours)


def files_in(folder):
    return [path.name for path in folder.rglob('*') if path.is_file()]


def test_downloads_checks_and_prepares_once(served, load, tmp_path, monkeypatch):
    labels = np.where(np.eye(*LABELS.shape), np.nan, LABELS)
    expect_as_pcba(write_zip(served / 'pcba.zip', ogb_files(labels=labels)), monkeypatch)
    dataset = load('ogbg_molpcba')
    np.testing.assert_equal(dataset.molecules.arrays(), featurise(SMILES).molecules.arrays())
    np.testing.assert_array_equal(dataset.labels, labels)
    assert dataset.task_names == ('assay 0', 'assay 1')
    assert dataset.splits['validation'].tolist() == list(range(0, len(SMILES), 7))

    (served / 'pcba.zip').unlink()
    (tmp_path / 'data/pcba.zip').unlink()
    assert load('ogbg-molpcba').fingerprint() == dataset.fingerprint()


@pytest.mark.parametrize(
    ('name', 'archive', 'scale', 'metric'),
    [('ogbg_molhiv', 'hiv', 1, 'roc_auc'), ('ogbg_mollipo', 'lipophilicity', 0.5, 'rmse')],
)
def test_other_sets_by_name_with_blank_lines_for_missing_labels(
    name, archive, scale, metric, served, load
):
    labels = np.where(np.eye(len(LABELS), 1), np.nan, LABELS[:, :1] * scale)
    write_zip(served / f'{archive}.zip', ogb_files(labels=labels), archive)
    assert load(name).metric == metric
    np.testing.assert_array_equal(load(name).labels, labels)


@pytest.mark.parametrize(
    ('name', 'file'), [('ogbg_molpcba', 'pcba.zip'), ('ogbg_molhiv', 'hiv.zip')]
)
def test_a_damaged_download_is_refused_and_not_kept(name, file, served, load, tmp_path):
    archive = write_zip(served / file, ogb_files())
    archive.write_bytes(archive.read_bytes()[:-100])
    with pytest.raises(UserError, match=f'{file}.*damaged'):
        load(name)
    assert not files_in(tmp_path / 'data')


def test_without_a_network_the_message_says_what_to_do(load, tmp_path):
    with pytest.raises(UserError) as error:
        load('ogbg_molpcba')
    for part in (f'{download.BASE_URL}/pcba.zip', str(tmp_path / 'data'), 'quickstart'):
        assert part in str(error.value)


def test_a_zip_put_in_place_is_checked_and_needs_no_network(load, tmp_path, monkeypatch):
    archive = write_zip(tmp_path / 'data/pcba.zip', ogb_files())
    with pytest.raises(UserError, match='SHA-256'):
        load('ogbg_molpcba')
    expect_as_pcba(archive, monkeypatch)
    assert len(load('ogbg_molpcba').molecules) == len(SMILES)


def test_a_folder_and_a_zip_by_path_agree_and_a_damaged_cache_is_made_again(load, tmp_path):
    archive = write_zip(tmp_path / 'mine.zip', ogb_files())
    shutil.unpack_archive(archive, tmp_path)
    expected = load(archive).fingerprint()
    assert load(tmp_path / 'pcba').fingerprint() == expected
    for path in (tmp_path / 'data').rglob('atoms.npy'):
        path.write_bytes(path.read_bytes()[:200])
    assert load(archive).fingerprint() == expected


@pytest.mark.parametrize(
    ('file', 'change', 'message'),
    [
        ('raw/edge.csv.gz', lambda text: gzip.compress(text.encode())[:-20], 'is damaged'),
        ('raw/edge.csv.gz', lambda text: text[: text.rindex('\n', 0, -1) + 1], 'other files call'),
        ('raw/edge.csv.gz', lambda text: '0,99' + text[3:], 'line 1: the bond leaves'),
        ('raw/node-feat.csv.gz', lambda text: '200' + text[1:], 'line 1: 200 is outside'),
        ('raw/node-feat.csv.gz', lambda text: text * 50, 'more than'),
        ('raw/num-node-list.csv.gz', lambda text: '9999999' + text, 'outside 1 to 3,000'),
        ('raw/graph-label.csv.gz', lambda text: 'x' + text, 'is damaged'),
        ('raw/graph-label.csv.gz', None, 'is missing'),
        ('split/scaffold/test.csv.gz', lambda text: text + '0\n', 'molecule 0 2 times'),
    ],
)
def test_inconsistent_data_is_refused_by_name(file, change, message, load, tmp_path):
    files = ogb_files()
    text = files.pop(file)
    files |= {file: change(text)} if change else {}
    with pytest.raises(UserError, match=message) as error:
        load(write_zip(tmp_path / 'mine.zip', files))
    assert file.removesuffix('/test.csv.gz') in str(error.value)
    assert not files_in(tmp_path / 'data')


@pytest.mark.parametrize(
    ('entry', 'size', 'message'),
    [('../up', 1, 'outside its folder'), ('/root', 1, 'outside'), ('big', 10**8, 'unpack to')],
)
def test_a_dangerous_archive_is_refused(entry, size, message, tmp_path):
    path = write_zip(tmp_path / 'mine.zip', ogb_files())
    with zipfile.ZipFile(path, 'a', zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(entry, bytes(size))
    with pytest.raises(UserError, match=f'mine.zip.*{message}'):
        ogb.read(path)


def contents(dataset):
    """Each split's molecules with their labels, in no order: TFDS shuffles."""

    def one(index):
        arrays = dataset.molecules.take(np.array([index])).arrays().values()
        return [x.tobytes() for x in arrays], np.nan_to_num(dataset.labels[index], nan=-1).tolist()

    return {split: sorted(map(one, indices)) for split, indices in dataset.splits.items()}


def as_tfrecord(source, target):
    """Rewrites a TFDS folder in the format that TensorFlow would have written."""
    shutil.copytree(source, target)
    for shard in target.glob('*.array_record-*'):
        with shard.with_name(shard.name.replace('array_record', 'tfrecord')).open('wb') as file:
            for record in tfds._array_records(shard):
                for part in (struct.pack('<Q', len(record)), record):
                    file.write(part + struct.pack('<I', masked_crc32c(part)))
        shard.unlink()
    info = json.loads((target / 'dataset_info.json').read_text()) | {'fileFormat': 'tfrecord'}
    (target / 'dataset_info.json').write_text(json.dumps(info))


def test_tfds_gives_the_molecules_of_the_ogb_route(load, tmp_path, monkeypatch):
    labels = np.random.default_rng(0).choice([0, 1, np.nan], (21, 128))
    files = ogb_files(['C', *SMILES[:20]], labels)
    archive = write_zip(tmp_path / 'data/pcba.zip', files)
    expect_as_pcba(archive, monkeypatch)
    # The builder checks the zip too, so it must also expect this one.
    library = tfds._import_tfds()
    checksum = library.download.checksums.compute_url_info(archive)
    builder = library.builder_cls('ogbg_molpcba')
    monkeypatch.setitem(builder.url_infos, *builder.url_infos, checksum)
    expected = contents(load('ogbg_molpcba'))
    built = load('tfds:ogbg_molpcba')
    assert contents(built) == expected
    assert built.task_names[:2] == ('PCBA-1030', 'PCBA-1379')

    theirs = tmp_path / 'theirs/ogbg_molpcba/0.1.3'
    as_tfrecord(tfds.locate(tmp_path / 'data'), theirs)
    shutil.rmtree(tmp_path / 'data')
    monkeypatch.setenv('TFDS_DATA_DIR', str(tmp_path / 'theirs'))
    assert contents(load('tfds:ogbg_molpcba')) == expected
    assert 'tensorflow' not in sys.modules

    [shard] = theirs.glob('*-test.tfrecord*')
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(UserError, match=f'{shard.name} is damaged'):
        tfds.read(theirs)
