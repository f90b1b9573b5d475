"""Streams the rows of each file format as text, with their line numbers."""

import codecs
import contextlib
import csv
import gzip
import io
import itertools
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
from rdkit import Chem, rdBase

from ogbg_molpcba.errors import UserError
from ogbg_molpcba.files import open_archive

_MAX_LINE = 2**20
_MAX_GUNZIPPED_BYTES = 2**33
_DELIMITERS = ',\t;|'
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: 'utf-32',
    codecs.BOM_UTF32_BE: 'utf-32',
    codecs.BOM_UTF16_LE: 'utf-16',
    codecs.BOM_UTF16_BE: 'utf-16',
    codecs.BOM_UTF8: 'utf-8-sig',
}
_READ_ERRORS = (OSError, EOFError, UnicodeError, zlib.error, zipfile.BadZipFile, pa.ArrowException)


class Row(NamedTuple):
    line: int
    cells: list[str]
    problem: str = ''  # why this row has no SMILES


class Reading(NamedTuple):
    """One way to read a file: a delimiter, or a worksheet. `rows` starts from the top."""

    description: str
    rows: Callable[[], Iterator[Row]]
    delimiter: str = ''  # '' where the format itself keeps cells apart
    is_sheet: bool = False


def readings(path: Path) -> list[Reading]:
    """Every way in which this file might be read."""
    suffix = Path(path.name.lower().removesuffix('.gz')).suffix
    with reading_errors(path):
        if suffix in ('.xlsx', '.xlsm'):
            return _sheets(path)
        if suffix in ('.xls', '.ods', '.numbers'):
            raise UserError(f'{path}: save this spreadsheet as .xlsx or .csv first.')
        if suffix in ('.parquet', '.pq'):
            return [Reading('Parquet', lambda: _parquet_rows(path))]
        encoding = _encoding(path)
    if suffix in ('.sdf', '.sd', '.mol'):
        return [Reading('SDF', lambda: _sdf_rows(path, encoding))]
    if suffix in ('.smi', '.smiles'):
        return [Reading('SMILES file', lambda: _smi_rows(path, encoding))]
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_LINE))
    return [
        Reading(
            f'{encoding} text separated by {delimiter!r}',
            lambda delimiter=delimiter: _delimited_rows(path, encoding, delimiter),  # type: ignore[misc]
            delimiter,
        )
        for delimiter in _DELIMITERS
    ]


@contextlib.contextmanager
def reading_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except _READ_ERRORS as error:
        raise UserError(f'Cannot read {path}: {error}') from error


def _open_bytes(path: Path) -> IO[bytes]:
    with path.open('rb') as file:
        is_gzip = file.read(2) == b'\x1f\x8b'
    return gzip.open(path) if is_gzip else path.open('rb')  # type: ignore[return-value]


def _encoding(path: Path) -> str:
    limit = min(_MAX_GUNZIPPED_BYTES, 2**28 + 200 * path.stat().st_size)
    with _open_bytes(path) as file:
        chunk = file.read(2**20)
        if chunk.startswith((b'PK\x03\x04', b'PAR1', b'\xd0\xcf\x11\xe0')):
            raise UserError(f'{path} is not text. Name a workbook .xlsx, and Parquet .parquet.')
        encoding = next((e for mark, e in _BYTE_ORDER_MARKS.items() if chunk.startswith(mark)), '')
        if not encoding and 0 in chunk[:2]:
            encoding = 'utf-16-be' if chunk[0] == 0 else 'utf-16-le'
        decoder = codecs.getincrementaldecoder('utf-8')()
        while chunk:
            if file.tell() > limit:
                raise UserError(f'Refusing {path}: it unpacks to more than {limit:,} bytes.')
            try:
                if not encoding:
                    decoder.decode(chunk)
            except UnicodeDecodeError:
                encoding = 'cp1252'
            chunk = file.read(2**20)
    return encoding or ('cp1252' if decoder.getstate()[0] else 'utf-8')


def _lines(path: Path, encoding: str) -> Iterator[str]:
    with io.TextIOWrapper(_open_bytes(path), encoding, newline='') as text:
        for number, line in enumerate(iter(lambda: text.readline(_MAX_LINE + 1), ''), 1):
            if len(line) > _MAX_LINE:
                raise UserError(f'{path}, line {number}: longer than {_MAX_LINE:,} characters.')
            yield line.lstrip('\ufeff').rstrip('\x1a')  # marks left by joining files, and by DOS


def _delimited_rows(path: Path, encoding: str, delimiter: str) -> Iterator[Row]:
    # A marker after the last line shows whether a quote was left open.
    end = '\0'
    lines = itertools.chain(_lines(path, encoding), [end])
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if cells == [end]:
                return
            if cells and cells[-1].endswith(end):
                raise csv.Error('a quote is never closed')
            yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f'{path}, line {line}: {error}.') from error


