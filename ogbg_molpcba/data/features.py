"""Turns SMILES into OGB's atom and bond features, with RDKit."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import joblib
import numpy as np
from rdkit import Chem, rdBase
from rdkit.Chem.Scaffolds import MurckoScaffold

from ogbg_molpcba.data.molecules import ATOM_CATEGORIES, BOND_CATEGORIES, MAX_ATOMS, Molecules
from ogbg_molpcba.progress import progress_bar

_MAX_SMILES_LENGTH = 20 * MAX_ATOMS
_CHUNK = 1_000
_MIN_PARALLEL = 5_000  # below this, starting the workers costs more than it saves


def _positions(enum: Any, names: str) -> dict[Any, int]:
    return {getattr(enum, name): index for index, name in enumerate(names.split())}


# Anything missing from these takes the column's last index.
_CHIRALITY = _positions(
    Chem.ChiralType, 'CHI_UNSPECIFIED CHI_TETRAHEDRAL_CW CHI_TETRAHEDRAL_CCW CHI_OTHER'
)
_HYBRIDISATION = _positions(Chem.HybridizationType, 'SP SP2 SP3 SP3D SP3D2')
_BOND_TYPE = _positions(Chem.BondType, 'SINGLE DOUBLE TRIPLE AROMATIC')
_STEREO = _positions(Chem.BondStereo, 'STEREONONE STEREOZ STEREOE STEREOCIS STEREOTRANS')

_PARSER = Chem.SmilesParserParams()
_PARSER.parseName = False  # or 'CC O' would be ethane, named O


class Featurised(NamedTuple):
    molecules: Molecules  # the valid ones, in order
    errors: list[str]  # for every SMILES, why it is invalid, or ''
    scaffolds: list[str]  # of the valid ones, if asked for


def featurise(
    smiles: Sequence[str], *, scaffolds: bool = False, progress: bool = True
) -> Featurised:
    """Featurises each distinct SMILES once, on all cores if there are many."""
    position = {text: index for index, text in enumerate(dict.fromkeys(smiles))}
    distinct = list(position)
    jobs = (
        joblib.delayed(_featurise_chunk)(distinct[start : start + _CHUNK], scaffolds)
        for start in range(0, max(len(distinct), 1), _CHUNK)
    )
    workers = joblib.Parallel(-1 if len(distinct) >= _MIN_PARALLEL else 1, return_as='generator')
    parts = []
    with progress_bar('Featurising', total=len(distinct), show=progress, leave=False) as bar:
        for part in workers(jobs):
            parts.append(part)
            bar.update(len(part.errors))

    errors = [error for part in parts for error in part.errors]
    found = [scaffold for part in parts for scaffold in part.scaffolds]
    valid = np.array([not error for error in errors], bool)
    order = np.array([position[text] for text in smiles], np.int64)
    kept = (np.cumsum(valid) - 1)[order[valid[order]]]
    return Featurised(
        Molecules.concatenate([part.molecules for part in parts]).take(kept),
        [errors[index] for index in order],
        [found[index] for index in kept] if scaffolds else [],
    )


def is_smiles(text: str) -> bool:
    with rdBase.BlockLogs():
        return not isinstance(_parse(text), str)


def _parse(smiles: str) -> Any:
    """Returns an RDKit molecule, or the reason why there is none."""
    smiles = smiles.strip()
    if not smiles:
        return 'empty SMILES'
    if not (smiles.isascii() and smiles.replace('\t', ' ').isprintable()):
        return 'SMILES has a character that is not printable ASCII'
    if len(smiles) > _MAX_SMILES_LENGTH:
        return f'SMILES is longer than the limit of {_MAX_SMILES_LENGTH:,} characters'
    if len(smiles) > MAX_ATOMS:  # count first: finding a giant's rings can take minutes
        raw = Chem.MolFromSmiles(smiles, sanitize=False)
        if raw is not None and raw.GetNumHeavyAtoms() > MAX_ATOMS:
            return f'molecule has more than the limit of {MAX_ATOMS:,} atoms'
    molecule = Chem.MolFromSmiles(smiles, _PARSER)
    if molecule is None:
        raw = Chem.MolFromSmiles(smiles, sanitize=False)
        problems = () if raw is None else Chem.DetectChemistryProblems(raw)
        return ' '.join(problems[0].Message().split()) if problems else 'not valid SMILES syntax'
    if molecule.GetNumAtoms() > MAX_ATOMS:
        return f'molecule has more than the limit of {MAX_ATOMS:,} atoms'
    return molecule if molecule.GetNumAtoms() else 'SMILES has no atoms'


def _featurise_chunk(smiles: Sequence[str], with_scaffolds: bool) -> Featurised:
    atoms, bonds, errors, scaffolds = [], [], [], []
    with rdBase.BlockLogs():
        for molecule in map(_parse, smiles):
            errors.append(molecule if isinstance(molecule, str) else '')
            if errors[-1]:
                continue
            # Indexing is much faster than RDKit's iterators.
            atoms.append([_atom(molecule.GetAtomWithIdx(i)) for i in range(molecule.GetNumAtoms())])
            bonds.append([_bond(molecule.GetBondWithIdx(i)) for i in range(molecule.GetNumBonds())])
            if with_scaffolds:
                scaffolds.append(_scaffold(molecule))
    atom_rows = np.array([*itertools.chain(*atoms)], np.int64).reshape(-1, 9)
    bond_rows = np.array([*itertools.chain(*bonds)], np.int64).reshape(-1, 5)
    molecules = Molecules(
        num_atoms=np.array([*map(len, atoms)], np.int64),
        num_bonds=np.array([*map(len, bonds)], np.int64),
        atoms=_with_other(atom_rows, ATOM_CATEGORIES),
        bonds=_with_other(bond_rows[:, 2:], BOND_CATEGORIES),
        bond_atoms=bond_rows[:, :2].astype(np.int16),
    )
    return Featurised(molecules, errors, scaffolds)


def _atom(atom: Any) -> tuple[int, ...]:
    return (
        atom.GetAtomicNum() - 1,
        _CHIRALITY.get(atom.GetChiralTag(), -1),
        atom.GetTotalDegree(),
        atom.GetFormalCharge() + 5,
        atom.GetTotalNumHs(),
        atom.GetNumRadicalElectrons(),
        _HYBRIDISATION.get(atom.GetHybridization(), -1),
        atom.GetIsAromatic(),
        atom.IsInRing(),
    )


def _bond(bond: Any) -> tuple[int, ...]:
    return (
        bond.GetBeginAtomIdx(),
        bond.GetEndAtomIdx(),
        _BOND_TYPE.get(bond.GetBondType(), -1),
        _STEREO.get(bond.GetStereo(), -1),
        bond.GetIsConjugated(),
    )


def _with_other(values: np.ndarray, categories: tuple[int, ...]) -> np.ndarray:
    other = np.array(categories) - 1
    return np.where((values < 0) | (values > other), other, values).astype(np.uint8)


def _scaffold(molecule: Any) -> str:
    if not molecule.GetRingInfo().NumRings():  # RDKit would take cubic time to say the same
        return ''
    return MurckoScaffold.MurckoScaffoldSmiles(mol=molecule, includeChirality=True)
