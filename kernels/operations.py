"""The public operations: they check their arguments and flatten them to rows."""

import math
from typing import Any, Literal, Protocol, overload

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from kernels import autodiff
from kernels.activations import ACTIVATIONS, GATED
from kernels.backends import IMPLEMENTATIONS
from kernels.block import Operands
from kernels.dropout import seed_from_key
from kernels.recipe import Recipe

DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    begin_norm_axis: int = -1,
    residual: ArrayLike | None = None,
    implementation: str = 'auto',
    interpret: Any = False,
) -> Array:
    """Returns (z - mean(z)) / sqrt(var(z) + epsilon) * scale + bias, where z = x + residual.

    All axes from `begin_norm_axis` on are normalised together, in float32; `scale` and `bias`
    have the shape of those axes. The result has the dtype of `x`.

    >>> layer_norm(jnp.array([40000.0, 40002.0])).round(3).tolist()
    [-1.0, 1.0]
    """
    return _run(
        Recipe(epsilon=epsilon),
        rows={'x': x, 'residual': residual},
        vectors={'scale': scale, 'offset': bias},
        begin_axis=begin_norm_axis,
        implementation=implementation,
        interpret=interpret,
    )[0]


class _Elementwise(Protocol):
    def __call__(
        self,
        x: ArrayLike,
        *,
        bias: ArrayLike | None = None,
        dropout_rate: float = 0.0,
        key: Array | None = None,
        implementation: str = 'auto',
        interpret: Any = False,
    ) -> Array: ...


def _elementwise(name: str, formula: str) -> _Elementwise:
    def operation(
        x: ArrayLike,
        *,
        bias: ArrayLike | None = None,
        dropout_rate: float = 0.0,
        key: Array | None = None,
        implementation: str = 'auto',
        interpret: Any = False,
    ) -> Array:
        return _run(
            Recipe(name, dropout_rate),
            rows={'x': x},
            vectors={'bias': bias},
            key=key,
            implementation=implementation,
            interpret=interpret,
        )[0]

    operation.__name__ = operation.__qualname__ = name
    operation.__doc__ = f"""Returns dropout(f(x + bias)), where f(x) = {formula}.

    `bias` has the length of the last axis. A `dropout_rate` above 0 needs a `key`.
    """
    return operation


relu = _elementwise('relu', 'max(x, 0)')
squared_relu = _elementwise('squared_relu', 'max(x, 0)^2')
tanh = _elementwise('tanh', 'tanh(x)')
gelu = _elementwise('gelu', 'x/2 (1 + tanh(sqrt(2/pi) (x + 0.044715 x^3)))')
silu = _elementwise('silu', 'x sigmoid(x)')


def fast_gelu_mul(
    x: ArrayLike,
    gate: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    gate_bias: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    key: Array | None = None,
    implementation: str = 'auto',
    interpret: Any = False,
) -> Array:
    """Returns dropout(gelu(x + bias) * (gate + gate_bias)). `x` and `gate` have one shape.

    >>> fast_gelu_mul(jnp.array([0.0, 10.0]), jnp.array([5.0, 2.0])).tolist()
    [0.0, 20.0]
    """
    return _run(
        Recipe('fast_gelu_mul', dropout_rate),
        rows={'x': x, 'gate': gate},
        vectors={'bias': bias, 'gate_bias': gate_bias},
        key=key,
        implementation=implementation,
        interpret=interpret,
    )[0]


@overload
def activation_layer_norm(
    x: ArrayLike, *, return_activated: Literal[True], **options: Any
) -> tuple[Array, Array]: ...
@overload
def activation_layer_norm(x: ArrayLike, **options: Any) -> Array: ...
def activation_layer_norm(  # type: ignore[misc]
    x: ArrayLike,
    *,
    activation: str = 'relu',
    bias: ArrayLike | None = None,
    gate: ArrayLike | None = None,
    gate_bias: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    key: Array | None = None,
    residual: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    epsilon: float = 1e-6,
    return_activated: bool = False,
    implementation: str = 'auto',
    interpret: Any = False,
) -> Array | tuple[Array, Array]:
    """Bias, activation, dropout, residual and LayerNorm over the last axis, in one pass.

        activated = activation(x, bias=bias, dropout_rate=dropout_rate, key=key)
        y = layer_norm(activated, scale, offset, residual=residual, epsilon=epsilon)

    Returns y, or (y, activated) with `return_activated`. `gate` and `gate_bias` belong to
    `activation='fast_gelu_mul'`.

    >>> activation_layer_norm(jnp.array([-5.0, 2.0])).round(3).tolist()
    [-1.0, 1.0]
    """
    check_activation(activation)
    if activation not in GATED and (gate is not None or gate_bias is not None):
        raise ValueError(f'activation {activation!r} takes no gate or gate_bias.')
    results = _run(
        Recipe(activation, dropout_rate, epsilon, return_activated),
        rows={'x': x, 'gate': gate, 'residual': residual},
        vectors={'bias': bias, 'gate_bias': gate_bias, 'scale': scale, 'offset': offset},
        key=key,
        implementation=implementation,
        interpret=interpret,
    )
    return (results[0], results[1]) if return_activated else results[0]


