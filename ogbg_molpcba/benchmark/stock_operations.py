"""Stock Flax in the place of the `kernels` package, to show what the kernels themselves gain."""

import functools
from typing import Any

from jax import Array

from kernels.benchmark.cases import Case


class StockOperations:
    def __getattr__(self, activation: str) -> Any:
        return functools.partial(_run, activation=activation)

    def layer_norm(self, x: Array, scale: Array, bias: Array, **options: Any) -> Any:
        return _run(x, scale=scale, offset=bias, **options)

    def activation_layer_norm(self, **options: Any) -> Any:
        return _run(**options)


def _run(
    x: Array,
    activation: str | None = None,
    dropout_rate: float = 0.0,
    key: Any = None,
    return_activated: bool = False,
    **operands: Any,
) -> Any:
    inputs = {'bias': x.dtype.type(0)} | {k: v for k, v in operands.items() if v is not None}
    case = Case(activation, dropout_rate, layer_norm='scale' in inputs)
    outputs = case.stock()(inputs | {'x': x}, key)
    return outputs if return_activated else outputs[0]
