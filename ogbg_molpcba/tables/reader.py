"""Finds a table's delimiter or sheet, its header and its SMILES column."""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from ogbg_molpcba.data.features import is_smiles
from ogbg_molpcba.errors import UserError, suggestion
from ogbg_molpcba.tables import formats
from ogbg_molpcba.tables.formats import Reading, Row

_SAMPLE_ROWS = 100
_PLAIN_SMILES_NAMES = ('smiles', 'smile', 'smi')
_SMILES_HINT = 'Name the right one with --config.smiles_column.'


def normalise(name: str) -> str:
    """A column's name without regard to case, spacing or punctuation."""
    return ' '.join(re.findall(r'[^\W_]+|#', name.casefold()))


@dataclasses.dataclass(frozen=True)
class Table:
    path: Path
    reading: Reading
    columns: list[str]
    header_line: int  # rows follow this line
    smiles_column: int
    widths: frozenset[int]  # the numbers of cells that a delimited row may have

    def rows(self) -> Iterator[Row]:
        """Streams the rows under the header, one cell for each column. Empty rows are left out."""
        width = len(self.columns)
        keep_blank = width == 1 and not self.reading.is_sheet  # a missing SMILES, as pandas writes
        for row in _filled_rows(self.path, self.reading, keep_blank):
            if row.line <= self.header_line:
                continue
            cells = row.cells
            if any(map(str.strip, cells[width:])) or (
                self.widths and len(cells) not in self.widths
            ):
                advice = (
                    f' Put quotes around a value that contains {self.reading.delimiter!r}.'
                    if self.reading.delimiter and len(cells) > width
                    else ''
                )
                raise UserError(
                    f'{self.path}, line {row.line}: the row has {len(cells)} cells, but the header '
                    f'has {width}.{advice}'
                )
            if any('\n' in cell for cell in cells) and self._joins_rows(cells):
                raise UserError(f'{self.path}, line {row.line}: a stray quote joins several rows.')
            yield row if len(cells) == width else row._replace(cells=(cells + [''] * width)[:width])

    def find_column(self, name: str, key: str) -> int:
        """The position of the column that the config key `key` names."""
        found = [i for i, column in enumerate(self.columns) if column == name.strip()] or [
            i for i, column in enumerate(self.columns) if normalise(column) == normalise(name)
        ]
        if len(found) != 1:
            raise UserError(
                f'config.{key}: {self.path} has {len(found) or "no"} columns named {name!r}.'
                + suggestion(name, set(self.columns) - {name})
            )
        return found[0]

    def _joins_rows(self, cells: list[str]) -> bool:
        """Whether a row of several lines is really several rows."""
        delimiter = self.reading.delimiter
        if not delimiter:
            return False
        # Quotes that open and close in one column leave every line as wide as a row.
        lines = delimiter.join(cells).splitlines()
        if '\n' not in cells[-1] and all(x.count(delimiter) == len(cells) - 1 for x in lines):
            return True
        inner = [line.split(delimiter) for cell in cells for line in cell.splitlines()[1:]]
        return any(
            len(row) > self.smiles_column
            and len(row) >= len(self.columns) - 1
            and is_smiles(row[self.smiles_column])
            for row in inner
        )


def open_table(path: Path, smiles_column: str = '') -> Table:
    if not path.is_file():
        raise UserError(f'There is no file {path}.')
    samples, errors = [], []
    for reading in formats.readings(path):
        try:
            samples.append(
                (reading, [*itertools.islice(_filled_rows(path, reading), _SAMPLE_ROWS)])
            )
        except UserError as error:  # perhaps only with the wrong delimiter
            errors.append(error)
    found = [table for x in samples if (table := _by_name(path, *x, smiles_column))]
    if not found and errors:
        raise errors[0]
    if not found and not smiles_column:
        found = [table for x in samples if (table := _by_content(path, *x))]
    if not found:
        if not any(sample for _, sample in samples):
            raise UserError(f'{path} is empty.')
        if smiles_column:
            raise UserError(f'config.smiles_column: {path} has no column {smiles_column!r}.')
        raise UserError(f'{path} has no column of SMILES that can be recognised. {_SMILES_HINT}')
    if len(found) > 1 and found[0].reading.is_sheet:
        sheets = ' and '.join(table.reading.description for table in found)
        raise UserError(f'{path} has SMILES in {sheets}. Hide or remove all but one.')
    # A wrong delimiter leaves the SMILES column's name joined to its neighbours'.
    return min(found, key=lambda t: (_name_length(t.columns[t.smiles_column]), -len(t.columns)))


def _filled_rows(path: Path, reading: Reading, keep_blank: bool = False) -> Iterator[Row]:
    with formats.reading_errors(path):
        for row in reading.rows():
            if row.problem or any(map(str.strip, row.cells)) or (keep_blank and row.cells):
                yield row


def _name_length(name: str) -> int:
    return len(normalise(name).split())


