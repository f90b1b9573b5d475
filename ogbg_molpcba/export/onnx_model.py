"""Writes a run's model as ONNX, by running the fused model's code on symbolic arrays."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from ml_collections import ConfigDict
from onnx import TensorProto, helper

from ogbg_molpcba import config as configuration
from ogbg_molpcba import models
from ogbg_molpcba.batching.graphs import Wiring
from ogbg_molpcba.data.molecules import ATOM_CATEGORIES, BOND_CATEGORIES, FEATURE_VERSION
from ogbg_molpcba.data.walks import WALK_STEPS
from ogbg_molpcba.export.symbolic import Graph, Operations, Value
from ogbg_molpcba.files import atomically
from ogbg_molpcba.models.layers import Layers, Params
from ogbg_molpcba.storage.run import Run
from ogbg_molpcba.tasks import Tasks

_OPSET, _IR_VERSION = 18, 8
_INPUTS: dict[str, tuple[int, list[str | int]]] = {
    'atoms': (TensorProto.INT64, ['num_atoms', len(ATOM_CATEGORIES)]),
    'atom_molecule': (TensorProto.INT64, ['num_atoms']),
    'bonds': (TensorProto.INT64, ['num_bonds', len(BOND_CATEGORIES)]),
    'bond_atoms': (TensorProto.INT64, ['num_bonds', 2]),
    'walks': (TensorProto.FLOAT, ['num_atoms', WALK_STEPS]),
}
_log = logging.getLogger(__name__)


def export(run: Run, path: Path) -> None:
    step, params = run.best_params()
    model = to_onnx(run.config, params, run.tasks)
    with atomically(path) as scratch:
        scratch.write_bytes(model.SerializeToString())
    _log.info('Wrote the model of step %d to %s.', step, path)


def to_onnx(config: ConfigDict, params: Params, tasks: Tasks) -> onnx.ModelProto:
    graph = Graph()
    inputs = {
        name: Value(graph, name)
        for name in _INPUTS
        if name != 'walks' or configuration.needs_walks(config)
    }
    layers = _Layers(configuration.changed(config, dtype='float32'), Operations())
    logits: Any
    logits, embeddings = models.fused_outputs(params, *_wire(Wiring.of(config), **inputs), layers)
    if tasks.regression:
        logits = logits * tasks.scale + tasks.mean
    predictions = logits if tasks.regression else logits.op('Sigmoid')

    widths = models.output_widths(config, params)
    outputs = []
    for name, value in {
        'predictions': predictions,
        'logits': logits,
        'embeddings': embeddings,
    }.items():
        graph.nodes.append(helper.make_node('Identity', [value.name], [name]))
        shape: list[str | int] = ['num_molecules', widths.get(name, widths['logits'])]
        outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
    declared = [helper.make_tensor_value_info(name, *_INPUTS[name]) for name in inputs]
    model = helper.make_model(
        helper.make_graph(graph.nodes, config.model, declared, outputs, graph.constants),
        producer_name='ogbg-molpcba',
        opset_imports=[helper.make_opsetid('', _OPSET)],
        ir_version=_IR_VERSION,
    )
    properties = {'task_names': json.dumps(tasks.names), 'feature_version': str(FEATURE_VERSION)}
    helper.set_model_props(model, properties)
    onnx.checker.check_model(model, full_check=True)
    return model


def _wire(
    wiring: Wiring,
    atoms: Value,
    atom_molecule: Value,
    bonds: Value,
    bond_atoms: Value,
    walks: Value | None = None,
) -> tuple[Any, Any, Any]:
    """Returns the nodes, edges and topology. The model adds what `Wiring` asks for by itself."""

    def with_zeros(features: Value, count: Value) -> Value:
        return features.joined(count.rows_of(0.0, features.op('Shape', start=1)))

    nodes, edges = atoms.astype(np.float32), bonds.astype(np.float32)
    nodes = nodes if walks is None else nodes.joined(walks, axis=1)
    senders, receivers = (bond_atoms.op('Gather', end, axis=1) for end in (0, 1))
    node_graph, num_graphs = atom_molecule, atom_molecule.op('ReduceMax') + 1
    if wiring.virtual_node:
        nodes, edges = with_zeros(nodes, num_graphs), with_zeros(edges, atoms.length())
        node_graph = node_graph.joined(num_graphs.counting())
        senders = senders.joined(atoms.length().counting())
        receivers = receivers.joined(atom_molecule + atoms.length())
    if wiring.undirected:
        edges = edges.joined(edges)
        senders, receivers = senders.joined(receivers), receivers.joined(senders)
    if wiring.self_loops:
        edges = with_zeros(edges, nodes.length())
        senders, receivers = (x.joined(nodes.length().counting()) for x in (senders, receivers))
    links = _Link(senders, nodes.length()), _Link(receivers, nodes.length())
    return nodes, edges, _Topology(*links, _Link(node_graph, num_graphs))


class _Link:
    def __init__(self, targets: Value, num_targets: Value) -> None:
        self._targets, self._num_targets = targets, num_targets

    def gather(self, values: Value) -> Value:
        return values.op('Gather', self._targets)

    def sum(self, values: Value) -> Value:
        return self._scatter(values, 0.0, 'add')

    def max(self, values: Value) -> Value:
        return self._scatter(values, -np.inf, 'max')

    def count(self) -> Value:
        return self.sum(self._targets.length().rows_of(1.0, [1]))

    def _scatter(self, values: Value, start: float, reduction: str) -> Value:
        index = self._targets.op('Unsqueeze', [1]).op('Expand', values.op('Shape'))
        result = self._num_targets.rows_of(start, values.op('Shape', start=1))
        return result.op('ScatterElements', index, values, reduction=reduction)


class _Topology:
    def __init__(self, sender: _Link, receiver: _Link, graph: _Link) -> None:
        self.sender, self.receiver, self.graph = sender, receiver, graph

    def nodes_per_graph(self) -> Value:
        return self.graph.count()

    def mean_over_graph(self, nodes: Value) -> Value:
        return self.graph.sum(nodes) / self.nodes_per_graph()

    def convolve(self, nodes: Value) -> Value:
        scaled = nodes / (self.sender.count() + 1.0).op('Sqrt')
        summed = scaled + self.receiver.sum(self.sender.gather(scaled))
        return summed / (self.receiver.count() + 1.0).op('Sqrt')


class _Layers(Layers):
    def concatenate(self, parts: Sequence[Any]) -> Any:
        return parts[0].joined(*parts[1:], axis=1)

    def ones_column(self, like: Any) -> Any:
        return like.length().rows_of(1.0, [1])

    def multi_hot(self, features: Any, categories: Sequence[int]) -> Any:
        column = np.repeat(np.arange(len(categories)), categories)
        category = np.concatenate([np.arange(count, dtype=np.float32) for count in categories])
        return features.op('Gather', column, axis=1).op('Equal', category).astype(np.float32)
