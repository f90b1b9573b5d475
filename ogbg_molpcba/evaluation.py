"""Scores a model on the held-out splits."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from ogbg_molpcba import config as configuration
from ogbg_molpcba import devices, metrics, self_check
from ogbg_molpcba.data.molecules import Dataset
from ogbg_molpcba.data.sources import load_dataset
from ogbg_molpcba.errors import UserError
from ogbg_molpcba.executor import Executor
from ogbg_molpcba.metrics import Scores
from ogbg_molpcba.models.layers import Params
from ogbg_molpcba.storage.run import Run
from ogbg_molpcba.tasks import Tasks

_HELD_OUT = ('validation', 'test')
_log = logging.getLogger(__name__)


class Evaluator:
    def __init__(self, executor: Executor, dataset: Dataset, tasks: Tasks) -> None:
        self._executor = executor
        self._dataset = dataset
        self._tasks = tasks
        held_out = np.concatenate([dataset.splits[split] for split in _HELD_OUT])
        self._batcher = executor.batcher(dataset.molecules, held_out)

    def score(self, params: Params, split: str) -> tuple[Scores, list[Scores]]:
        indices = self._dataset.splits[split]
        molecules = self._dataset.molecules.take(indices)
        outputs = self._executor.apply(params, molecules, self._batcher)['logits']
        if not np.isfinite(outputs).all():
            raise UserError(
                f"The model's outputs on the {split} split are not finite: its training has "
                'diverged. Try a lower --config.learning_rate.'
            )
        return metrics.score(outputs, self._dataset.labels[indices], self._tasks)

    def results(self, step: int, params: Params) -> tuple[dict[str, Any], dict[str, list[Scores]]]:
        """The content of `results.json`, and each split's scores by task."""
        params = self._executor.replicate(params)
        results: dict[str, Any] = {'step': step, 'num_devices': self._executor.mesh.size}
        by_task = {}
        for split in _HELD_OUT:
            results[split], by_task[split] = self.score(params, split)
            _log.info('Best step, %d, on %s: %s', step, split, metrics.describe(results[split]))
        return results, by_task


def evaluate(run: Run, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Scores a saved run's best checkpoint."""
    config = run.with_overrides(overrides, also=configuration.DATA_KEYS)
    devices.announce(config)
    step, params = run.best_params()
    dataset = load_dataset(config)
    if (dataset.task_names, dataset.regression) != (run.tasks.names, run.tasks.regression):
        raise UserError(
            f'The run predicts {len(run.tasks.names)} tasks, from {run.tasks.names[0]!r} on, and '
            f'{config.dataset} does not have the same tasks in the same order.'
        )
    fingerprint = dataset.fingerprint()
    changed = [
        part for part in ('molecules', 'labels') if fingerprint[part] != run.fingerprint[part]
    ]
    if not changed and not {'split', 'split_seed', 'split_column'} & set(overrides):
        dataset = dataclasses.replace(dataset, splits=run.read_splits())
    elif changed and not set(configuration.DATA_KEYS) & set(overrides):
        raise UserError(
            f'The {" and ".join(changed)} in {config.dataset} have changed since the run. '
            'Name it with --config.dataset to score it as it is now.'
        )
    elif fingerprint != run.fingerprint:
        _log.warning("These are not the run's own splits: it may have trained on these molecules.")
        if left_out := len(dataset.splits['train']):
            _log.warning(
                'The %d molecules of the train split are not scored. To score every molecule, '
                'pass --config.split=test.',
                left_out,
            )
    if not any(len(dataset.splits[split]) for split in _HELD_OUT):
        raise UserError(f'{config.dataset} has no validation or test molecules to score.')
    executor = Executor(config)
    self_check.check(executor, params, dataset.molecules)
    return Evaluator(executor, dataset, run.tasks).results(step, params)[0]
