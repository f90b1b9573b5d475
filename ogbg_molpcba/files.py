"""Keeps files whole: writes that appear entire or not at all, safe zips, and checksums."""

import contextlib
import csv
import hashlib
import json
import os
import re
import shutil
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from ogbg_molpcba.errors import UserError

_MAX_UNPACKED_BYTES = 2**32
_SIGNED_NUMBER = re.compile(r'[+-]([\d.,]+([eE][+-]?\d+)?)?')


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yields a scratch path beside `path`, which replaces it if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f'.partial-{os.getpid()}-{path.name}')
    try:
        yield scratch
        scratch.replace(path)
    finally:
        if scratch.is_dir():
            shutil.rmtree(scratch)
        scratch.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with atomically(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2, allow_nan=False) + '\n', encoding='utf-8')


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding='utf-8'))
    except (OSError, ValueError) as error:
        raise UserError(f'Cannot read {path}: {error}') from error


def open_archive(path: Path) -> zipfile.ZipFile:
    """Opens a zip, unless unpacking it would leave its folder or fill the disk."""
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        raise UserError(f'{path} is damaged: {error}.') from error
    problem = ''
    for name in archive.namelist():
        member = PureWindowsPath(name)  # which understands both kinds of slash
        if member.anchor or '..' in member.parts:
            problem = f'its entry {name!r} would unpack outside its folder'
    size = sum(member.file_size for member in archive.infolist())
    if size > min(_MAX_UNPACKED_BYTES, 2**26 + 100 * path.stat().st_size):
        problem = f'it would unpack to {size:,} bytes, far more than an archive of its size should'
    if problem:
        archive.close()
        raise UserError(f'Refusing {path}: {problem}.')
    return archive


def checksum(arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(str(np.shape(array)).encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:20]


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    with atomically(path) as scratch, scratch.open('w', encoding='utf-8', newline='') as file:
        writer = csv.writer(file)
        writer.writerow(map(as_spreadsheet_text, header))
        writer.writerows(rows)


def as_spreadsheet_text(cell: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    if not (cell.lstrip().startswith(('=', '+', '-', '@')) or cell.startswith(('\t', '\r'))):
        return cell
    return cell if _SIGNED_NUMBER.fullmatch(cell.strip()) else f"'{cell}"
