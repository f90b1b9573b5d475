"""Orbax checkpoints of a run: the latest two, and the best on validation."""

import logging
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp

from ogbg_molpcba.errors import UserError
from ogbg_molpcba.files import checksum

_log = logging.getLogger(__name__)


class Selection(NamedTuple):
    """The best step so far. A new best is always saved, so the latest checkpoint knows it."""

    step: int | None = None
    score: float | None = None
    evaluations_since: int = 0


class Checkpoint(NamedTuple):
    step: int
    arrays: dict[str, np.ndarray]
    best: Selection

    def fill(self, template: Any, prefix: str = '') -> Any:
        """Returns the tree `template` with the stored array in each of its places."""
        names = flatten(template)
        return jax.tree.unflatten(
            jax.tree.structure(template), [self.arrays[prefix + name] for name in names]
        )


class DamagedCheckpoint(UserError):
    pass


def flatten(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator='.'): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


class Checkpoints:
    """Each is a folder named after its step, of plain arrays that load on any device."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self._best_of: dict[int, int | None] = {}

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self.folder.glob('*') if path.name.isdecimal())

    def save(self, step: int, state: Any, best: Selection) -> None:
        """Every process calls this. Older checkpoints go only once the new one is whole."""
        arrays = {name: np.asarray(leaf) for name, leaf in flatten(state).items()}
        metadata = {'best': best._asdict(), 'checksum': _checksum(arrays)}
        try:
            _checkpointer().save(self.folder / str(step), arrays, custom_metadata=metadata)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            self._remove_unfinished()
            raise UserError(
                f'Cannot save step {step} in {self.folder}: {str(error)[:300]}\n'
                'The earlier checkpoints are intact, and the same command resumes from them.'
            ) from error
        self._best_of[step] = best.step
        latest = self.steps()[-2:]
        if all(step in self._best_of for step in latest):
            keep = {*latest, *(self._best_of[step] for step in latest)}
            self._remove([self.folder / str(step) for step in self.steps() if step not in keep])

    def restore(self, step: int) -> Checkpoint:
        path = self.folder / str(step)
        try:
            checkpointer = _checkpointer()
            metadata = checkpointer.metadata(path).custom_metadata
            arrays = {name: np.asarray(x) for name, x in checkpointer.restore(path).items()}
            if _checksum(arrays) != metadata['checksum']:
                raise ValueError('its checksum does not match')
            best = Selection(**metadata['best'])
        except Exception as error:  # damage surfaces from Orbax as almost any exception
            raise DamagedCheckpoint(
                f'The checkpoint {path} is damaged: {str(error)[:200]}'
            ) from error
        self._best_of[step] = best.step
        return Checkpoint(step, arrays, best)

    def latest(self) -> Checkpoint | None:
        """The newest checkpoint that is whole."""
        steps = self.steps()
        for step in reversed(steps):
            try:
                return self.restore(step)
            except DamagedCheckpoint as error:
                if step == steps[0]:
                    raise UserError(f'{error}\nNo earlier checkpoint is left.') from error
                _log.warning('%s\nFalling back to the checkpoint before it.', error)
        return None

    def best(self) -> Checkpoint:
        latest = self.latest()
        if latest is None:
            raise UserError(f'{self.folder.parent} has no checkpoint yet.')
        if latest.best.step is None:
            _log.warning('The run has not been evaluated yet; using its step %d.', latest.step)
        if latest.best.step in (None, latest.step):
            return latest
        try:
            return self.restore(latest.best.step)
        except DamagedCheckpoint as error:
            _log.warning('%s\nUsing the latest, step %d, in place of the best.', error, latest.step)
            return latest

    def rewind(self, step: int) -> None:
        """Clears the way to train on from `step`. Damaged later checkpoints are set aside."""
        self._remove_unfinished()
        for later in self.steps():
            if later > step and jax.process_index() == 0:
                aside = self.folder / f'{later}.damaged'
                shutil.rmtree(aside, ignore_errors=True)
                (self.folder / str(later)).rename(aside)

    def _remove_unfinished(self) -> None:
        self._remove([*self.folder.glob('*orbax-checkpoint-tmp*'), *self.folder.glob('*.old')])

    def _remove(self, paths: list[Path]) -> None:
        if jax.process_index() == 0:
            for path in paths:
                # Renamed first, so that a kill cannot leave half a checkpoint under a step's name.
                shutil.rmtree(path.rename(path.with_suffix('.old')), ignore_errors=True)


def _checkpointer() -> Any:
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler())


def _checksum(arrays: dict[str, np.ndarray]) -> str:
    return checksum(arrays[name] for name in sorted(arrays))
