"""Trained models for use from Python: SMILES in, arrays out."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from ogbg_molpcba import config as configuration
from ogbg_molpcba import devices, models, self_check
from ogbg_molpcba.data.features import featurise
from ogbg_molpcba.data.molecules import Molecules
from ogbg_molpcba.data.walks import with_walks
from ogbg_molpcba.errors import UserError
from ogbg_molpcba.executor import Executor
from ogbg_molpcba.models.layers import Params
from ogbg_molpcba.storage.checkpoints import flatten
from ogbg_molpcba.storage.run import Run
from ogbg_molpcba.tasks import Tasks

_Path = str | os.PathLike[str]


class _FromSmiles:
    """Each method returns a row for each SMILES, in order. The row of an invalid one is NaN."""

    tasks: Tasks

    @property
    def task_names(self) -> tuple[str, ...]:
        return self.tasks.names

    def logits(self, smiles: Sequence[str]) -> np.ndarray:
        """[len(smiles), tasks]. For regression these are the predictions themselves."""
        return self._rows('logits', smiles)

    def predict(self, smiles: Sequence[str]) -> np.ndarray:
        """[len(smiles), tasks]: probabilities, or for regression values in the labels' units."""
        return self._rows('predictions', smiles)

    def embeddings(self, smiles: Sequence[str]) -> np.ndarray:
        """[len(smiles), width]: what the last layer reads. An ensemble's lie side by side."""
        return self._rows('embeddings', smiles)

    def errors(self, smiles: Sequence[str]) -> list[str]:
        """Why each SMILES is invalid, or '' if it is valid."""
        return featurise(_texts(smiles), progress=False).errors

    def outputs(self, molecules: Molecules, embeddings: bool = False) -> dict[str, np.ndarray]:
        """Everything that the methods return, by name, for molecules already featurised."""
        raise NotImplementedError

    def _rows(self, name: str, smiles: Sequence[str]) -> np.ndarray:
        molecules, errors, _ = featurise(_texts(smiles), progress=False)
        values = self.outputs(molecules, embeddings=name == 'embeddings')[name]
        rows = np.full((len(errors), values.shape[1]), np.nan, np.float32)
        rows[np.array([not error for error in errors], bool)] = values
        return rows


class Predictor(_FromSmiles):
    """One model. `params` is the Flax example's tree, {'params': {...}}."""

    def __init__(
        self, config: ConfigDict | Mapping[str, Any], params: Params, tasks: Tasks | None = None
    ) -> None:
        self.config = configuration.complete(config)
        self.tasks = tasks or Tasks(tuple(f'task_{i}' for i in range(self.config.num_classes)))
        devices.backend_name(self.config)
        _check_params(self.config, params)
        self._executor = Executor(self.config, jax.local_devices())
        self._batcher = self._executor.batcher()
        self.params = self._executor.replicate(params)
        self._is_checked = False

    def outputs(self, molecules: Molecules, embeddings: bool = False) -> dict[str, np.ndarray]:
        if configuration.needs_walks(self.config):
            molecules = with_walks(molecules)
        if len(molecules) and not self._is_checked:
            self_check.check(self._executor, self.params, molecules)
            self._is_checked = True
        outputs = self._executor.apply(self.params, molecules, self._batcher, embeddings)
        logits = outputs['logits'] = self.tasks.in_label_units(outputs['logits'])
        predictions = logits if self.tasks.regression else np.exp(-np.logaddexp(0, -logits))
        return outputs | {'predictions': predictions}


class Ensemble(_FromSmiles):
    """Several models of the same tasks. Predictions and logits are their means."""

    def __init__(self, members: Sequence[Predictor]) -> None:
        if len(members) < 2:
            raise UserError('An ensemble needs at least two models.')
        if len({(member.tasks.names, member.tasks.regression) for member in members}) > 1:
            raise UserError(
                'The models of an ensemble must have the same tasks, in the same order.'
            )
        self.members = tuple(members)
        self.tasks = members[0].tasks

    def spread(self, smiles: Sequence[str]) -> np.ndarray:
        """[len(smiles), tasks]: the standard deviation of the members' predictions."""
        return self._rows('spread', smiles)

    def outputs(self, molecules: Molecules, embeddings: bool = False) -> dict[str, np.ndarray]:
        each = [member.outputs(molecules, embeddings) for member in self.members]
        found = {name: [outputs[name] for outputs in each] for name in each[0]}
        joined = {'embeddings': np.hstack(found.pop('embeddings'))} if embeddings else {}
        means = {name: np.mean(values, axis=0) for name, values in found.items()}
        return means | joined | {'spread': np.std(found['predictions'], axis=0)}


def load(workdir: _Path | Sequence[_Path], *more: _Path, **overrides: Any) -> Predictor | Ensemble:
    """Loads a run's best checkpoint; from several runs, an `Ensemble`.

    Keywords change how it is computed, as in `load(workdir, fused=False)`.
    """
    workdirs = [workdir, *more] if isinstance(workdir, str | os.PathLike) else [*workdir, *more]
    members = [
        Predictor(run.with_overrides(overrides), run.best_params()[1], run.tasks)
        for run in (Run.open(Path(folder)) for folder in workdirs)
    ]
    return members[0] if len(members) == 1 else Ensemble(members)


def _texts(smiles: Sequence[str]) -> list[str]:
    if isinstance(smiles, str):
        raise TypeError(f'Pass a list of SMILES, such as [{smiles!r}].')
    return [text if isinstance(text, str) else '' for text in smiles]  # None, or pandas' NaN


def _check_params(config: ConfigDict, params: Params) -> None:
    found, expected = (
        {name: tuple(x.shape) for name, x in flatten(tree).items()}
        for tree in (params, models.param_shapes(config))
    )
    for name in expected | found:
        if found.get(name) != expected.get(name):
            raise UserError(
                f'The parameters do not fit the config: {name} is {found.get(name, "missing")}, '
                f'and should be {expected.get(name, "absent")}.'
            )
