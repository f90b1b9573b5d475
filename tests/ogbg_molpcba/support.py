"""Made-up molecules, small configs, and ways to run the command line."""

import gzip
import io
import itertools
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest

from ogbg_molpcba import default_config, models
from ogbg_molpcba.data.features import featurise

ROOT = Path(__file__).parents[2]
FIXTURES = Path(__file__).parent / 'fixtures'
_RINGS = ['c1ccccc1', 'c1ccncc1', 'C1CCCCC1', 'C1CCOC1', 'c1ccsc1', 'C1CC1', 'C1CCNCC1', 'c1cnoc1']
SMILES = [
    f'{tail}{first}{link}{second}'
    for first, second in itertools.combinations(_RINGS, 2)
    for tail, link in [('N', 'C'), ('Cl', 'CC'), ('OC(=O)', '-'), ('CC', 'O')]
]
# Computed from the SMILES, so that a small model can learn them.
LABELS = np.array([['N' in text, 'O' in text] for text in SMILES], np.float32)
TINY = {'latent_size': 16, 'message_passing_steps': 2, 'head_size': 24, 'batch_size': 16}


def shared_data(name):
    path = ROOT.parent / 'shared' / 'data' / name
    if not path.exists():
        pytest.skip(f'the real data set {name} is not beside the checkout')
    return path


def tiny_config(**changes):
    return default_config(**TINY | {'num_classes': 2} | changes)


def random_params(config):
    """With biases and scales away from 0 and 1, where a mistake in them would not show."""
    generator = np.random.default_rng(0)

    def random(x):
        spread = x.shape[0] ** -0.5 if x.ndim == 2 else 0.5
        return (generator.normal(size=x.shape) * spread).astype(np.float32)

    return jax.tree.map(random, models.param_shapes(config))


def write_table(path, labels=LABELS, smiles=SMILES):
    rows = [['smiles', 'amine', 'oxygen', 'split']]
    for i, (text, values) in enumerate(zip(smiles, labels, strict=True)):
        split = {0: 'valid', 1: 'test'}.get(i % 7, 'train')
        rows.append([text, *('' if np.isnan(x) else f'{x:g}' for x in values), split])
    path.write_text(''.join(','.join(row) + '\n' for row in rows))
    return path


def ogb_files(smiles=SMILES, labels=LABELS):
    """The official layout, as {path: uncompressed text}."""
    molecules = featurise(smiles).molecules
    index = np.arange(len(smiles))
    tables = {
        'raw/num-node-list': molecules.num_atoms,
        'raw/num-edge-list': molecules.num_bonds,
        'raw/node-feat': molecules.atoms,
        'raw/edge-feat': molecules.bonds,
        'raw/edge': molecules.bond_atoms,
        'raw/graph-label': labels,
        'split/scaffold/train': index[index % 7 > 1],
        'split/scaffold/valid': index[index % 7 == 0],
        'split/scaffold/test': index[index % 7 == 1],
    }
    files = {}
    for name, table in tables.items():
        np.savetxt(text := io.StringIO(), table, fmt='%g', delimiter=',')
        files[f'{name}.csv.gz'] = text.getvalue().replace('nan', '')
    header = [*(f'assay {i}' for i in range(labels.shape[1])), 'smiles', 'mol_id']
    return files | {'mapping/mol.csv.gz': ','.join(header) + '\n'}


def write_zip(path, files, folder='pcba'):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, 'w', zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            content = gzip.compress(text.encode()) if isinstance(text, str) else text
            archive.writestr(f'{folder}/{name}', content)
    return path


def flags(**keys):
    return [f'--config.{key}={value}' for key, value in keys.items()]


def start(*arguments, devices=2):
    command = [sys.executable, str(ROOT / 'main.py'), *map(str, arguments)]
    environment = os.environ | {'JAX_NUM_CPU_DEVICES': str(devices), 'JAX_PLATFORMS': 'cpu'}
    pipes = {'stdout': subprocess.PIPE, 'stderr': subprocess.PIPE}
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def finish(process):
    output, log = process.communicate(timeout=300)
    assert process.returncode == 0, log
    return output, log


def records(workdir):
    """The log, without the speed, which no two runs share."""
    lines = (workdir / 'metrics.jsonl').read_text().splitlines()
    return [{k: v for k, v in json.loads(x).items() if k != 'molecules_per_second'} for x in lines]
