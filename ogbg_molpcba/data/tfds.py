"""ogbg-molpcba through TensorFlow Datasets, without TensorFlow."""

import contextlib
import logging
import os
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np

from ogbg_molpcba.data import download
from ogbg_molpcba.data.molecules import SPLITS, Dataset, Molecules
from ogbg_molpcba.errors import UserError
from ogbg_molpcba.files import open_archive
from ogbg_molpcba.progress import progress_bar

_NAME = 'ogbg_molpcba'
_VERSION = '0.1.3'
_log = logging.getLogger(__name__)


def locate(data_dir: Path) -> Path:
    """Returns the folder of a prepared copy, which the builder makes if there is none."""
    ours = data_dir / 'tensorflow_datasets'
    usual = Path(os.environ.get('TFDS_DATA_DIR', '~/tensorflow_datasets')).expanduser()
    for root in (data_dir, ours, usual):
        if (root / _NAME / _VERSION / 'dataset_info.json').exists():
            return root / _NAME / _VERSION

    archive = download.fetch(_NAME, data_dir)
    tfds = _import_tfds()
    builder = tfds.builder(f'{_NAME}:{_VERSION}', data_dir=ours, file_format='array_record')
    # The builder finds the zip in `manual_dir`, so it downloads nothing. To unpack it, it would
    # need TensorFlow, so it finds that done too.
    with tempfile.TemporaryDirectory(dir=data_dir, prefix='.partial-') as unpacked:
        with open_archive(archive) as opened:
            opened.extractall(Path(unpacked) / f'ZIP.{archive.name}')
        options = tfds.download.DownloadConfig(
            manual_dir=archive.parent, extract_dir=unpacked, try_download_gcs=False
        )
        builder.download_and_prepare(download_config=options)
    return ours / _NAME / _VERSION


def read(folder: Path) -> Dataset:
    _log.info('Reading the TFDS copy in %s', folder)
    tfds = _import_tfds()
    builder = tfds.builder_from_directory(folder)
    labels: list[np.ndarray] = []
    parts, splits = [], {}
    for split in SPLITS:
        start, expected = len(labels), builder.info.splits[split].num_examples
        examples = _examples(builder, split)
        for example in progress_bar(
            f'Reading {split}', iterable=examples, total=expected, leave=False
        ):
            parts.append(_molecule(example))
            labels.append(example['labels'])
        if len(labels) - start != expected:
            raise UserError(
                f'{folder} is damaged: its {split} split has {len(labels) - start} molecules, '
                f'not {expected}.'
            )
        splits[split] = np.arange(start, len(labels))
    return Dataset(
        molecules=Molecules.concatenate(parts),
        labels=np.array(labels, np.float32),
        task_names=tuple(tfds.core.tfds_path(f'datasets/{_NAME}/tasks.txt').read_text().split()),
        metric=download.OGB_SETS[_NAME].metric,
        splits=splits,
        origins=np.arange(len(labels)),
    )


def _import_tfds() -> Any:
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True  # its only switch; some releases otherwise call Google Cloud
    return tfds


def _examples(builder: Any, split: str) -> Iterator[dict[str, np.ndarray]]:
    for shard in map(Path, builder.info.splits[split].filepaths):
        records = _tfrecords(shard) if '.tfrecord' in shard.name else _array_records(shard)
        yield from map(builder.info.features.deserialize_example_np, records)


def _array_records(path: Path) -> list[bytes]:
    from array_record.python.array_record_module import ArrayRecordReader

    try:
        with contextlib.closing(ArrayRecordReader(str(path))) as reader:
            return reader.read_all()
    except RuntimeError as error:
        raise UserError(f'{path} is damaged: {error}') from error


def _tfrecords(path: Path) -> Iterator[bytes]:
    """TFDS needs TensorFlow to read these. A record is a length and data, each with a CRC."""
    with path.open('rb') as file:

        def checked(size: int) -> bytes:
            data = file.read(size)
            crc = google_crc32c.value(data)
            if file.read(4) != struct.pack('<I', ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32):
                raise UserError(f'{path} is damaged near byte {file.tell():,}.')
            return data

        while file.peek(1):
            yield checked(*struct.unpack('<Q', checked(8)))


def _molecule(example: dict[str, np.ndarray]) -> Molecules:
    return Molecules(
        num_atoms=np.array([len(example['node_feat'])]),
        num_bonds=np.array([len(example['edge_feat'])]),
        atoms=example['node_feat'].astype(np.uint8),
        bonds=example['edge_feat'].astype(np.uint8),
        bond_atoms=example['edge_index'].astype(np.int16),
    )
