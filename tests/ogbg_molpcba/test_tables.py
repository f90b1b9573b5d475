"""Tables as people save them: each gives the clean file's data, or a message with the cause."""

import gzip
import logging

import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from rdkit import Chem

from ogbg_molpcba import UserError, default_config
from ogbg_molpcba.data import table
from ogbg_molpcba.data.sources import load_dataset
from tests.ogbg_molpcba.support import SMILES, shared_data, write_table

CLEAN = (
    'id,name,smiles,hit,toxic,split\n'
    '7,café,CCO,1,0,train\n'
    '9,benzene,c1ccccc1,0,,valid\n'
    '4,amine,CCN,1,1,test\n'
)
ROWS = [line.split(',') for line in CLEAN.splitlines()]
HIT_AND_TOXIC = [[1, 0], [0, np.nan], [1, 1]]


@pytest.fixture
def read(tmp_path):
    def read(content, name='table.csv', **keys):
        path = tmp_path / name
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_dataset(default_config(dataset=path, **keys))

    return read


def assert_is_clean(dataset):
    assert [name.lower() for name in dataset.task_names] == ['hit', 'toxic']
    assert dataset.molecules.num_atoms.tolist() == [3, 6, 3]
    np.testing.assert_array_equal(dataset.labels, HIT_AND_TOXIC)
    assert [x.tolist() for x in dataset.splits.values()] == [[0], [1], [2]]
    assert not dataset.regression


VARIANTS = {
    'clean': CLEAN,
    'gzip': gzip.compress(CLEAN.encode()),
    **{e: CLEAN.encode(e) for e in ('utf-8-sig', 'utf-16', 'utf-16-le', 'utf-16-be', 'cp1252')},
    'crlf': CLEAN.replace('\n', '\r\n'),
    'cr': CLEAN.replace('\n', '\r'),
    'tabs': CLEAN.replace(',', '\t'),
    'semicolons and decimal commas': CLEAN.replace(',', ';').replace(';1;', ';1,0;'),
    'sep line': 'sep=;\n' + CLEAN.replace(',', ';'),
    'upper case': CLEAN.replace('smiles,hit', 'SMILES,HIT').replace('train', 'Train'),
    'spaces': CLEAN.replace(',', ' , '),
    'empty rows': '\n' + CLEAN.replace('\n', '\n\n,,,,,\n'),
    'title': 'Screen of SMILES, 2024\nExported by the lab\n\n' + CLEAN,
    'padded title': 'SMILES,,,,,\n' + CLEAN,
    'trailing delimiters': CLEAN.replace('\n', ',\n'),
    'quoted': ''.join(','.join(f'"{cell}"' for cell in row) + '\n' for row in ROWS),
    'quoted comma and line break': CLEAN.replace('benzene', '"benzene,\ndry"'),
    'floats and NA': CLEAN.replace(',1,', ',1.0,').replace(',,', ',NA,'),
    'words': CLEAN.replace('O,1,0', 'O,TRUE,inactive').replace('N,1,1', 'N,true,Active'),
    'other column names': CLEAN.replace('id,name,smiles', 'Compound ID,notes,Canonical_SMILES'),
    'smiles found by content': CLEAN.replace('smiles', 'structure').replace('split', 'set'),
    'pandas index': ''.join(
        f'{i},{",".join(row)}\n' for i, row in zip(['', 0, 1, 2], ROWS, strict=True)
    ),
}


@pytest.mark.parametrize('variant', VARIANTS)
def test_delimited_text(variant, read):
    assert_is_clean(read(VARIANTS[variant]))


