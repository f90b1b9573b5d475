"""A training job from end to end: data, checks, the loop, and the results."""

import contextlib
import logging
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from ml_collections import ConfigDict

from ogbg_molpcba import config as configuration
from ogbg_molpcba import devices, metrics
from ogbg_molpcba.data.molecules import Dataset
from ogbg_molpcba.data.sources import canonical_name, load_dataset
from ogbg_molpcba.errors import UserError
from ogbg_molpcba.files import write_json
from ogbg_molpcba.storage import reports
from ogbg_molpcba.storage.logs import read_records
from ogbg_molpcba.storage.run import Run, exclusively
from ogbg_molpcba.tasks import Tasks
from ogbg_molpcba.training.loop import Trainer

_log = logging.getLogger(__name__)


def train(config: ConfigDict, workdir: Path) -> dict[str, Any]:
    """Trains or resumes the run in `workdir`, and returns its results."""
    devices.announce(config)
    dataset = load_dataset(config)
    config = configuration.changed(
        config, dataset=canonical_name(config.dataset), num_classes=len(dataset.task_names)
    )
    run = Run(workdir, config, Tasks.of(dataset), dataset.fingerprint())
    _check_splits(dataset)
    metric = selection_metric(config, dataset)
    writes = jax.process_index() == 0
    with exclusively(workdir) if writes else contextlib.nullcontext():
        run.check_resumes_stored_run()
        trainer = Trainer(run, dataset, metric)
        multihost_utils.sync_global_devices('restored')  # no process still reads what we rewrite
        if writes:
            run.write(dataset)
        size = sum(x.size for x in jax.tree.leaves(trainer.state.params))
        _log.info('Model: %s, %s parameters. Folder: %s', config.model, f'{size:,}', workdir)
        trainer.train()
        multihost_utils.sync_global_devices('trained')
        results, by_task = trainer.evaluator.results(*run.best_params())
        if writes:
            reports.write_task_table(workdir / 'tasks.csv', by_task)
            reports.plot_curves(workdir / 'curves.png', {workdir.name: read_records(workdir)})
            write_json(workdir / 'results.json', results)
            _log.info('Results: %s', workdir / 'results.json')
    return results


def _check_splits(dataset: Dataset) -> None:
    for split in ('train', 'validation'):
        indices = dataset.splits[split]
        if np.isnan(dataset.labels).all(axis=1)[indices].all():
            raise UserError(
                f'The {split} split has no {"labels" if len(indices) else "molecules"}. '
                'Give a split column with train and valid rows, or pass --config.split=random.'
            )
    if not len(dataset.splits['test']):
        _log.warning('The test split is empty, so there will be no test score.')


def selection_metric(config: ConfigDict, dataset: Dataset) -> str:
    """The validation score that picks the best checkpoint."""
    metric = dataset.metric if config.best_metric == 'auto' else config.best_metric
    labels = dataset.labels[dataset.splits['validation']]
    scores, _ = metrics.score(np.zeros_like(labels), labels, Tasks.of(dataset))
    if metric not in scores:
        kind = 'regression' if dataset.regression else 'classification'
        raise UserError(f'config.best_metric {metric!r} is not a score for {kind}.')
    if scores['num_scored_tasks'] < len(dataset.task_names):
        _log.warning(
            'Only %d of %d tasks can be scored on validation; the others have %s there.',
            scores['num_scored_tasks'],
            len(dataset.task_names),
            'no labels' if dataset.regression else 'only one class',
        )
    if scores[metric] is None:
        _log.warning('The best checkpoint will be chosen by validation loss.')
        return 'loss'
    return metric
