"""Lays molecules out as padded jraph graphs, with array operations alone."""

from typing import NamedTuple

import jraph
import numpy as np
from ml_collections import ConfigDict

from ogbg_molpcba.data.molecules import Molecules, ranges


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
        return np.stack([nodes, edges + nodes * self.self_loops], axis=-1)


def build_tiles(
    molecules: Molecules, index: np.ndarray, wiring: Wiring, num_nodes: int, num_edges: int
) -> jraph.GraphsTuple:
    """Returns one graph per tile, stacked; `index[tile, slot]` is a molecule, or -1 for none.

    The last slot of a tile must be empty: it takes the padding. Padding edges point past the last
    node, so that no sum includes them.
    """
    num_tiles, num_slots = index.shape
    tile, slot = np.nonzero(index >= 0)
    chosen = molecules.take(index[tile, slot])
    sizes = np.zeros((num_tiles, num_slots, 2), np.int32)
    sizes[tile, slot] = wiring.sizes(chosen.num_atoms, chosen.num_bonds)
    first_node, first_edge = (np.cumsum(sizes, axis=1) - sizes)[tile, slot].T
    n_node = sizes[tile, slot, 0]
    sizes[:, -1] = (num_nodes, num_edges) - sizes.sum(axis=1)

    atom_nodes = ranges(first_node, chosen.num_atoms)
    atom_rows = atom_nodes + np.repeat(tile * num_nodes, chosen.num_atoms)
    atoms = chosen.atoms if chosen.walks is None else np.hstack([chosen.atoms, chosen.walks])
    nodes = np.zeros((num_tiles * num_nodes, atoms.shape[1]), atoms.dtype)
    nodes[atom_rows] = atoms

    # Each group is (edges per molecule, senders, receivers, features).
    begin, end = chosen.bond_atoms.T + np.repeat(first_node, chosen.num_bonds)
    groups: list[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray | None]]
    groups = [(chosen.num_bonds, begin, end, chosen.bonds)]
    if wiring.virtual_node:
        hub = np.repeat(first_node + chosen.num_atoms, chosen.num_atoms)
        groups.append((chosen.num_atoms, atom_nodes, hub, None))
    if wiring.undirected:
        groups += [(count, end, begin, features) for count, begin, end, features in groups]
    if wiring.self_loops:
        every_node = ranges(first_node, n_node)
        groups.append((n_node, every_node, every_node, None))

    senders, receivers = np.full((2, num_tiles * num_edges), num_nodes, np.int32)
    edges = np.zeros((num_tiles * num_edges, chosen.bonds.shape[1]), chosen.bonds.dtype)
    next_row = tile * num_edges + first_edge
    for count, begin, end, features in groups:
        rows = ranges(next_row, count)
        senders[rows], receivers[rows] = begin, end
        if features is not None:
            edges[rows] = features
        next_row = next_row + count

    return jraph.GraphsTuple(
        nodes=nodes.reshape(num_tiles, num_nodes, -1),
        edges=edges.reshape(num_tiles, num_edges, -1),
        senders=senders.reshape(num_tiles, num_edges),
        receivers=receivers.reshape(num_tiles, num_edges),
        globals=None,
        n_node=sizes[..., 0].copy(),
        n_edge=sizes[..., 1].copy(),
    )
