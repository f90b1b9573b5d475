"""Many runs in one command: several seeds, or a sweep over settings."""

import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from ogbg_molpcba import config as configuration
from ogbg_molpcba import metrics
from ogbg_molpcba.data.sources import load_dataset
from ogbg_molpcba.errors import UserError
from ogbg_molpcba.files import write_csv, write_json
from ogbg_molpcba.storage.reports import format_table, headline_scores
from ogbg_molpcba.training.job import selection_metric, train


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
    try:
        sweep(lambda **changes: settings.append(changes))
    except Exception as error:
        raise UserError(f"The config's sweep(add) fails: {error!r}") from error
    if not settings:
        raise UserError("The config's sweep(add) adds no settings.")
    configs = [configuration.changed(config, **changes) for changes in settings]
    metric = selection_metric(configs[0], load_dataset(configs[0]))
    scored = []
    for changes, each in zip(settings, configs, strict=True):
        # Named by the setting alone, so that a sweep can be resumed with more steps.
        name = configuration.short_hash(changes)
        results = train(each, workdir / name)
        row = {'run': name, **changes, **headline_scores(results)}
        row['validation loss'] = results['validation']['loss']
        scored.append((metrics.merit(metric, results['validation'].get(metric)), row))
    rows = [row for _, row in sorted(scored, key=lambda pair: -pair[0])]
    if jax.process_index() == 0:
        header = list({key: None for row in rows for key in row})
        write_csv(workdir / 'sweep.csv', header, (map(row.get, header) for row in rows))
    return format_table(rows)
