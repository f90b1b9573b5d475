"""Opens whatever `config.dataset` names."""

import dataclasses
import logging
from pathlib import Path

import numpy as np
import platformdirs
from ml_collections import ConfigDict

from ogbg_molpcba.config import DEFAULTS, TABLE_KEYS, needs_walks
from ogbg_molpcba.data import cache, download, ogb
from ogbg_molpcba.data.molecules import FEATURE_VERSION, Dataset
from ogbg_molpcba.data.splits import random_split
from ogbg_molpcba.data.walks import return_probabilities
from ogbg_molpcba.errors import UserError, suggestion
from ogbg_molpcba.files import checksum

_DEMO = 'demo'
_TFDS = 'tfds:ogbg_molpcba'
_NAMES = (*download.OGB_SETS, _DEMO, _TFDS)
_log = logging.getLogger(__name__)


def data_dir(config: ConfigDict) -> Path:
    return Path(config.data_dir or platformdirs.user_cache_dir('ogbg_molpcba')).expanduser()


def canonical_name(dataset: str) -> str:
    """A set's name as we spell it, or its absolute path, which holds from any folder."""
    if (name := dataset.replace('-', '_')) in _NAMES:
        return name
    path = Path(dataset).expanduser()
    if not dataset or not path.exists():
        raise UserError(
            f'config.dataset {dataset!r} is not a file, a folder or the name of a data set.'
            + (suggestion(dataset, _NAMES) or f' The names are: {", ".join(_NAMES)}.')
        )
    return str(path.resolve())


def load_dataset(config: ConfigDict) -> Dataset:
    name = canonical_name(config.dataset)
    dataset = _open(name, config)
    if config.split == 'random':
        splits = random_split(len(dataset.molecules), config.split_seed)
        dataset = dataclasses.replace(dataset, splits=splits)
    elif config.split == 'test':
        sizes_of = dict.fromkeys(dataset.splits, 0) | {'test': len(dataset.molecules)}
        splits = {split: np.arange(size) for split, size in sizes_of.items()}
        dataset = dataclasses.replace(dataset, splits=splits)
    if needs_walks(config):
        dataset = _with_cached_walks(dataset, data_dir(config))
    for note in dataset.notes:
        _log.info('%s', note)
    sizes = ', '.join(f'{len(indices):,} {split}' for split, indices in dataset.splits.items())
    kind = 'regression' if dataset.regression else 'classification'
    _log.info('Data: %s; %s molecules; %s tasks: %d', name, sizes, kind, len(dataset.task_names))
    return dataset


def _with_cached_walks(dataset: Dataset, folder: Path) -> Dataset:
    molecules = dataset.molecules
    graphs = checksum([molecules.num_atoms, molecules.num_bonds, molecules.bond_atoms])
    key = f'walks-v{FEATURE_VERSION}-{graphs}'
    walks = cache.cached_array(folder, key, lambda: return_probabilities(molecules))
    return dataclasses.replace(dataset, molecules=dataclasses.replace(molecules, walks=walks))


def _open(name: str, config: ConfigDict) -> Dataset:
    # RDKit and TFDS are imported only by the sources that need them.
    folder, path = data_dir(config), Path(name)
    if name not in _NAMES and path.is_file() and path.suffix.lower() != '.zip':
        from ogbg_molpcba.data import table

        options = {key: config[key] for key in ('split', *TABLE_KEYS)}
        key = cache.content_key([path], path.suffixes, options, table.VERSIONS)
        return cache.cached(folder, key, lambda: table.read(path, config))

    for key in TABLE_KEYS:
        if config[key] != DEFAULTS[key]:
            raise UserError(f'config.{key} is for tables, and {name} is not one.')
    if name == _DEMO:
        from ogbg_molpcba.data import demo

        if config.split not in ('auto', 'random'):
            raise UserError(f'The demo set has only a random split, not {config.split!r}.')
        return demo.read(config.split_seed)
    if name == _TFDS:
        from ogbg_molpcba.data import tfds

        copy = tfds.locate(folder)
        key = cache.content_key([copy / 'dataset_info.json'], str(copy))
        return cache.cached(folder, key, lambda: tfds.read(copy))
    if name in download.OGB_SETS:
        return cache.cached(folder, name, lambda: ogb.read(download.fetch(name, folder)))
    key = cache.content_key(ogb.source_files(path), path.name)
    return cache.cached(folder, key, lambda: ogb.read(path))
