"""The one in-memory form of molecules, in which every source ends."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from ogbg_molpcba.files import checksum

# OGB's features: the number of categories in each column.
ATOM_CATEGORIES = (119, 5, 12, 12, 10, 6, 6, 2, 2)
BOND_CATEGORIES = (5, 6, 2)
FEATURE_VERSION = 1
MAX_ATOMS = 3_000
MOLECULE_ARRAYS = ('num_atoms', 'num_bonds', 'atoms', 'bonds', 'bond_atoms')
SPLITS = ('train', 'validation', 'test')


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Concatenates arange(start, start + count) for every pair."""
    ends = np.cumsum(counts)
    return np.repeat(starts - ends + counts, counts) + np.arange(counts.sum())


@dataclasses.dataclass(frozen=True)
class Molecules:
    """The atoms and bonds of many molecules, end to end."""

    num_atoms: np.ndarray  # int64 [molecules]
    num_bonds: np.ndarray  # int64 [molecules]
    atoms: np.ndarray  # uint8 [atoms, 9]
    bonds: np.ndarray  # uint8 [bonds, 3]
    bond_atoms: np.ndarray  # int16 [bonds, 2]: begin and end atom, counted within the molecule
    walks: np.ndarray | None = None  # float16 [atoms, 16], for the model that reads them

    def __len__(self) -> int:
        return len(self.num_atoms)

    def arrays(self) -> dict[str, np.ndarray]:
        """Without the walks, which follow from the rest."""
        return {name: getattr(self, name) for name in MOLECULE_ARRAYS}

    @functools.cached_property
    def first_atom(self) -> np.ndarray:
        return np.cumsum(self.num_atoms) - self.num_atoms

    @functools.cached_property
    def first_bond(self) -> np.ndarray:
        return np.cumsum(self.num_bonds) - self.num_bonds

    def take(self, indices: np.ndarray) -> 'Molecules':
        num_atoms, num_bonds = self.num_atoms[indices], self.num_bonds[indices]
        atoms = ranges(self.first_atom[indices], num_atoms)
        bonds = ranges(self.first_bond[indices], num_bonds)
        return Molecules(
            num_atoms,
            num_bonds,
            self.atoms.take(atoms, axis=0),
            self.bonds.take(bonds, axis=0),
            self.bond_atoms.take(bonds, axis=0),
            None if self.walks is None else self.walks.take(atoms, axis=0),
        )

    @staticmethod
    def concatenate(parts: Sequence['Molecules']) -> 'Molecules':
        columns = zip(*(part.arrays().values() for part in parts), strict=True)
        return Molecules(*map(np.concatenate, columns))


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Labelled molecules."""

    molecules: Molecules
    labels: np.ndarray  # float32 [molecules, tasks]; NaN is a missing label
    task_names: tuple[str, ...]
    metric: str  # what the set is scored by: mean_average_precision, roc_auc or rmse
    splits: dict[str, np.ndarray]  # molecule indices, under the names in SPLITS
    origins: np.ndarray  # where each molecule is in its source: a table's line, else its index
    notes: tuple[str, ...] = ()  # what the reader chose or skipped, said at every start

    @property
    def regression(self) -> bool:
        return self.metric == 'rmse'

    def fingerprint(self) -> dict[str, str]:
        """Hashes by which a run knows its data again, wherever the file has moved."""
        parts = {
            'molecules': self.molecules.arrays().values(),
            'labels': [self.labels],
            'splits': [self.splits[name] for name in SPLITS],
        }
        return {name: checksum(arrays) for name, arrays in parts.items()}
