"""Makes the inputs of an exported model. This needs neither JAX nor ONNX."""

from collections.abc import Sequence

import numpy as np

from ogbg_molpcba.data.features import featurise
from ogbg_molpcba.data.walks import return_probabilities
from ogbg_molpcba.errors import UserError


def onnx_inputs(smiles: Sequence[str], walks: bool = False) -> dict[str, np.ndarray]:
    """The feed for onnxruntime. A BondNet also takes `walks`."""
    molecules, errors, _ = featurise(smiles, progress=False)
    for position, error in enumerate(errors):
        if error:
            raise UserError(f'SMILES {position}, {smiles[position]!r}: {error}.')
    first_atom = np.repeat(molecules.first_atom, molecules.num_bonds)
    inputs = {
        'atoms': molecules.atoms.astype(np.int64),
        'atom_molecule': np.repeat(np.arange(len(molecules)), molecules.num_atoms),
        'bonds': molecules.bonds.astype(np.int64),
        'bond_atoms': molecules.bond_atoms + first_atom[:, None],
    }
    return inputs | ({'walks': return_probabilities(molecules).astype(np.float32)} if walks else {})
