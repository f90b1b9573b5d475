"""The demo set: 1,017 compounds with measured activities, from ChEMBL assay CHEMBL2321810.

The RDKit package installs these files as an example. ChEMBL's data is CC BY-SA 3.0.
"""

import csv
from pathlib import Path

import numpy as np
import rdkit

from ogbg_molpcba.data.features import featurise
from ogbg_molpcba.data.molecules import Dataset
from ogbg_molpcba.data.splits import random_split
from ogbg_molpcba.errors import UserError

_THRESHOLDS = (6, 7, 8)


def read(split_seed: int) -> Dataset:
    folder = Path(rdkit.__file__).parent / 'Contrib/FreeWilson/data'
    try:
        structures = (folder / 'CHEMBL2321810.smi').read_text().splitlines()
        measurements = (folder / 'CHEMBL2321810_act.csv').read_text().splitlines()
    except FileNotFoundError as error:
        raise UserError(
            f'The demo reads {error.filename}, which this build of RDKit lacks. '
            'The one from `pip install rdkit` has it.'
        ) from error
    activity = {row['Name']: float(row['Act']) for row in csv.DictReader(measurements)}
    smiles, names = zip(*map(str.split, structures), strict=True)
    return Dataset(
        molecules=featurise(smiles).molecules,
        labels=np.array([[activity[name] >= t for t in _THRESHOLDS] for name in names], np.float32),
        task_names=tuple(f'activity_at_least_{threshold}' for threshold in _THRESHOLDS),
        metric='mean_average_precision',
        # A scaffold split would leave one task without positives.
        splits=random_split(len(smiles), split_seed),
        origins=np.arange(len(smiles)),
        notes=('Demo data: ChEMBL assay CHEMBL2321810 (CC BY-SA 3.0), as installed with RDKit.',),
    )