def _smi_rows(path: Path, encoding: str) -> Iterator[Row]:
    """A SMILES, then a name; or as many fields as a header or tabs show."""
    width = 2
    has_started = False
    for number, line in enumerate(_lines(path, encoding), 1):
        text = line.rstrip('\r\n')
        if not text.strip() or text.startswith('#'):
            continue
        if not has_started:
            has_started = True
            has_header = 'smiles' in text.lower()
            width = (
                len(text.split('\t')) if '\t' in text else len(text.split()) if has_header else 2
            )
            if not has_header:
                extra = [f'column_{i}' for i in range(3, width + 1)]
                yield Row(0, ['smiles', 'name', *extra])
        if '\t' in text:
            cells = text.split('\t')
        else:
            # A CXSMILES extension, between bars, belongs to the SMILES before it.
            match = re.fullmatch(r'\s*(\S+(?: +\|[^|]*\|)?)\s*(.*?)\s*', text)
            assert match
            cells = [match[1], *match[2].split(maxsplit=max(width - 2, 0))]
            if 2 < width != len(cells):
                raise UserError(
                    f'{path}, line {number}: {len(cells)} fields, where the header has {width}. '
                    'Write NA for a missing value.'
                )
        yield Row(number, cells)


def _sdf_records(path: Path, encoding: str) -> Iterator[tuple[int, str, dict[str, str]]]:
    """Each record's first line, text and data fields. RDKit gives no fields for a bad record."""
    start = 1
    record: list[str] = []
    for number, line in enumerate(itertools.chain(_lines(path, encoding), ['$$$$']), 1):
        if not line.startswith('$$$$'):
            record.append(line.rstrip('\r\n'))
            if len(record) > _MAX_LINE:
                raise UserError(f'{path}, line {start}: the record never ends.')
            continue
        if (text := '\n'.join(record)).strip():
            fields = re.findall(r'^>[^<\n]*<(.+)>.*\n?((?:.*\S.*\n?)*)', text, re.MULTILINE)
            yield start, text, {name: value.strip() for name, value in fields}
        start, record = number + 1, []


def _sdf_rows(path: Path, encoding: str) -> Iterator[Row]:
    names = list({name: 0 for *_, fields in _sdf_records(path, encoding) for name in fields})
    # The drawn structure is the molecule; a field that is also called SMILES is only carried along.
    header = [f'{name}_field' if name.lower() in ('smiles', 'name') else name for name in names]
    yield Row(0, ['smiles', 'name', *header])
    for line, text, fields in _sdf_records(path, encoding):
        with rdBase.BlockLogs():
            molecule = Chem.MolFromMolBlock(text + '\n')
        smiles = '' if molecule is None else Chem.MolToSmiles(molecule)
        cells = [smiles, text.partition('\n')[0], *(fields.get(name, '') for name in names)]
        yield Row(line, cells, '' if smiles else 'RDKit finds no valid structure in the record')


def _text(value: Any) -> str:
    return '' if value is None else str(value)


def _sheets(path: Path) -> list[Reading]:
    import openpyxl

    def open_workbook(file: IO[bytes]) -> Any:
        try:
            with warnings.catch_warnings(action='ignore'):  # about styles, which we do not read
                return openpyxl.load_workbook(file, read_only=True, data_only=True)
        except (KeyError, SyntaxError, ValueError) as error:
            raise UserError(f'{path} is not a readable workbook: {error}') from error

    def rows(name: str) -> Iterator[Row]:
        with path.open('rb') as file:
            sheet = open_workbook(file)[name]
            sheet.reset_dimensions()  # some programs record too small a size
            try:
                for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
                    yield Row(number, [*map(_text, values)])
            except SyntaxError as error:
                raise UserError(f'{path}: sheet {name!r} is damaged: {error}') from error

    open_archive(path).close()
    with path.open('rb') as file:
        names = [s.title for s in open_workbook(file).worksheets if s.sheet_state == 'visible']
    return [
        Reading(f'sheet {name!r}', lambda name=name: rows(name), is_sheet=True)  # type: ignore[misc]
        for name in names
    ]


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    def texts(column: Any) -> list[str]:
        values = column.to_pylist()
        if column.type == pa.float32():  # 0.1, not 0.10000000149
            values = [None if value is None else np.float32(value) for value in values]
        return [*map(_text, values)]

    with pyarrow.parquet.ParquetFile(path) as file:
        yield Row(0, file.schema_arrow.names)
        number = itertools.count(1)
        for batch in file.iter_batches(batch_size=4096):
            for cells in zip(*map(texts, batch.columns), strict=True):
                yield Row(next(number), list(cells))
