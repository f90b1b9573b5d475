"""OGB's molecule sets by name: where they are, and how to fetch them."""

import logging
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple

from ogbg_molpcba.data.cache import sha256
from ogbg_molpcba.errors import UserError

BASE_URL = 'https://snap.stanford.edu/ogb/data/graphproppred/csv_mol_download'
_CONNECT_SECONDS, _READ_SECONDS = 4, 30
_log = logging.getLogger(__name__)


class OgbSet(NamedTuple):
    archive: str  # the zip's name, and that of the folder in it
    metric: str
    sha256: str | None = None


OGB_SETS = {
    'ogbg_molpcba': OgbSet(
        'pcba',
        'mean_average_precision',
        '0bb12da2f3ec8b0bb80564114a6174fad2df6a3a0d3c19470b3a27813a7d4e53',
    ),
    'ogbg_molmuv': OgbSet('muv', 'mean_average_precision'),
    'ogbg_molhiv': OgbSet('hiv', 'roc_auc'),
    'ogbg_moltox21': OgbSet('tox21', 'roc_auc'),
    'ogbg_molbace': OgbSet('bace', 'roc_auc'),
    'ogbg_molbbbp': OgbSet('bbbp', 'roc_auc'),
    'ogbg_molclintox': OgbSet('clintox', 'roc_auc'),
    'ogbg_molsider': OgbSet('sider', 'roc_auc'),
    'ogbg_moltoxcast': OgbSet('toxcast', 'roc_auc'),
    'ogbg_molesol': OgbSet('esol', 'rmse'),
    'ogbg_molfreesolv': OgbSet('freesolv', 'rmse'),
    'ogbg_mollipo': OgbSet('lipophilicity', 'rmse'),
}


def fetch(name: str, data_dir: Path) -> Path:
    """Returns the set's zip in `data_dir`, downloading it if it is not there."""
    path = data_dir / f'{OGB_SETS[name].archive}.zip'
    url = f'{BASE_URL}/{path.name}'
    if path.exists():
        if damage := _damage(path, name):
            raise UserError(f'{path} is damaged: {damage}. Delete it, or replace it with {url}.')
        return path

    import pooch  # slow to import, and seldom needed

    _log.info('Downloading %s to %s', url, data_dir)
    data_dir.mkdir(parents=True, exist_ok=True)
    download = pooch.HTTPDownloader(
        progressbar=sys.stderr.isatty(), timeout=(_CONNECT_SECONDS, _READ_SECONDS)
    )
    with tempfile.TemporaryDirectory(dir=data_dir, prefix='.partial-') as scratch:
        partial = Path(scratch) / path.name
        try:
            download(url, str(partial), None)
        except OSError as error:
            problem = _describe(error)
        else:
            damage = _damage(partial, name)
            problem = damage and f'the download is damaged: {damage}'
        if problem:
            raise UserError(
                f'Cannot download {url} ({problem}).\n'
                f'Fetch it some other way and put it in the folder {data_dir}, or try '
                '--config=quickstart, which needs no network.'
            )
        partial.replace(path)
    return path


def _damage(path: Path, name: str) -> str:
    expected = OGB_SETS[name].sha256
    if expected and (found := sha256(path)) != expected:
        return f'its SHA-256 is {found}, not {expected}'
    return '' if zipfile.is_zipfile(path) else 'it is not a whole zip file'


def _describe(error: BaseException) -> str:
    """The root cause, without the layers that HTTP libraries wrap around it."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return str(error)
