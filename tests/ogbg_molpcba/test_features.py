import gzip

import numpy as np
import pytest

from ogbg_molpcba import default_config
from ogbg_molpcba.data import demo, features
from ogbg_molpcba.data.features import featurise
from ogbg_molpcba.data.molecules import MAX_ATOMS
from ogbg_molpcba.data.sources import load_dataset
from ogbg_molpcba.data.splits import scaffold_split
from ogbg_molpcba.data.walks import return_probabilities
from tests.ogbg_molpcba.support import SMILES, shared_data


@pytest.mark.parametrize('name', ['ogbg_molbace', 'ogbg_molesol'])
def test_features_labels_and_scaffold_split_match_the_official_files(name, tmp_path):
    folder = shared_data(name)
    table = tmp_path / 'table.csv'
    table.write_bytes(gzip.decompress((folder / 'mapping/mol.csv.gz').read_bytes()))
    ours, official = (load_dataset(default_config(dataset=path)) for path in (table, folder))
    assert ours.task_names == official.task_names
    assert ours.regression == official.regression == (name == 'ogbg_molesol')
    np.testing.assert_equal(ours.molecules.arrays(), official.molecules.arrays())
    np.testing.assert_array_equal(ours.labels, official.labels)
    np.testing.assert_equal(ours.splits, {k: np.sort(x) for k, x in official.splits.items()})


def test_the_features_of_an_acetate():
    molecules = featurise(['CC(=O)[O-]']).molecules
    assert molecules.atoms[[0, 3]].tolist() == [
        [5, 0, 4, 5, 3, 0, 2, 0, 0],
        [7, 0, 1, 4, 0, 0, 1, 0, 0],
    ]
    assert molecules.bonds.tolist() == [[0, 0, 0], [1, 0, 1], [0, 0, 1]]
    assert molecules.bond_atoms.tolist() == [[0, 1], [1, 2], [1, 3]]


def test_unusual_chemistry_takes_the_fallback_indices():
    def one(smiles):
        return featurise([smiles]).molecules

    assert one('*C').atoms[0, 0] == 118
    assert one('Cl[Pt@SP1](Cl)(N)N').atoms[1, 1] == 4
    assert one('Cc1cccc(Cl)c1-c1c(C)cccc1Cl |wU:7.6|').bonds[:, 1].max() == 5


@pytest.mark.parametrize(
    ('smiles', 'reason'),
    [
        ('', 'empty'),
        ('[]', 'syntax'),
        ('CC(C', 'syntax'),
        ('CC O', 'syntax'),
        ('CCO\u00e9', 'ASCII'),
        ('C(C)(C)(C)(C)C', 'valence'),
        pytest.param('C' * (MAX_ATOMS + 1), '3,000 atoms', id='too many atoms'),
        pytest.param('C' * 10**6, 'characters', id='too long'),
    ],
)
def test_invalid_smiles_have_a_reason_and_the_rest_keep_their_order(smiles, reason):
    molecules, errors, _ = featurise(['CCO', smiles, 'C', 'CCO'])
    assert reason in errors[1]
    assert errors[:1] + errors[2:] == [''] * 3
    assert molecules.num_atoms.tolist() == [3, 1, 3]


def test_all_cores_give_what_one_gives(monkeypatch):
    smiles = [*SMILES, 'bad', *SMILES[::-1]]
    alone = featurise(smiles, scaffolds=True)
    monkeypatch.setattr(features, '_MIN_PARALLEL', 1)
    monkeypatch.setattr(features, '_CHUNK', 10)
    shared = featurise(smiles, scaffolds=True)
    np.testing.assert_equal(shared.molecules.arrays(), alone.molecules.arrays())
    assert shared[1:] == alone[1:]


def test_scaffold_split_takes_large_groups_first_and_late_ones_on_a_tie():
    splits = scaffold_split('aaaaaaabcd')
    assert [x.tolist() for x in splits.values()] == [[*range(7), 9], [8], [7]]


def test_walks_are_the_diagonals_of_the_transition_matrixs_powers():
    molecules = featurise(['C1CC1CO.[Na+]', 'C', 'c1ccccc1', *SMILES[:5]]).molecules
    ends = molecules.bond_atoms.T + np.repeat(molecules.first_atom, molecules.num_bonds)
    adjacency = np.zeros((len(molecules.atoms),) * 2)
    adjacency[ends[0], ends[1]] = adjacency[ends[1], ends[0]] = 1
    step = adjacency / np.maximum(adjacency.sum(axis=1, keepdims=True), 1)
    expected = [np.diag(np.linalg.matrix_power(step, k)) for k in range(1, 17)]
    np.testing.assert_allclose(return_probabilities(molecules).T, expected, atol=3e-4)


def test_the_demo_set_can_be_scored_on_every_task():
    dataset = demo.read(split_seed=0)
    assert dataset.labels.shape == (1017, 3)
    for indices in dataset.splits.values():
        share = dataset.labels[indices].mean(axis=0)
        assert 1 > share[0] > share[1] > share[2] > 0
