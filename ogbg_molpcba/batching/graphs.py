"""Lays molecules out as padded jraph graphs, in array operations that NumPy or JAX can run."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jraph
import numpy as np
from ml_collections import ConfigDict

from ogbg_molpcba.data.molecules import Molecules


class Wiring(NamedTuple):
    """What is added to a molecule to make its graph, in this order."""

    virtual_node: bool  # with an edge from every atom
    undirected: bool  # every edge again, reversed
    self_loops: bool

    @staticmethod
    def of(config: ConfigDict) -> 'Wiring':
        return Wiring(config.add_virtual_node, config.add_undirected_edges, config.add_self_loops)

    def sizes(self, num_atoms: np.ndarray, num_bonds: np.ndarray) -> np.ndarray:
        """The nodes and edges of each graph, as [..., 2]."""
        nodes = num_atoms + self.virtual_node
        edges = (num_bonds + num_atoms * self.virtual_node) * (1 + self.undirected)
        return nodes.__array_namespace__().stack([nodes, edges + nodes * self.self_loops], axis=-1)


class Source(NamedTuple):
    """What batches are built from. Unlike `Molecules`, it can be put on a device."""

    num_atoms: Any
    num_bonds: Any
    first_atom: Any
    first_bond: Any
    atoms: Any
    walks: Any
    bonds: Any
    bond_atoms: Any
    labels: Any

    @staticmethod
    def of(molecules: Molecules, labels: np.ndarray | None = None) -> 'Source':
        return Source._make([*(getattr(molecules, name) for name in Source._fields[:-1]), labels])


class Batch(NamedTuple):
    """Every array has one leading entry per tile."""

    graphs: jraph.GraphsTuple
    molecule: Any  # [tiles, slots]: which molecule is in each slot, or -1
    labels: Any = None  # [tiles, slots, tasks]; NaN in an empty slot


def build_batch(source: Source, molecule: Any, wiring: Wiring, shape: tuple[int, int]) -> Batch:
    """Makes each row of `molecule` one graph, with the nodes and edges of `shape`.

    The last slot of a row must be empty: it takes the padding. Padding edges point past the last
    node, so that no sum includes them.
    """
    xp = molecule.__array_namespace__()
    is_real = molecule >= 0
    num_atoms, num_bonds = (x[molecule] * is_real for x in (source.num_atoms, source.num_bonds))
    sizes = wiring.sizes(num_atoms, num_bonds) * is_real[..., None]
    starts = xp.cumsum(sizes, axis=1) - sizes
    sizes = xp.concat([sizes[:, :-1], xp.asarray(shape) - starts[:, -1:]], axis=1).astype(np.int32)

    for_nodes = _spreader(sizes[..., 0], shape[0])
    atom = xp.arange(shape[0], dtype=np.int32) - for_nodes(starts[..., 0])
    rows = for_nodes(source.first_atom[molecule]) + atom, atom < for_nodes(num_atoms)
    features = [_take(x, *rows) for x in (source.atoms, source.walks) if x is not None]

    # A molecule's edges are its bonds, then the virtual node's; all those reversed; then loops.
    for_edges = _spreader(sizes[..., 1], shape[1])
    edge = xp.arange(shape[1], dtype=np.int32) - for_edges(starts[..., 1])
    one_way = for_edges(num_bonds + num_atoms * wiring.virtual_node)
    is_reversed = (edge >= one_way) & wiring.undirected
    edge -= one_way * is_reversed
    spoke, loop = edge - for_edges(num_bonds), edge - one_way
    rows = for_edges(source.first_bond[molecule]) + edge, spoke < 0
    bond_atoms = _take(source.bond_atoms, *rows)
    begin = xp.where(spoke < 0, bond_atoms[..., 0], xp.where(loop < 0, spoke, loop))
    end = xp.where(spoke < 0, bond_atoms[..., 1], xp.where(loop < 0, for_edges(num_atoms), loop))
    first_node = for_edges(xp.where(is_real, starts[..., 0], shape[0]))
    graphs = jraph.GraphsTuple(
        nodes=xp.concat(features, axis=-1),
        edges=_take(source.bonds, *rows),
        senders=xp.minimum(first_node + xp.where(is_reversed, end, begin), shape[0]),
        receivers=xp.minimum(first_node + xp.where(is_reversed, begin, end), shape[0]),
        globals=None,
        n_node=sizes[..., 0],
        n_edge=sizes[..., 1],
    )
    if source.labels is None:
        return Batch(graphs, molecule)
    return Batch(graphs, molecule, xp.where(is_real[..., None], source.labels[molecule], np.nan))


def _spreader(counts: Any, rows: int) -> Callable[[Any], Any]:
    """Returns a function that repeats each slot's integer for each of the slot's rows."""
    xp = counts.__array_namespace__()
    if xp is np:
        return lambda x: x.astype(np.int32).repeat(counts.ravel()).reshape(len(counts), rows)
    slot = (xp.arange(rows)[:, None] >= xp.cumsum(counts, axis=1)[:, None]).sum(axis=-1)
    return functools.partial(xp.take_along_axis, indices=slot, axis=1)


def _take(table: Any, rows: Any, is_wanted: Any) -> Any:
    """The table's rows where they are wanted, and zeros elsewhere."""
    xp = table.__array_namespace__()
    if not len(table):  # single atoms have no bonds
        return xp.zeros(rows.shape + table.shape[1:], table.dtype)
    taken = table.take(rows * is_wanted, axis=0)
    if table.dtype.kind == 'f':
        return xp.where(is_wanted[..., None], taken, 0)
    # For a few integers in each row, NumPy does this five times as fast.
    return taken * xp.stack([is_wanted] * table.shape[1], axis=-1)