def check_activation(name: str) -> None:
    if name not in ACTIVATIONS:
        raise ValueError(f'activation must be one of {tuple(ACTIVATIONS)}, not {name!r}.')


def _run(
    recipe: Recipe,
    *,
    rows: dict[str, ArrayLike | None],
    vectors: dict[str, ArrayLike | None],
    implementation: str,
    interpret: Any,
    key: Array | None = None,
    begin_axis: int = -1,
) -> list[Array]:
    _check_options(recipe, implementation, key)
    if recipe.activation in GATED and rows['gate'] is None:
        raise ValueError(f'activation {recipe.activation!r} needs a gate.')
    x = jnp.asarray(rows['x'])
    shape = x.shape or ((1,) if recipe.epsilon is None else ())  # activations take scalars
    if not -len(shape) <= begin_axis < len(shape):
        raise ValueError(f'begin_norm_axis {begin_axis} is not an axis of x, of shape {x.shape}.')
    num_rows, width = math.prod(shape[:begin_axis]), math.prod(shape[begin_axis:])
    if width == 0 and recipe.epsilon is not None:
        raise ValueError(f'x has shape {x.shape}, which leaves nothing to normalise over.')
    if num_rows >= 2**31:
        raise ValueError(f'x has {num_rows} rows; rows are numbered in 32 bits, so split it.')

    operands = Operands({}, {}, seed_from_key(key) if recipe.dropout_rate else None)  # type: ignore[arg-type]
    for name, value in rows.items():
        if value is not None:
            array = _checked(name, value, x.shape, x)
            if array.dtype != x.dtype:
                raise TypeError(f'{name} is {array.dtype} and x is {x.dtype}; cast one of them.')
            operands.rows[name] = array.reshape(num_rows, width)
    for name, value in vectors.items():
        if value is not None:
            # `layer_norm` has no other bias, and calls its offset by that name.
            label = 'bias' if name == 'offset' and recipe.activation is None else name
            operands.vectors[name] = _checked(label, value, shape[begin_axis:], x).reshape(width)

    results = autodiff.apply(recipe, implementation, interpret, operands)
    return [results[name].reshape(x.shape) for name in recipe.outputs]


def _check_options(recipe: Recipe, implementation: str, key: Array | None) -> None:
    if implementation not in IMPLEMENTATIONS:
        raise ValueError(
            f'implementation must be one of {IMPLEMENTATIONS}, not {implementation!r}.'
        )
    for name, value in (('dropout_rate', recipe.dropout_rate), ('epsilon', recipe.epsilon)):
        if isinstance(value, Array):
            raise TypeError(f'{name} is compiled into the kernel: pass a float, not an array.')
    if not 0 <= recipe.dropout_rate <= 1:
        raise ValueError(f'dropout_rate must be from 0 to 1, not {recipe.dropout_rate}.')
    if recipe.dropout_rate and key is None:
        raise ValueError(f'dropout_rate={recipe.dropout_rate} needs a key.')
    if recipe.epsilon is not None and not recipe.epsilon >= 0:
        raise ValueError(f'epsilon must be at least 0, not {recipe.epsilon}.')


def _checked(name: str, value: ArrayLike, shape: tuple[int, ...], x: Array) -> Array:
    array = jnp.asarray(value)
    if array.dtype not in DTYPES:
        raise TypeError(f'{name} must be float32, bfloat16 or float16, not {array.dtype}.')
    if array.shape != shape:
        raise ValueError(
            f'{name} has shape {array.shape}, but x of shape {x.shape} needs it to be {shape}.'
        )
    return array