def _by_name(path: Path, reading: Reading, sample: list[Row], wanted: str) -> Table | None:
    def named(row: Row) -> list[int]:
        names = [normalise(cell) for cell in row.cells]
        exact = (normalise(wanted),) if wanted else _PLAIN_SMILES_NAMES
        return [i for i, name in enumerate(names) if name in exact] or [
            i for i, name in enumerate(names) if not wanted and 'smiles' in name
        ]

    def is_certain(row: Row, column: int) -> bool:
        return bool(wanted) or normalise(row.cells[column]) in _PLAIN_SMILES_NAMES

    def holds_smiles(row: Row, column: int) -> bool:
        below = [other for other in sample if other.line > row.line]
        return is_certain(row, column) or any(is_smiles(_cell(other, column)) for other in below)

    # A title may mention SMILES too, but the header has more cells, or a plainer name.
    headers = [(row, [i for i in named(row) if holds_smiles(row, i)]) for row in sample]
    headers = [(row, columns) for row, columns in headers if columns]
    if not headers:
        return None
    header, columns = min(
        headers, key=lambda x: (-len(_trimmed(x[0].cells)), _name_length(x[0].cells[x[1][0]]))
    )
    above = [row for row in sample if row.line < header.line]
    follows_smiles = any(len(x := _cell(row, columns[0])) > 2 and is_smiles(x) for row in above)
    follows_header = any(len(_trimmed(row.cells)) >= len(header.cells) for row in above)
    looks_like_data = not is_certain(header, columns[0]) and _has_labels(header, columns[0])
    if follows_smiles or (follows_header and looks_like_data):
        return None  # a row of data that happens to mention SMILES
    if len(columns) > 1:
        names = ' and '.join(repr(header.cells[i]) for i in columns)
        raise UserError(f'{path} has the SMILES columns {names}. {_SMILES_HINT}')
    return _table(path, reading, sample, header, columns[0])


def _by_content(path: Path, reading: Reading, sample: list[Row]) -> Table | None:
    """Takes the one column that is mostly SMILES; the header is the row above, if there is one."""
    width = max((len(row.cells) for row in sample), default=0)
    valid = [[is_smiles(_cell(row, column)) for row in sample] for column in range(width)]
    columns = [
        i for i in range(width) if any(valid[i]) and _mostly(valid[i][valid[i].index(True) :])
    ]
    # A column of Y and N, or of element symbols, parses too.
    columns = [i for i in columns if any(len(_cell(row, i)) > 2 for row in sample)] or columns
    if not columns:
        return None
    if len(columns) > 1:
        numbers = ' and '.join(str(i + 1) for i in columns)
        raise UserError(f'{path} has SMILES in columns {numbers}. {_SMILES_HINT}')
    [column] = columns
    above = sample[: valid[column].index(True)]
    above = [row for row in above if _could_be_header(row, column)]
    if above:
        header = max(above, key=lambda row: (len(_trimmed(row.cells)), row.line))
    else:
        names = [f'column_{i + 1}' for i in range(len(sample[0].cells))]
        header = Row(0, [*names[:column], 'smiles', *names[column + 1 :]])
    return _table(path, reading, sample, header, column)


def _could_be_header(row: Row, column: int) -> bool:
    """Unlike an invalid SMILES, a name has a letter that is no atom's, and no label beside it."""
    name = _cell(row, column)
    has_other_letter = re.sub(r'Cl|Br|[BCNOPSFIbcnops\d\W_]', '', name)
    is_name = re.fullmatch(r'[\w .-]{2,}', name) and has_other_letter
    return bool(is_name) and not _has_labels(row, column)


def _has_labels(row: Row, column: int) -> bool:
    others = _trimmed(row.cells[column + 1 :])
    return bool(others) and all(re.fullmatch(r'[\d\s.,+-]*', cell) for cell in others)


def _table(path: Path, reading: Reading, sample: list[Row], header: Row, column: int) -> Table:
    below = [row.cells for row in sample if row.line > header.line]
    width = max([len(_trimmed(header.cells)), *(len(_trimmed(cells)) for cells in below)])
    if reading.delimiter:
        width = min(width, len(header.cells))
    columns = [' '.join(_cell(header, i).split()) for i in range(width)]
    # Rows may all end in a spare delimiter. One that differs from the rest has lost or gained one.
    lengths = Counter(len(cells) for cells in below if len(cells) >= width)
    usual = lengths.most_common(1)[0][0] if lengths else width
    widths = frozenset({len(header.cells), usual}) if reading.delimiter else frozenset()
    return Table(path, reading, columns, header.line, column, widths)


def _cell(row: Row, column: int) -> str:
    return row.cells[column].strip() if column < len(row.cells) else ''


def _trimmed(cells: Sequence[str]) -> Sequence[str]:
    """Without the empty cells at the end."""
    return cells[: max((i + 1 for i, cell in enumerate(cells) if cell.strip()), default=0)]


def _mostly(flags: Sequence[bool]) -> bool:
    return 2 * sum(flags) > len(flags)
