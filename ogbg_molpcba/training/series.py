"""Many runs in one command: several seeds, or a sweep over settings."""

import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from ogbg_molpcba import config as configuration
from ogbg_molpcba.errors import UserError
from ogbg_molpcba.files import write_csv, write_json
from ogbg_molpcba.storage.reports import format_table, headline_scores
from ogbg_molpcba.training.job import train


def train_seeds(config: ConfigDict, workdir: Path, seeds: Sequence[int]) -> str:
    """Returns a table of each seed's scores, with their mean and sample standard deviation."""
    configs = [configuration.changed(config, seed=seed) for seed in seeds]
    scores = [headline_scores(train(each, workdir / f'seed-{each.seed}')) for each in configs]
    columns = {key: [row[key] for row in scores] for key in scores[0] if scores[0][key] is not None}
    summary: dict[str, dict[str, Any]] = {
        'mean': {key: statistics.fmean(values) for key, values in columns.items()},
        'std': {
            key: statistics.stdev(values) if len(seeds) > 1 else None
            for key, values in columns.items()
        },
    }
    rows = dict(zip(map(str, seeds), scores, strict=True)) | summary
    if jax.process_index() == 0:
        write_json(workdir / 'summary.json', rows)
    return format_table([{'seed': name, **row} for name, row in rows.items()])


def run_sweep(config: ConfigDict, workdir: Path, sweep: Callable[..., None]) -> str:
    """Trains each setting that `sweep(add)` adds. Returns a table, the best on validation first."""
    settings: list[dict[str, Any]] = []
    sweep(lambda **changes: settings.append(changes))
    if not settings:
        raise UserError("The config's sweep(add) adds no settings.")
    configs = [configuration.changed(config, **changes) for changes in settings]
    rows = []
    for changes, each in zip(settings, configs, strict=True):
        # Named by the setting alone, so that a sweep can be resumed with more steps.
        name = configuration.short_hash(changes)
        results = train(each, workdir / name)
        rows.append({'run': name, **changes, **headline_scores(results)})
        rows[-1]['validation loss'] = results['validation']['loss']
    metric = next(k for k in rows[0] if k.startswith('validation') and rows[0][k] is not None)
    rows.sort(key=lambda row: row[metric], reverse=not metric.endswith(('RMSE', 'loss')))
    if jax.process_index() == 0:
        header = list({key: None for row in rows for key in row})
        write_csv(workdir / 'sweep.csv', header, (map(row.get, header) for row in rows))
    return format_table(rows)
