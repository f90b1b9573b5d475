"""The parameters that a run starts from: random, or another run's under a new head."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from ogbg_molpcba import models
from ogbg_molpcba.data.molecules import Dataset
from ogbg_molpcba.errors import UserError
from ogbg_molpcba.models.layers import Params
from ogbg_molpcba.storage.run import Run

_log = logging.getLogger(__name__)


class Keys(NamedTuple):
    params: Any
    dropout: Any


def seed_keys(seed: int) -> Keys:
    return Keys(*jax.random.split(jax.random.PRNGKey(seed)))


def initial_params(config: ConfigDict, dataset: Dataset, resuming: bool = False) -> Params:
    """With `resuming` only the shapes matter, and the run that was fine-tuned may be gone."""
    source = _source_params(config) if config.init_from and not resuming else {}
    params = jax.jit(lambda key: models.init_params(config, key))(seed_keys(config.seed).params)
    # The Flax example's models start as they do there, unless they are fine-tuned.
    if (config.model == 'BondNet' or config.init_from) and not dataset.regression:
        params['params'][models.head_name(config)]['bias'] = _base_rate_logits(dataset)
    return {'params': params['params'] | source}


def _base_rate_logits(dataset: Dataset) -> np.ndarray:
    """With 1% of positives, the first few hundred steps would otherwise go on learning this."""
    labels = dataset.labels[dataset.splits['train']]
    positives, negatives = ((labels == value).sum(axis=0) + 0.5 for value in (1, 0))
    return np.log(positives / negatives).astype(np.float32)


def _source_params(config: ConfigDict) -> Params:
    source = Run.open(Path(config.init_from))
    differences = [
        f'--config.{key}={source.config[key]}'
        for key in models.architecture_keys(config)
        if config[key] != source.config[key]
    ]
    if differences:
        raise UserError(
            f'config.init_from: the run in {source.folder} has another model. '
            f'To match it, pass {" ".join(differences)}'
        )
    step, params = source.best_params()
    _log.info('Starting from step %d of %s, with a new last layer.', step, source.folder)
    return {
        name: value for name, value in params['params'].items() if name != models.head_name(config)
    }
