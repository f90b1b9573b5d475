"""Keeps prepared data sets on disk as plain arrays, which open at once."""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from ogbg_molpcba.data.molecules import FEATURE_VERSION, MOLECULE_ARRAYS, SPLITS, Dataset, Molecules
from ogbg_molpcba.errors import UserError
from ogbg_molpcba.files import atomically, read_json, write_json

FORMAT_VERSION = 1
_log = logging.getLogger(__name__)


def content_key(files: Iterable[Path], *options: Any) -> str:
    """A hash of what is in these files, and of the options with which they are read."""
    digests = [sha256(path) for path in files]
    return hashlib.sha256(json.dumps([digests, options]).encode()).hexdigest()[:20]


def sha256(path: Path) -> str:
    with path.open('rb') as file:
        return hashlib.file_digest(file, 'sha256').hexdigest()


def cached(data_dir: Path, key: str, prepare: Callable[[], Dataset]) -> Dataset:
    """Opens the set stored under `key`, preparing it first if it is missing or damaged."""
    folder = data_dir / 'prepared' / key
    if folder.is_dir():
        try:
            return _open(folder)
        except (OSError, ValueError, EOFError, KeyError) as error:
            _log.warning('Preparing the data again, as %s cannot be used: %s', folder, error)
            shutil.rmtree(folder, ignore_errors=True)
    dataset = prepare()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.parent / '.lock'):
        if not folder.exists():  # another process may have been quicker
            _store(dataset, folder)
    return _open(folder)


def cached_array(data_dir: Path, key: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    path = data_dir / 'prepared' / f'{key}.npy'
    try:
        return np.asarray(np.load(path, mmap_mode='r'))
    except (OSError, ValueError, EOFError):  # not there yet, or cut short
        array = compute()
    with atomically(path) as scratch:
        np.save(scratch, array, allow_pickle=False)
    return array


def _store(dataset: Dataset, folder: Path) -> None:
    with atomically(folder) as scratch:
        scratch.mkdir()
        arrays = dataset.molecules.arrays() | dataset.splits
        arrays |= {'labels': dataset.labels, 'origins': dataset.origins}
        for name, array in arrays.items():
            np.save(scratch / f'{name}.npy', array, allow_pickle=False)
        description = {
            'format_version': FORMAT_VERSION,
            'feature_version': FEATURE_VERSION,
            'task_names': dataset.task_names,
            'metric': dataset.metric,
            'notes': dataset.notes,
        }
        write_json(scratch / 'dataset.json', description)


def _open(folder: Path) -> Dataset:
    def array(name: str) -> np.ndarray:
        return np.asarray(np.load(folder / f'{name}.npy', mmap_mode='r'))

    description = read_json(folder / 'dataset.json')
    versions = description['format_version'], description['feature_version']
    if versions != (FORMAT_VERSION, FEATURE_VERSION):
        raise UserError(f'its format and feature versions are {versions}')
    return Dataset(
        molecules=Molecules(*map(array, MOLECULE_ARRAYS)),
        labels=array('labels'),
        task_names=tuple(description['task_names']),
        metric=description['metric'],
        splits={name: array(name) for name in SPLITS},
        origins=array('origins'),
        notes=tuple(description['notes']),
    )
