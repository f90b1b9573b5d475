"""Makes a data set from a table of SMILES and labels."""

import csv
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import rdkit
from ml_collections import ConfigDict

from ogbg_molpcba.data.features import featurise
from ogbg_molpcba.data.molecules import SPLITS, Dataset
from ogbg_molpcba.data.splits import random_split, scaffold_split
from ogbg_molpcba.errors import UserError
from ogbg_molpcba.tables.formats import Row
from ogbg_molpcba.tables.labels import Column, is_regression, read_labels
from ogbg_molpcba.tables.reader import Table, normalise, open_table

# Part of the cache key. Raise the number when the same file would be read differently.
VERSIONS = (2, rdkit.__version__)
_SPLIT_NAMES = {
    **dict.fromkeys(['train', 'training'], 'train'),
    **dict.fromkeys(['valid', 'validation', 'val', 'dev'], 'validation'),
    **dict.fromkeys(['test', 'testing'], 'test'),
}
_MAX_LISTED = 20


def read(path: Path, config: ConfigDict) -> Dataset:
    table = open_table(path, config.smiles_column)
    rows = list(table.rows())
    if not rows:
        raise UserError(f'{path} has a header and no molecules.')
    lines = [row.line for row in rows]
    by_column = zip(*(row.cells for row in rows), strict=True)
    columns = [Column(table, *pair, lines) for pair in zip(table.columns, by_column, strict=True)]

    split_column = _split_column(table, columns, config)
    label_columns, ignored = _label_columns(table, columns, split_column, config.label_columns)
    labels = read_labels(label_columns, config.decimal_mark)
    regression = is_regression(label_columns, labels, config.task_type)
    method = config.split if config.split != 'auto' else 'given' if split_column else 'scaffold'
    given = _given_split(table, split_column) if method == 'given' else None

    smiles = columns[table.smiles_column]
    molecules, errors, scaffolds = featurise(smiles.cells, scaffolds=method == 'scaffold')
    skipped = _invalid_rows(table, rows, errors, config.skip_invalid)
    valid = np.array([not error for error in errors])
    if given is not None:
        splits = {name: np.flatnonzero(given[valid] == name) for name in SPLITS}
    elif method == 'scaffold':
        splits = _scaffold_split(scaffolds, valid)
    else:
        splits = random_split(len(molecules), config.split_seed)

    names = tuple(column.name for column in label_columns)
    origin = f'from column {split_column.name!r}' if split_column and given is not None else method
    notes = [
        f'Read as {table.reading.description}. SMILES: column {smiles.name!r}. Split: {origin}.',
        f'Labels: {_some([*map(repr, names)], ", ")}.',
        *([f'Not used as labels: {", ".join(ignored)}.'] if ignored else []),
        *([f'Skipped {len(skipped)} rows with invalid SMILES:', *skipped] if skipped else []),
    ]
    if method == 'scaffold' and 2 * len(splits['train']) < len(molecules):
        notes.append(
            'Warning: most molecules share a scaffold, so under half of them are left to train on. '
            'Consider --config.split=random.'
        )
    metric = 'rmse' if regression else 'mean_average_precision'
    return Dataset(
        molecules, labels[valid], names, metric, splits, np.array(lines)[valid], tuple(notes)
    )


def _split_column(table: Table, columns: Sequence[Column], config: ConfigDict) -> Column | None:
    if config.split_column:
        return columns[table.find_column(config.split_column, 'split_column')]

    def names_splits(column: Column) -> bool:
        return 'train' in map(_SPLIT_NAMES.get, column.cleaned.values())

    found = [column for column in columns if normalise(column.name) == 'split']
    found = found or [column for column in columns if names_splits(column)]
    if len(found) > 1 and config.split in ('auto', 'given'):
        raise UserError(
            f'{table.path} has the split columns {" and ".join(repr(c.name) for c in found)}. '
            'Name the right one with --config.split_column.'
        )
    return found[0] if found else None


def _given_split(table: Table, column: Column | None) -> np.ndarray:
    if column is None:
        raise UserError(f"config.split is 'given', but {table.path} has no split column.")
    names = {cell: _SPLIT_NAMES.get(text) for cell, text in column.cleaned.items()}
    if None in names.values():
        column.refuse(lambda cell: names[cell] is None, 'is not train, valid or test.')
    return np.array([names[cell] for cell in column.cells])


def _scaffold_split(scaffolds: Sequence[str], valid: np.ndarray) -> dict[str, np.ndarray]:
    # As in OGB, a row that does not parse counts as a group of its own.
    found = iter(scaffolds)
    splits = scaffold_split([next(found) if ok else row for row, ok in enumerate(valid)])
    position = np.cumsum(valid) - 1
    return {name: position[rows[valid[rows]]] for name, rows in splits.items()}


def _label_columns(
    table: Table, columns: Sequence[Column], split_column: Column | None, wanted: str
) -> tuple[list[Column], list[str]]:
    """Returns the label columns, and a description of each column passed over."""
    ignored = []
    if wanted:
        names = [wanted] if wanted in table.columns else next(csv.reader([wanted]))
        chosen = [columns[table.find_column(name, 'label_columns')] for name in names]
    else:
        chosen = []
        for position, column in enumerate(columns):
            if position == table.smiles_column or column is split_column:
                continue
            if reason := column.why_not_a_label():
                ignored.append(f'{column.name!r} ({reason})')
            else:
                chosen.append(column)
    if not chosen:
        raise UserError(
            f'{table.path} has no label column. Beside the SMILES it has: '
            f'{", ".join(ignored) or "nothing"}. Name the labels with --config.label_columns.'
        )
    names = [column.name for column in chosen]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UserError(f'{table.path} has two label columns named {repeated[0]!r}. Rename one.')
    return chosen, ignored


def _invalid_rows(
    table: Table, rows: Sequence[Row], errors: Sequence[str], may_skip: bool
) -> list[str]:
    invalid = [
        f'  line {row.line}: {row.cells[table.smiles_column][:120]!r}: {row.problem or error}'
        for row, error in zip(rows, errors, strict=True)
        if error
    ]
    if invalid and (not may_skip or len(invalid) == len(rows)):
        listed = _some(invalid, '\n')
        raise UserError(
            f'{table.path} has invalid SMILES in {len(invalid)} of its {len(rows)} rows:\n{listed}'
            + ('' if may_skip else '\nCorrect them, or pass --config.skip_invalid=True.')
        )
    return invalid


def _some(items: Sequence[str], separator: str) -> str:
    more = [f'and {len(items) - _MAX_LISTED} more'] if len(items) > _MAX_LISTED else []
    return separator.join([*items[:_MAX_LISTED], *more])
