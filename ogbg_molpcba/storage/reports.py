"""Tables and pictures for people: of one run, and of several side by side."""

import logging
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ogbg_molpcba.errors import UserError
from ogbg_molpcba.files import as_spreadsheet_text, atomically, read_json, write_csv
from ogbg_molpcba.metrics import Scores
from ogbg_molpcba.storage.logs import Record, read_records

SCORES = {'mean_average_precision': 'mean AP', 'roc_auc': 'ROC-AUC', 'rmse': 'RMSE'}
_CURVES = {
    'train_loss': 'Training loss',
    'validation_loss': 'Validation loss',
    **{f'validation_{key}': f'Validation {title}' for key, title in SCORES.items()},
    'molecules_per_second': 'Molecules per second',
}
_log = logging.getLogger(__name__)


def write_task_table(path: Path, tasks: Mapping[str, Sequence[Scores]]) -> None:
    rows = [
        {'split': split, **row, 'task': as_spreadsheet_text(row['task'])}
        for split, of_split in tasks.items()
        for row in of_split
    ]
    write_csv(path, list(rows[0]), (row.values() for row in rows))


def plot_curves(path: Path, runs: Mapping[str, Sequence[Record]]) -> None:
    from matplotlib.figure import Figure

    logged = {
        k for records in runs.values() for r in records for k, v in r.items() if v is not None
    }
    curves = [key for key in _CURVES if key in logged] or ['train_loss']
    figure = Figure(figsize=(3.4 * len(curves), 3.4), layout='constrained')
    for axes, key in zip(figure.subplots(1, len(curves), squeeze=False)[0], curves, strict=True):
        for records in runs.values():
            points = [record for record in records if record.get(key) is not None]
            axes.plot([r['step'] for r in points], [r[key] for r in points], marker='.')
        axes.set(title=_CURVES[key], xlabel='Step')
        axes.set_ylim(bottom=0 if key == 'molecules_per_second' else None)
        axes.grid(alpha=0.3)
    if len(runs) > 1:
        figure.legend(figure.axes[0].lines, list(runs), loc='outside lower center', ncols=3)
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise UserError(f'Cannot draw into {path}: give it an ending such as .png, .svg or .pdf.')
    with atomically(path) as scratch:
        figure.savefig(scratch, dpi=110)


def compare(folders: Sequence[Path], picture: Path) -> str:
    """Draws the runs' curves together, and returns a table of their scores and speed."""
    rows, runs = [], {}
    for folder in folders:
        config = read_json(folder / 'config.json')
        records = runs[str(folder)] = read_records(folder)
        speeds = [record['molecules_per_second'] for record in records]
        row = {
            'run': folder,
            'model': config['model'],
            'fused': config['fused'],
            'steps': records[-1]['step'] if records else 0,
            'molecules/s': round(statistics.median(speeds)) if speeds else None,
        }
        if (folder / 'results.json').exists():
            results = read_json(folder / 'results.json')
            row |= {'best step': results['step'], **headline_scores(results)}
        rows.append(row)
    first, *others = (read_json(folder / 'run.json')['data'] for folder in folders)
    if any(data != first for data in others):
        _log.warning('These runs have different data or splits, so their scores do not compare.')
    plot_curves(picture, runs)
    return format_table(rows)


def headline_scores(results: Mapping[str, Any]) -> dict[str, Any]:
    return {
        f'{split} {title}': results[split][key]
        for split in ('validation', 'test')
        for key, title in SCORES.items()
        if key in results[split]
    }


def format_table(rows: Sequence[Mapping[str, Any]]) -> str:
    """A Markdown table, aligned so that it also reads well in a terminal."""
    from tabulate import tabulate

    return tabulate(rows, headers='keys', tablefmt='github', floatfmt='.4g', missingval='-')
