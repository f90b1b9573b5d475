"""Streams a table through a model, into a CSV with one row for each row."""

import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ogbg_molpcba.data.features import featurise
from ogbg_molpcba.errors import UserError
from ogbg_molpcba.files import as_spreadsheet_text, write_csv
from ogbg_molpcba.predictor import Ensemble, Predictor
from ogbg_molpcba.progress import progress_bar
from ogbg_molpcba.tables.reader import open_table

_CHUNK_ROWS = 8192
_log = logging.getLogger(__name__)


def predict_file(
    model: Predictor | Ensemble,
    source: Path,
    output: Path,
    *,
    smiles_column: str = '',
    embeddings: bool = False,
) -> None:
    table = open_table(source, smiles_column)
    if output.exists() and output.samefile(source):
        raise UserError(f'--output would overwrite the input, {source}.')
    if output.suffix.lower() != '.csv' or output.is_dir():
        raise UserError(f'--output must be a file whose name ends in .csv, not {output}.')
    smiles_name = table.columns[table.smiles_column]
    _log.info('Read as %s. SMILES: column %r.', table.reading.description, smiles_name)

    added = {'predictions': list(model.task_names)}
    if isinstance(model, Ensemble):
        added['spread'] = [f'{name}_std' for name in model.task_names]
    if embeddings:
        added['embeddings'] = [f'embedding_{i}' for i in range(model.embeddings([]).shape[1])]
    names = [*itertools.chain(*added.values())]
    header = _header(table.columns, names)
    num_rows = num_bad = 0

    def rows() -> Iterator[list[str]]:
        nonlocal num_rows, num_bad
        remaining = table.rows()
        while chunk := [*itertools.islice(remaining, _CHUNK_ROWS)]:
            smiles = [row.cells[table.smiles_column] for row in chunk]
            molecules, errors, _ = featurise(smiles, progress=False)
            outputs = model.outputs(molecules, embeddings)
            values = iter(np.hstack([outputs[kind] for kind in added]))
            for row, error in zip(chunk, errors, strict=True):
                numbers = [] if error else next(values).tolist()
                if not all(map(math.isfinite, numbers)):
                    error = "the model's output is not finite"
                texts = [''] * len(names) if error else [f'{x:.9g}' for x in numbers]
                num_bad += bool(error)
                yield [*map(as_spreadsheet_text, row.cells), *texts, row.problem or error]
            num_rows += len(chunk)
            bar.update(len(chunk))

    with progress_bar('Predicting', unit=' rows') as bar:
        write_csv(output, header, rows())
    _log.info(
        'Wrote %d rows to %s; %d invalid (see column %r).', num_rows, output, num_bad, header[-1]
    )


def _header(columns: Sequence[str], added: Sequence[str]) -> list[str]:
    """The input's names stay; an added name that is taken gets a suffix."""
    header = list(columns)
    for name, suffix in [*((name, '_predicted') for name in added), ('error', '_reason')]:
        while name in header:
            name += suffix
        header.append(name)
    return header
