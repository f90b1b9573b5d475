"""The length of a run, its learning rate and its optimiser."""

import math

import jax
import optax
from ml_collections import ConfigDict


def num_steps(config: ConfigDict, num_molecules: int) -> int:
    if config.num_epochs:
        return math.ceil(config.num_epochs * num_molecules / config.batch_size)
    return config.num_train_steps


def make_schedule(config: ConfigDict, steps: int) -> optax.Schedule:
    """The learning rate after a number of completed steps."""
    rate, warmup = config.learning_rate, int(config.warmup_fraction * steps)
    cosine = config.schedule == 'cosine'
    main = optax.cosine_decay_schedule(rate, steps - warmup) if cosine else lambda _: rate
    if not warmup:
        return main
    return optax.join_schedules(
        [optax.linear_schedule(rate / warmup, rate, warmup), main], [warmup]
    )


def make_optimizer(config: ConfigDict, steps: int) -> optax.GradientTransformation:
    schedule = make_schedule(config, steps)
    if config.optimizer == 'sgd':
        update = optax.sgd(schedule, config.momentum)
    elif config.optimizer == 'adam':
        update = optax.adam(schedule)
    else:
        update = optax.adamw(schedule, weight_decay=config.weight_decay, mask=_matrices)
    clip = optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity()
    return optax.chain(clip, update)


def _matrices(params: optax.Params) -> optax.Params:
    """Biases and LayerNorm's parameters do not decay."""
    return jax.tree.map(lambda x: x.ndim > 1, params)
