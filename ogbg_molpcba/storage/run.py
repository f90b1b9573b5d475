"""A run's folder, which describes itself and can be moved."""

import contextlib
import csv
import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from ml_collections import ConfigDict

from ogbg_molpcba import config as configuration
from ogbg_molpcba import models
from ogbg_molpcba.data.molecules import FEATURE_VERSION, SPLITS, Dataset
from ogbg_molpcba.errors import UserError
from ogbg_molpcba.files import read_json, write_csv, write_json
from ogbg_molpcba.models.layers import Params
from ogbg_molpcba.storage.checkpoints import Checkpoints
from ogbg_molpcba.tasks import Tasks

FORMAT_VERSION = 1
# What may change when a run resumes. The data keys may too, as long as the data comes out the same.
_RESUMABLE_KEYS = (
    *configuration.EXECUTION_KEYS,
    'num_train_steps',
    'num_epochs',
    'patience',
    'learning_rate',
    'log_every_steps',
    'eval_every_steps',
    'checkpoint_every_steps',
)
_WRITTEN = (
    'config.json',
    'splits.csv',
    'checkpoints',
    'metrics.jsonl',
    'events.out.tfevents.*',
    'results.json',
    'tasks.csv',
    'curves.png',
)
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Run:
    folder: Path
    config: ConfigDict
    tasks: Tasks
    fingerprint: dict[str, str]

    @staticmethod
    def open(folder: Path) -> 'Run':
        if not (folder / 'run.json').is_file():
            problem = 'has no run.json' if folder.is_dir() else 'does not exist'
            raise UserError(f"{folder} is not a run's folder: it {problem}.")
        stored = read_json(folder / 'run.json')
        try:
            versions = stored['format_version'], stored['feature_version']
            if versions != (FORMAT_VERSION, FEATURE_VERSION):
                raise UserError(
                    f'{folder} has format version {versions[0]} and feature version {versions[1]}, '
                    'from a newer release. Upgrade ogbg-molpcba to open it.'
                )
            tasks: Any = {
                k: tuple(v) if isinstance(v, list) else v for k, v in stored['tasks'].items()
            }
            config = configuration.complete(read_json(folder / 'config.json'))
            return Run(folder, config, Tasks(**tasks), stored['data'])
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(
                f'The description of the run in {folder} is damaged: {error!r}'
            ) from error

    def with_overrides(self, overrides: Mapping[str, Any], also: Sequence[str] = ()) -> ConfigDict:
        """The run's config, changed only in ways that keep its model the same."""
        config = configuration.changed(self.config, **overrides)
        allowed = (*configuration.EXECUTION_KEYS, 'dtype', 'batch_size', *also)
        for key in overrides:
            if key not in allowed and config[key] != self.config[key]:
                raise UserError(
                    f'config.{key} was fixed at {self.config[key]!r} when the run was trained. '
                    f'These can change now: {", ".join(allowed)}.'
                )
        return config

    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.folder / 'checkpoints')

    def best_params(self) -> tuple[int, Params]:
        best = self.checkpoints().best()
        return best.step, best.fill(models.param_shapes(self.config), prefix='params.')

    def check_resumes_stored_run(self) -> None:
        """Refuses to go on from another model or other data, or to overwrite other files."""
        taken = [path for pattern in _WRITTEN for path in self.folder.glob(pattern)]
        if taken and not (self.folder / 'run.json').exists():
            raise UserError(
                f"{self.folder} is not a run's folder, and a run would overwrite {taken[0]}. "
                'Give another --workdir.'
            )
        if not self.checkpoints().steps():
            return
        stored = Run.open(self.folder)
        changes = {
            key: f'{key} was {stored.config[key]!r} and is now {value!r}'
            for key, value in self.config.items()
            if value != stored.config[key]
        }
        data = [
            part for part, value in self.fingerprint.items() if value != stored.fingerprint[part]
        ]
        data += ['task names'] * (self.tasks.names != stored.tasks.names)
        data += ['task type'] * (self.tasks.regression != stored.tasks.regression)
        allowed = _RESUMABLE_KEYS + (() if data else configuration.DATA_KEYS)
        refused = [change for key, change in changes.items() if key not in allowed]
        refused += [f'the data differs in its {" and ".join(data)}'] * bool(data)
        if refused:
            raise UserError(
                f'Cannot resume the run in {self.folder}: {"; ".join(refused)}. '
                'Give another --workdir to start a new run.'
            )
        for change in changes.values():
            _log.info('Changed since the run stopped: %s', change)

    def write(self, dataset: Dataset) -> None:
        description = {
            'format_version': FORMAT_VERSION,
            'feature_version': FEATURE_VERSION,
            'tasks': dataclasses.asdict(self.tasks),
            'data': self.fingerprint,
        }
        write_json(self.folder / 'run.json', description)  # first: it marks the folder as ours
        names = np.empty(len(dataset.molecules), object)
        for name, indices in dataset.splits.items():
            names[indices] = name
        write_csv(
            self.folder / 'splits.csv', ['row', 'split'], zip(dataset.origins, names, strict=True)
        )
        write_json(self.folder / 'config.json', self.config.to_dict())

    def read_splits(self) -> dict[str, np.ndarray]:
        with (self.folder / 'splits.csv').open(newline='') as file:
            names = np.array([row['split'] for row in csv.DictReader(file)])
        return {name: np.flatnonzero(names == name) for name in SPLITS}


@contextlib.contextmanager
def exclusively(folder: Path) -> Iterator[None]:
    """Holds a lock on the folder, which the system drops if the process dies."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / '.lock').acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(
            f'Another process is training in {folder}. Stop it, or give another --workdir.'
        ) from None
    with lock:
        yield
