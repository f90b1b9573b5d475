"""Chooses the label columns of a table, and reads their cells as numbers."""

import dataclasses
import itertools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NoReturn

import numpy as np

from ogbg_molpcba.errors import UserError
from ogbg_molpcba.tables.reader import Table, normalise

_MISSING = frozenset(
    ['', '-', '--', '?', '.', '\u2013', '\u2014', 'na', 'n/a', 'n.a.', '#n/a', '#na', '<na>', 'nan']
) | {'null', 'none', 'nd', 'n.d.', 'nt', 'missing', 'not tested', '\\n'}
_WORDS = {
    **dict.fromkeys(['true', 't', 'yes', 'y', 'active', 'positive', 'pos', 'wahr', 'vrai'], 1.0),
    **dict.fromkeys(
        ['false', 'f', 'no', 'n', 'inactive', 'negative', 'neg', 'falsch', 'faux'], 0.0
    ),
}
_NUMBER = re.compile(r'[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?', re.ASCII)
_GROUPED = re.compile(r'[+-]?[1-9]\d{0,2}[.,]\d{3}')  # a decimal mark, or thousands?
_ALMOST_A_NUMBER = re.compile(
    r'[<>=~\u2264\u2265 ]*[+-]?[\d.,\' ]*\d[\d., ]*(e[+-]?\d+)? ?(%|[mun\u03bc]m)?'
)
_IDENTIFIER = re.compile(
    r'(.* )?(id|ids|cid|sid|identifier|name|idx|#)|id .*|unnamed \d+|index level \d+|'
    r'(mol|molecule|compound|cmpd|cpd|chembl|pubchem|sample|row|entry|record|batch|lot|plate|cas|'
    r'reg|registry|catalog|serial)? ?(id|cid|no|nr|num|number|index|rn|regno)?|well|barcode|fold'
)

# Such a name is an identifier's only if the column holds whole numbers, all different.
_PERHAPS_IDENTIFIER = re.compile(r'id.*|.*id|.* (no|nr|number|code)')


@dataclasses.dataclass(frozen=True)
class Column:
    """A column's cells. Each distinct text is parsed once."""

    table: Table
    name: str
    cells: Sequence[str]
    lines: Sequence[int]

    def __post_init__(self) -> None:
        object.__setattr__(self, 'counts', Counter(self.cells))
        object.__setattr__(self, 'cleaned', {cell: _clean(cell) for cell in self.counts})

    counts: Counter[str] = dataclasses.field(init=False)
    cleaned: dict[str, str] = dataclasses.field(init=False)

    def why_not_a_label(self) -> str:
        """The reason to pass this column over when no one has named the labels, or ''."""
        if _IDENTIFIER.fullmatch(normalise(self.name)):
            return 'identifier'
        present = {cell: text for cell, text in self.cleaned.items() if text not in _MISSING}
        if not present:
            return 'empty'
        numeric = sum(
            self.counts[cell]
            for cell, text in present.items()
            if text in _WORDS or _ALMOST_A_NUMBER.fullmatch(text)
        )
        if 2 * numeric < sum(self.counts[cell] for cell in present):
            return 'text'
        if len(present) == len(self.cells) > 4 and all(map(str.isdecimal, present.values())):
            numbers = [int(self.cleaned[cell]) for cell in self.cells]
            if numbers == list(range(numbers[0], numbers[0] + len(numbers))):
                return 'row number'
            if _PERHAPS_IDENTIFIER.fullmatch(normalise(self.name)):
                return 'identifier'
        return ''

    def values(self, decimal_mark: str) -> np.ndarray:
        mark = self._unproven_decimal_mark() if decimal_mark == 'auto' else decimal_mark
        parsed = {cell: _parse(text, mark) for cell, text in self.cleaned.items()}
        if None in parsed.values():
            self.refuse(
                lambda cell: parsed[cell] is None,
                f'is not a label: a number with the decimal mark {mark!r}, true or false, active '
                'or inactive, or empty. Correct it, or choose others with --config.label_columns.',
            )
        return np.fromiter(map(parsed.__getitem__, self.cells), np.float32, len(self.cells))

    def refuse_words(self) -> None:
        """Among measurements, 'inactive' read as 0 would be the most potent compound."""
        if not _WORDS.keys().isdisjoint(self.cleaned.values()):
            self.refuse(
                lambda cell: self.cleaned[cell] in _WORDS,
                'is a word in a column of numbers. Give it a number, or leave the cell empty.',
            )

    def refuse(self, is_bad: Callable[[str], bool], problem: str) -> NoReturn:
        row = next(row for row, cell in enumerate(self.cells) if is_bad(cell))
        self.refuse_row(row, problem)

    def refuse_row(self, row: int, problem: str) -> NoReturn:
        raise UserError(
            f'{self.table.path}, line {self.lines[row]}, column {self.name!r}: '
            f'{self.cells[row].strip()!r} {problem}'
        )

    def _unproven_decimal_mark(self) -> str:
        numbers = [text for text in self.cleaned.values() if _NUMBER.fullmatch(text)]
        # Only numbers such as 1,234 or 1.234 are left. A point is a decimal mark unless the file
        # has semicolons, as files do where a point groups thousands.
        doubtful = '.,' if self.table.reading.delimiter == ';' else ','
        unclear = {text for text in numbers if any(mark in text for mark in doubtful)}
        if unclear:
            self.refuse(
                lambda cell: self.cleaned[cell] in unclear,
                'may hold a decimal mark or a thousands separator. Set --config.decimal_mark to '
                "'.' or ',' if it is a decimal mark; otherwise save the file without separators.",
            )
        return '.'


