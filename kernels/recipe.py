"""The mathematics of every operation, forward and backward, over one block of rows.

Each operation is this pass with some stages left out:

    activated = dropout(f(x + bias) * (gate + gate_bias))
    y = normalise(activated + residual) * scale + offset

A stage runs if its operand is there. The cotangent of `name` is called `d_name`.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from kernels.activations import ACTIVATIONS
from kernels.block import Arrays, Block
from kernels.dropout import keep_mask


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What is fixed about an operation when it is traced."""

    activation: str | None = None
    dropout_rate: float = 0.0
    epsilon: float | None = None  # None leaves the normalisation out
    return_activated: bool = False

    @property
    def name(self) -> str:
        stages = [self.activation, None if self.epsilon is None else 'layer_norm']
        return '_'.join(filter(None, stages))

    @property
    def outputs(self) -> tuple[str, ...]:
        return ('y', 'activated') if self.return_activated else ('y',)

    def saves_output(self, dtype: jnp.dtype) -> bool:
        """Whether the output alone gives the gradient. The next layer keeps it anyway."""
        if self.epsilon is not None:
            return False
        # A half-precision tanh has lost its tail, while a sign survives any rounding.
        return self.activation == 'relu' or (self.activation == 'tanh' and dtype == jnp.float32)

    def forward(self, block: Block, values: Arrays) -> Arrays:
        y = activated = self._activate(block, values)
        if self.epsilon is not None:
            y, _ = _normalise(block, _add(activated, values.get('residual')), self.epsilon)
            y = block.once(_add(_multiply(y, values.get('scale')), values.get('offset')))
        return {'y': y, 'activated': activated}

    def backward(self, block: Block, values: Arrays) -> Arrays:
        """The gradient from the saved inputs. Statistics and the mask are computed again."""
        dy = values['d_y']
        grads = {}
        if self.epsilon is not None:
            activated = self._activate(block, values)
            total = _add(activated, values.get('residual'))
            h, inverse_deviation = _normalise(block, total, self.epsilon)
            scale, d_scale = values.get('scale'), block.once(dy * h)
            grads = {'d_scale': d_scale, 'd_offset': dy}
            centred = _multiply(dy, scale) - block.weighted_mean(dy, scale)
            dy = block.once(inverse_deviation * (centred - h * block.weighted_mean(d_scale, scale)))
            grads['d_residual'] = dy
            dy = _add(dy, values.get('d_activated'))
            if self.activation == 'relu':
                return grads | self.backward_from_output(block, {'y': activated, 'd_y': dy})
        if self.activation is not None:
            activation = ACTIVATIONS[self.activation]
            x = _add(values['x'], values.get('bias'))
            dy = self._dropout(block, dy)
            if 'gate' in values:
                grads['d_gate'] = grads['d_gate_bias'] = dy * activation.value(x)
                dy = dy * _add(values['gate'], values.get('gate_bias'))
            dy = block.once(activation.gradient(x, dy))
        return grads | {'d_x': dy, 'd_bias': dy}

    def backward_from_output(self, block: Block, values: Arrays) -> Arrays:
        """The gradient of a ReLU or a tanh, from its output after dropout."""
        assert self.activation is not None
        gradient = ACTIVATIONS[self.activation].gradient_from_output
        assert gradient is not None
        y, dy = values['y'], values['d_y']
        if self.activation == 'relu':
            # A dropped element is 0 in y, so it needs no second look at the mask.
            dx = gradient(y, dy * self._dropout_scale)
        else:
            dx = gradient(y * (1 - self.dropout_rate), self._dropout(block, dy))
        dx = block.once(dx)
        return {'d_x': dx, 'd_bias': dx}

    def _activate(self, block: Block, values: Arrays) -> Array:
        if self.activation is None:
            return values['x']
        y = ACTIVATIONS[self.activation].value(_add(values['x'], values.get('bias')))
        if 'gate' in values:
            y = y * _add(values['gate'], values.get('gate_bias'))
        return block.once(self._dropout(block, y))

    @property
    def _dropout_scale(self) -> float:
        return 1 / (1 - self.dropout_rate) if self.dropout_rate < 1 else 0.0

    def _dropout(self, block: Block, x: Array) -> Array:
        if block.seed is None:
            return x
        keep = keep_mask(block.seed, block.row, block.column, self.dropout_rate)
        return jnp.where(keep, x * self._dropout_scale, 0.0)


def _normalise(block: Block, x: Array, epsilon: float) -> tuple[Array, Array]:
    # Without this shift, rounding in a large mean would make a constant row look varied.
    x = block.once(x - block.first(x))
    centred = block.once(x - block.mean(x))
    inverse_deviation = lax.rsqrt(block.mean(centred * centred) + epsilon)
    return centred * inverse_deviation, inverse_deviation


def _add(x: Array, term: Array | None) -> Array:
    return x if term is None else x + term


def _multiply(x: Array, factor: Array | None) -> Array:
    return x if factor is None else x * factor
