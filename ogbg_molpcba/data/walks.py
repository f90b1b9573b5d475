"""Random-walk features: the chance that a walk from an atom is back there after k steps.

They tell the model about ring sizes and branching, which message passing alone cannot see.
"""

import dataclasses

import numpy as np

from ogbg_molpcba.data.molecules import Molecules

WALK_STEPS = 16
_CHUNK_ELEMENTS = 2**18


def with_walks(molecules: Molecules) -> Molecules:
    if molecules.walks is not None:
        return molecules
    return dataclasses.replace(molecules, walks=return_probabilities(molecules))


def return_probabilities(molecules: Molecules) -> np.ndarray:
    """float16 [atoms, WALK_STEPS]. Molecules of one size are computed together."""
    walks = np.empty((len(molecules.atoms), WALK_STEPS), np.float16)
    for size in np.unique(molecules.num_atoms):
        same_size = np.flatnonzero(molecules.num_atoms == size)
        per_chunk = max(_CHUNK_ELEMENTS // size**2, 1)
        for chosen in np.split(same_size, range(per_chunk, len(same_size), per_chunk)):
            rows = molecules.first_atom[chosen, None] + np.arange(size)
            walks[rows] = _of_equal_sizes(molecules.take(chosen), size)
    return walks


def _of_equal_sizes(molecules: Molecules, size: int) -> np.ndarray:
    adjacency = np.zeros((len(molecules), size, size))
    owner = np.repeat(np.arange(len(molecules)), molecules.num_bonds)
    begin, end = molecules.bond_atoms.T
    adjacency[owner, begin, end] = adjacency[owner, end, begin] = 1
    scale = np.maximum(adjacency.sum(axis=2), 1) ** -0.5
    # The powers of this symmetric matrix have the same diagonals as the transition matrix's, and
    # the diagonal of S^a S^b is a row-wise dot product, which halves the matrix products.
    step = adjacency * scale[:, :, None] * scale[:, None, :]
    diagonals = []
    power = np.broadcast_to(np.eye(size), step.shape)
    for _ in range(WALK_STEPS // 2):
        before, power = power, power @ step
        diagonals += [np.einsum('mij,mij->mi', power, other) for other in (before, power)]
    return np.stack(diagonals, axis=-1)
