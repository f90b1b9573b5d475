"""Writes files and folders so that they appear whole or not at all."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ogbg_molpcba.errors import UserError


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
