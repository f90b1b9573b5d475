"""Arrays and kernels that, when used, write standard ONNX operators."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper


class Graph:
    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> 'Value':
        output = f'{kind.lower()}_{len(self.nodes)}'
        self.nodes.append(
            helper.make_node(kind, [*map(self._name, inputs)], [output], **attributes)
        )
        return Value(self, output)

    def _name(self, value: Any) -> str:
        if isinstance(value, Value):
            return value.name
        array = np.asarray(value)
        array = array.astype(np.int64 if np.issubdtype(array.dtype, np.integer) else np.float32)
        self.constants.append(numpy_helper.from_array(array, f'constant_{len(self.constants)}'))
        return self.constants[-1].name


@dataclasses.dataclass(frozen=True)
class Value:
    graph: Graph
    name: str

    def op(self, kind: str, *others: Any, **attributes: Any) -> 'Value':
        return self.graph.op(kind, self, *others, **attributes)

    __add__ = functools.partialmethod(op, 'Add')
    __sub__ = functools.partialmethod(op, 'Sub')
    __mul__ = functools.partialmethod(op, 'Mul')
    __truediv__ = functools.partialmethod(op, 'Div')
    __matmul__ = functools.partialmethod(op, 'MatMul')

    def __getitem__(self, index: tuple[slice, slice]) -> 'Value':
        """Takes [:, start:stop]."""
        return self.op('Slice', [index[1].start or 0], [index[1].stop or 2**31], [1])

    def astype(self, dtype: Any) -> 'Value':
        return self.op('Cast', to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def length(self) -> 'Value':
        return self.op('Shape', end=1)

    def joined(self, *others: Any, axis: int = 0) -> 'Value':
        return self.op('Concat', *others, axis=axis)

    def rows_of(self, value: float, width: Any) -> 'Value':
        """For a length n, the array [n, width] full of `value`."""
        return self.graph.op('Expand', value, self.joined(width))

    def counting(self) -> 'Value':
        """For a length n, 0 to n - 1."""
        return self.graph.op('Range', 0, self.op('Squeeze'), 1)


def _gelu(x: Value) -> Value:
    inner = (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)
    return x * 0.5 * (inner.op('Tanh') + 1.0)


_ACTIVATIONS = {
    'relu': lambda x: x.op('Relu'),
    'squared_relu': lambda x: x.op('Relu').op('Pow', 2.0),
    'tanh': lambda x: x.op('Tanh'),
    'gelu': _gelu,
    'silu': lambda x: x * x.op('Sigmoid'),
    'fast_gelu_mul': _gelu,
}


class Operations:
    """Stands in for the `kernels` package."""

    def __getattr__(self, activation: str) -> Any:
        if activation not in _ACTIVATIONS:
            raise AttributeError(activation)
        return functools.partial(self._activate, activation)

    def layer_norm(self, x: Value, scale: Any, bias: Any, residual: Value | None) -> Value:
        x = x if residual is None else x + residual
        centred = x - x.op('ReduceMean', [1])
        deviation = ((centred * centred).op('ReduceMean', [1]) + 1e-6).op('Sqrt')
        return centred / deviation * scale + bias

    def activation_layer_norm(
        self, scale: Any, offset: Any, residual: Any, return_activated: bool = False, **inputs: Any
    ) -> Value | tuple[Value, Value]:
        activated = self._activate(**inputs)
        y = self.layer_norm(activated, scale, offset, residual)
        return (y, activated) if return_activated else y

    def _activate(
        self,
        activation: str,
        x: Value,
        bias: Any = None,
        gate: Value | None = None,
        gate_bias: Any = None,
    ) -> Value:
        y = _ACTIVATIONS[activation](x if bias is None else x + bias)
        return y if gate is None else y * (gate + gate_bias)