def read_labels(columns: Sequence[Column], decimal_mark: str) -> np.ndarray:
    """[rows, columns]. One number that can be read only one way settles the mark for them all."""
    certain = Counter(
        mark
        for column in columns
        for text in column.cleaned.values()
        for mark in '.,'
        if mark in text and _NUMBER.fullmatch(text) and not _GROUPED.fullmatch(text)
    )
    if decimal_mark == 'auto' and certain:
        decimal_mark = certain.most_common(1)[0][0]
    return np.stack([column.values(decimal_mark) for column in columns], axis=1)


def is_regression(columns: Sequence[Column], labels: np.ndarray, task_type: str) -> bool:
    """Labels of 0 and 1 are classes, other numbers measurements; anything between is refused."""
    other = ~(np.isnan(labels) | (labels == 0) | (labels == 1))
    continuous = other.any(axis=0)
    for column in itertools.compress(columns, continuous):
        column.refuse_words()
    if task_type == 'regression':
        return True
    for task in np.flatnonzero(continuous).tolist():
        values = labels[~np.isnan(labels[:, task]), task]
        few_classes = len(np.unique(values)) <= 3 < len(values) and (values % 1 == 0).all()
        mostly_classes = other[:, task].sum() < 0.1 * len(values)
        if task_type == 'classification' or few_classes or mostly_classes:
            columns[task].refuse_row(
                int(other[:, task].argmax()),
                'is neither 0 nor 1, in a column of classes. Recode them as 0 and 1, or pass '
                '--config.task_type=regression.',
            )
    if continuous.any() and not continuous.all():
        classes, numbers = columns[continuous.argmin()], columns[continuous.argmax()]
        raise UserError(
            f'{classes.table.path} has both classes, as in {classes.name!r}, and measurements, as '
            f'in {numbers.name!r}. Choose one kind with --config.label_columns, or treat all as '
            'numbers with --config.task_type=regression.'
        )
    return bool(continuous.any())


def _clean(cell: str) -> str:
    text = unicodedata.normalize('NFKC', cell).replace('\u2212', '-').replace('\u200b', '')
    return text.strip().casefold().removeprefix("'")  # a spreadsheet's mark for text


def _parse(text: str, decimal_mark: str) -> float | None:
    if text in _MISSING:
        return math.nan
    if text in _WORDS:
        return _WORDS[text]
    if not _NUMBER.fullmatch(text) or {'.': ',', ',': '.'}[decimal_mark] in text:
        return None
    value = float(text.replace(',', '.'))
    return value if abs(value) <= float(np.finfo(np.float32).max) else None