def test_xlsx_with_a_title_and_another_sheet(read, tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(['Notes on the screen'])
    sheet = workbook.create_sheet('data')
    for row in [['Screen 12'], [], *ROWS]:
        sheet.append([int(cell) if cell.isdigit() else cell or None for cell in row])
    workbook.save(tmp_path / 'table.xlsx')
    assert_is_clean(read(None, 'table.xlsx'))
    workbook.copy_worksheet(sheet)
    workbook.save(tmp_path / 'table.xlsx')
    with pytest.raises(UserError, match="sheet 'data' and sheet 'data Copy'"):
        read(None, 'table.xlsx')


def test_parquet(read, tmp_path):
    columns = {name: cells for name, *cells in zip(*ROWS, strict=True)}
    columns |= {'hit': [True, False, True], 'toxic': [0.0, None, 1.0]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / 'table.parquet')
    assert_is_clean(read(None, 'table.parquet'))


def test_sdf(read):
    def record(row):
        fields = [f'>  <{name}>  (1)\n{x}\n\n' for name, x in zip(ROWS[0], row, strict=True) if x]
        return (
            Chem.MolToMolBlock(Chem.AddHs(Chem.MolFromSmiles(row[2]))) + ''.join(fields) + '$$$$\n'
        )

    text = ''.join(map(record, ROWS[1:]))
    assert_is_clean(read(gzip.compress(text.encode()), 'table.sdf.gz'))
    with pytest.raises(UserError, match=r'line 1: .*no valid structure'):
        read(text.replace('V2000', 'V9', 1), 'table.sdf')


def test_smi(read):
    lines = [' '.join(cell or 'NA' for cell in [row[2], row[1], *row[3:]]) for row in ROWS]
    assert_is_clean(read('\n'.join(lines), 'table.smi'))


@pytest.mark.parametrize(
    ('content', 'message'),
    [
        (CLEAN.replace('benzene', '1,2-diol'), 'line 3: the row has 7 cells'),
        ('smiles,name,hit\nCCO,a,1\nCC,1,2-diol,\nC,b,0\n', 'line 3: the row has 4 cells'),
        (CLEAN[:-8], 'line 4: the row has 4 cells'),
        (CLEAN.replace('benzene', '"benzene'), 'line 3: a quote is never closed'),
        ('name,smiles,hit\n"a,CCO,1\nb",CCN,0\nc,CC,1\n', 'line 2: a stray quote'),
        ('smiles,name,hit\nCCO,"a,1\nxyz,b",0\nCC,c,1\n', 'line 2: a stray quote'),
        (CLEAN.replace('CCN', '[]'), r"table.csv.*\n  line 4: '\[\]'"),
        (CLEAN.replace('CCN', ''), 'line 4.*empty SMILES'),
        (CLEAN.replace('N,1,1', 'N,1,maybe'), "line 4, column 'toxic': 'maybe'"),
        (CLEAN.replace('test', 'spare'), "line 4, column 'split': 'spare'"),
        (CLEAN.replace('toxic', 'hit'), "two label columns named 'hit'"),
        (CLEAN.replace('N,1,1', 'N,1,0.37'), 'both classes.*and measurements'),
        ('smiles,y\nC,0.5\nCC,>10\n', "line 3, column 'y': '>10'"),
        ('smiles,y\nC,0.5\nCC,inf\n', "line 3, column 'y': 'inf'"),
        ('smiles,y\nC,"1,234"\nCC,12\n', 'line 2.*thousands'),
        ('smiles;y\nC;1,5\nCC;1.234\n', "line 3, column 'y'"),
        ('smiles,y\nC,-1\nCC,1\nCCC,-1\nO,1\n', 'line 2.*neither 0 nor 1'),
        ('smiles,IC50\nC,12.5\nCC,inactive\nO,300\n', "line 3.*'inactive' is a word"),
        ('smiles\ta\tb\nC\t2,5\t1.250\nCC\t1,75\t850\n', "line 2, column 'b'"),
        ('c1ccccc,1\nCCO,0\nCCN,1\n', "line 1: 'c1ccccc'"),
        ('structure,y\nno smiles,1\nCCO,0\nCCN,1\n', "line 2: 'no smiles'"),
        ('smiles,id\nC,1\n', 'no label column'),
        ('a smiles,b smiles,y\nCCC,CCO,1\n', 'smiles_column'),
        ('x,y\n1,2\n', 'no column of SMILES'),
        ('smiles,y\n', 'no molecules'),
        ('', 'is empty'),
        (gzip.compress(CLEAN.encode())[:-12], 'Cannot read'),
    ],
    ids=lambda value: value if isinstance(value, str) and '\n' not in value else '',
)
def test_what_is_wrong_or_ambiguous_is_refused_with_its_line(content, message, read):
    with pytest.raises(UserError, match=message):
        read(content)


def test_config_keys_override_every_choice(read):
    text = 'a smiles;b smiles;"IC50, nM";id;s1;s2\nC;CC;1,234;5;train;test\nO;CCC;2;6;test;train\n'
    keys = {'smiles_column': 'b smiles', 'label_columns': 'id,"IC50, nM"', 'split_column': 's2'}
    dataset = read(text, decimal_mark=',', **keys)
    assert dataset.regression
    assert dataset.molecules.num_atoms.tolist() == [2, 3]
    np.testing.assert_allclose(dataset.labels, [[5, 1.234], [6, 2]])
    assert dataset.splits['train'].tolist() == [1]
    assert read(CLEAN, task_type='regression').regression
    with pytest.raises(UserError, match="Did you mean 'toxic'"):
        read(CLEAN, label_columns='toxik')


def test_choices_and_skipped_rows_are_said_again_from_the_cache(read, caplog, monkeypatch):
    text = CLEAN + '5,bad,C(,1,1,train\n'
    read(text, skip_invalid=True)
    monkeypatch.setattr(table, 'read', None)
    with caplog.at_level(logging.INFO, 'ogbg_molpcba'):
        assert_is_clean(read(text, 'moved.csv', skip_invalid=True))
    for said in ("column 'smiles'", "'id' (identifier)", 'Skipped 1 rows', "line 5: 'C('"):
        assert said in caplog.text


def test_distinct_whole_numbers_under_an_identifiers_name_are_not_labels(read):
    rows = [f'{"C" * i},{i * i},{i * 7},{i * 11},{i / 8}\n' for i in range(1, 7)]
    dataset = read('Mol,ZINCID,Vial No,Compound Code,lipid\n' + ''.join(rows))
    assert (dataset.task_names, len(dataset.molecules)) == (('lipid',), 6)


def test_one_common_scaffold_is_pointed_out(read):
    rows = [f'c1ccccc1{"C" * i},1\n' for i in range(17)] + ['C1CC1,0\n', 'C1CCC1,0\n', 'CO,0\n']
    assert 'share a scaffold' in read('smiles,y\n' + ''.join(rows)).notes[-1]


def test_split_methods(read, tmp_path):
    write_table(tmp_path / 'table.csv')
    options = [{}, {'split': 'scaffold'}, {'split': 'random'}, {'split': 'random', 'split_seed': 1}]
    splits = [read(None, **keys).splits for keys in options]
    assert len({tuple(split['test']) for split in splits}) == 4
    for split in splits:
        assert sorted(np.concatenate([*split.values()])) == list(range(len(SMILES)))


def test_tox21_stops_at_its_eight_invalid_smiles_unless_told_to_skip_them():
    path = shared_data('tox21.csv')
    with pytest.raises(UserError, match='8 of its 7831 rows'):
        load_dataset(default_config(dataset=path, split='random'))
    dataset = load_dataset(default_config(dataset=path, split='random', skip_invalid=True))
    assert dataset.labels.shape == (7823, 12)
