"""One training step, as a function to compile."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from ogbg_molpcba.batching.graphs import Batch
from ogbg_molpcba.executor import AXIS, Executor
from ogbg_molpcba.models.layers import Params


class Totals(NamedTuple):
    """Sums over labels, kept on the device until a log step reads them."""

    loss: Any = np.float32(0)
    correct: Any = np.float32(0)
    labels: Any = np.float32(0)


class TrainState(NamedTuple):
    params: Params
    optimizer: optax.OptState
    step: Any = np.int32(0)  # steps completed
    totals: Totals = Totals()
    diverged: Any = np.False_  # once true, the rest stays as it was after the last good step


def gradient(
    executor: Executor, regression: bool, params: Params, batch: Batch, key: Array | None = None
) -> tuple[Params, Totals]:
    """The gradient of the mean loss over all labels of the batch, on whichever device they lie."""

    def summed_loss(params: Params, tiles: Batch, keys: Array | None) -> tuple[Array, Totals]:
        outputs, _ = executor.forward(params, tiles.graphs, None if keys is None else keys[0])
        known = ~jnp.isnan(tiles.labels)
        labels, outputs = jnp.where(known, tiles.labels, 0), jnp.where(known, outputs, 0)
        loss_of = optax.squared_error if regression else optax.sigmoid_binary_cross_entropy
        loss = jnp.sum(loss_of(outputs, labels), where=known)
        correct = jnp.sum((outputs > 0) == labels, where=known, dtype=jnp.float32)
        return loss, Totals(loss, correct, known.sum(dtype=jnp.float32))

    def on_device(params: Params, batch: Batch, keys: Array | None) -> tuple[Params, Totals]:
        def of_tiles(inputs: tuple[Batch, Array | None]) -> tuple[Params, Totals]:
            return jax.grad(summed_loss, has_aux=True)(params, *inputs)

        grads, totals = lax.psum(executor.sum_over_tiles(of_tiles, (batch, keys)), AXIS)
        return jax.tree.map(lambda g: g / jnp.maximum(totals.labels, 1), grads), totals

    keys = None if key is None else jax.random.split(key, len(batch.molecule))
    specs = (jax.P(), jax.P(AXIS), jax.P(AXIS))
    return executor.on_each_device(on_device, specs, jax.P())(params, batch, keys)


def make_train_step(
    executor: Executor, optimizer: optax.GradientTransformation, regression: bool
) -> Any:
    """Returns a jitted function of (state, batch, key) to the next state and the batch's loss."""

    def train_step(state: TrainState, batch: Batch, key: Array) -> tuple[TrainState, Array]:
        step = state.step + 1
        grads, totals = gradient(
            executor, regression, state.params, batch, jax.random.fold_in(key, step)
        )
        updates, optimizer_state = optimizer.update(grads, state.optimizer, state.params)
        new = TrainState(
            params=optax.apply_updates(state.params, updates),
            optimizer=optimizer_state,
            step=step,
            totals=jax.tree.map(jnp.add, state.totals, totals),
        )
        # A non-finite cotangent in any layer shows in its bias, and biases are cheap to look at.
        biases = [grad for grad in jax.tree.leaves(grads) if grad.ndim == 1]
        is_good = ~state.diverged & jnp.isfinite(jnp.hstack([totals.loss, *biases])).all()
        old = state._replace(diverged=np.True_)
        state = jax.tree.map(lambda new, old: jnp.where(is_good, new, old), new, old)
        return state, jnp.where(is_good, totals.loss / jnp.maximum(totals.labels, 1), jnp.nan)

    return executor.jit(train_step, donate_argnums=0, out_shardings=executor.replicated)
