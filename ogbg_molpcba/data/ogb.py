"""Reads OGB's layout from a folder, or straight from its zip without unpacking it."""

import contextlib
import csv
import gzip
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from ogbg_molpcba.data.download import OGB_SETS
from ogbg_molpcba.data.molecules import (
    ATOM_CATEGORIES,
    BOND_CATEGORIES,
    MAX_ATOMS,
    SPLITS,
    Dataset,
    Molecules,
)
from ogbg_molpcba.errors import UserError
from ogbg_molpcba.files import open_archive

_COUNTS = 'raw/num-node-list.csv.gz'
_MAX_MOLECULES = 20_000_000
_MAX_BONDS = 4 * MAX_ATOMS
_MAX_LINE = 2**20

_Folder = Path | zipfile.Path


def source_files(path: Path) -> list[Path]:
    """The files that decide what `read` returns."""
    if path.is_file():
        return [path]
    folders = ('raw', 'split/scaffold', 'mapping')
    return [file for folder in folders for file in sorted((path / folder).glob('*.csv.gz'))]


def read(path: Path) -> Dataset:
    if path.is_dir():
        if not (path / _COUNTS).exists():
            raise UserError(f'{path} is not an OGB folder: it has no {_COUNTS}.')
        return _read_folder(path)
    with open_archive(path) as archive:
        names = [name for name in archive.namelist() if f'/{name}'.endswith(f'/{_COUNTS}')]
        if len(names) != 1:
            raise UserError(f'{path} is not an OGB zip: it must hold exactly one {_COUNTS}.')
        return _read_folder(zipfile.Path(archive, names[0].removesuffix(_COUNTS)))


def _read_folder(folder: _Folder) -> Dataset:
    num_atoms = _integers(folder / _COUNTS, [MAX_ATOMS + 1], np.int64, low=1)[:, 0]
    size = len(num_atoms)
    raw = folder / 'raw'
    num_bonds = _integers(raw / 'num-edge-list.csv.gz', [_MAX_BONDS + 1], np.int64, size)[:, 0]
    molecules = Molecules(
        num_atoms,
        num_bonds,
        atoms=_integers(raw / 'node-feat.csv.gz', ATOM_CATEGORIES, np.uint8, num_atoms.sum()),
        bonds=_integers(raw / 'edge-feat.csv.gz', BOND_CATEGORIES, np.uint8, num_bonds.sum()),
        bond_atoms=_integers(raw / 'edge.csv.gz', [MAX_ATOMS] * 2, np.int16, num_bonds.sum()),
    )
    limit = np.repeat(num_atoms.astype(np.int16), num_bonds)
    if (stray := np.flatnonzero(np.maximum(*molecules.bond_atoms.T) >= limit)).size:
        raise UserError(
            f'{raw / "edge.csv.gz"}, line {stray[0] + 1}: the bond leaves its molecule.'
        )

    num_tasks = len(_first_row(raw / 'graph-label.csv.gz')) or 1
    labels = _numbers(raw / 'graph-label.csv.gz', num_tasks, np.float32, size)
    if np.isinf(labels).any():
        raise UserError(f'{raw / "graph-label.csv.gz"} holds an infinite label.')
    splits = {
        name: _integers(folder / f'split/scaffold/{file}.csv.gz', [size], np.int64)[:, 0]
        for name, file in zip(SPLITS, ('train', 'valid', 'test'), strict=True)
    }
    uses = np.bincount(np.concatenate([*splits.values()]), minlength=size)
    if (odd := np.flatnonzero(uses != 1)).size:
        raise UserError(
            f'{folder / "split/scaffold"} lists molecule {odd[0]} {uses[odd[0]]} times, not once.'
        )
    names = _task_names(folder / 'mapping/mol.csv.gz', num_tasks)
    return Dataset(molecules, labels, names, _metric(folder.name, labels), splits, np.arange(size))


def _metric(folder_name: str, labels: np.ndarray) -> str:
    if not ((labels == 0) | (labels == 1) | np.isnan(labels)).all():
        return 'rmse'
    for name, ogb_set in OGB_SETS.items():
        if folder_name in (name, ogb_set.archive) and ogb_set.metric != 'rmse':
            return ogb_set.metric
    return 'mean_average_precision'


def _task_names(file: _Folder, num_tasks: int) -> tuple[str, ...]:
    header = _first_row(file) if file.exists() else []
    names = tuple(name for name in header if name not in ('smiles', 'mol_id'))
    return names if len(names) == num_tasks else tuple(f'task_{i}' for i in range(num_tasks))


@contextlib.contextmanager
def _decompressed(file: _Folder) -> Iterator[Any]:
    if not file.exists():
        raise UserError(f'The OGB data is incomplete: {file} is missing.')
    try:
        packed: IO[bytes]
        with file.open('rb') as packed, gzip.open(packed) as stream:
            yield stream
    except (OSError, EOFError, UnicodeError, zlib.error, zipfile.BadZipFile, pa.ArrowInvalid) as e:
        raise UserError(f'{file} is damaged: {str(e)[:200]}') from e


def _first_row(file: _Folder) -> list[str]:
    with _decompressed(file) as stream:
        return next(csv.reader([stream.readline(_MAX_LINE).decode('utf-8-sig')]), [])


def _numbers(file: _Folder, width: int, dtype: Any, rows: int | None) -> np.ndarray:
    """Streams a table into an array of the promised size, so no file can expand without bound."""
    table = np.empty((_MAX_MOLECULES if rows is None else rows, width), dtype)
    names = [str(column) for column in range(width)]
    count = 0
    with _decompressed(file) as stream:
        while lines := stream.read(2**23) + stream.readline(_MAX_LINE):
            chunk = pyarrow.csv.read_csv(
                pa.BufferReader(lines),
                pyarrow.csv.ReadOptions(column_names=names),
                pyarrow.csv.ParseOptions(ignore_empty_lines=False),  # a missing label
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.from_numpy_dtype(dtype)),
                    null_values=['', 'nan', 'NaN'] if dtype is np.float32 else [],
                ),
            )
            if count + len(chunk) > len(table):
                raise UserError(f'{file} has more than the {len(table):,} rows that it may have.')
            table[count : count + len(chunk)] = np.stack([x.to_numpy() for x in chunk.columns]).T
            count += len(chunk)
    if rows is not None and count != rows:
        raise UserError(f'{file} has {count:,} rows, but the other files call for {rows:,}.')
    return table[:count]


def _integers(
    file: _Folder, limits: Any, dtype: Any, rows: int | None = None, low: int = 0
) -> np.ndarray:
    table = _numbers(file, len(limits), dtype, rows)
    for values, limit in zip(table.T, limits, strict=True):
        if values.size and not low <= values.min() <= values.max() < limit:
            row = np.flatnonzero((values < low) | (values >= limit))[0]
            raise UserError(
                f'{file}, line {row + 1}: {values[row]} is outside {low} to {limit - 1:,}.'
            )
    return table
