"""The command line."""

import argparse
import json
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from ogbg_molpcba.errors import UserError

_OVERRIDES = 'Any config key can be set with --config.KEY=VALUE.'


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f'{message}. See {self.prog} --help.')


def main(argv: Sequence[str] | None = None) -> None:
    """Runs one command. Results go to standard output; logs and progress to standard error."""
    logging.basicConfig(format='%(message)s')
    logging.getLogger('ogbg_molpcba').setLevel(logging.INFO)
    try:
        arguments = _parse(list(sys.argv[1:] if argv is None else argv))
        from ogbg_molpcba import commands  # slow to import, so after --help and usage errors

        output = commands.run(arguments)
    except (UserError, OSError) as error:
        sys.exit(f'Error: {error}')
    except KeyboardInterrupt:
        sys.exit(130)
    if output is not None:
        print(output if isinstance(output, str) else json.dumps(output, indent=2))


def _parse(argv: list[str]) -> argparse.Namespace:
    argv, overrides = _split_overrides(argv)
    if argv and argv[0].startswith('-') and argv[0] not in ('-h', '--help'):
        argv.insert(0, 'train')
    arguments = _parser().parse_args(argv or ['--help'])
    if overrides and arguments.command in ('export', 'compare'):
        raise UserError(f'{arguments.command} takes no --config options.')
    for file in (getattr(arguments, name, None) for name in ('output', 'plot')):
        if file and file.is_dir():
            raise UserError(f'{file} is a folder. Give the name of a file to write.')
    arguments.overrides = overrides
    return arguments


def _split_overrides(argv: list[str]) -> tuple[list[str], dict[str, str]]:
    """Takes out --config.KEY=VALUE, --config.KEY VALUE, --config.FLAG and --noconfig.FLAG."""
    rest, overrides = [], {}
    while argv:
        word = argv.pop(0)
        if word.startswith('--noconfig.'):
            overrides[word.removeprefix('--noconfig.')] = 'False'
        elif word.startswith('--config.'):
            key, equals, value = word.removeprefix('--config.').partition('=')
            if not equals:
                value = argv.pop(0) if argv and not argv[0].startswith('--') else 'True'
            overrides[key] = value
        else:
            rest.append(word)
    return rest, overrides


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        description='Graph networks on molecules. The command defaults to train.',
        epilog=f'{_OVERRIDES} A first run: --config=quickstart',
    )
    commands = parser.add_subparsers(dest='command', required=True, metavar='COMMAND')

    def command(name: str, summary: str, *options: dict[str, dict[str, Any]]) -> None:
        epilog = None if name in ('export', 'compare') else _OVERRIDES
        subparser = commands.add_parser(
            name, help=summary, description=summary, epilog=epilog, allow_abbrev=False
        )
        for group in options:
            for flag, settings in group.items():
                subparser.add_argument(flag, **settings)

    def path(flag: str, help: str, **settings: Any) -> dict[str, dict[str, Any]]:
        return {flag: {'type': lambda text: Path(text).expanduser(), 'help': help, **settings}}

    def switch(flag: str, help: str) -> dict[str, dict[str, Any]]:
        return {flag: {'action': 'store_true', 'help': help}}

    config = {'--config': {'required': True, 'help': 'a config file, or the name of a shipped one'}}
    new_run = path('--workdir', 'default: runs/<config name>-<hash of its settings>')
    saved_run = path('--workdir', "a run's folder", required=True)
    saved_runs = path('--workdir', 'one or more runs', required=True, nargs='+', action='extend')
    seeds = {'--seeds': {'type': _seeds, 'help': 'train once for each, as in --seeds=0,1,2'}}
    steps = {'--steps': {'type': _positive, 'default': 12, 'help': 'rounds of timing'}}
    hosts: dict[str, dict[str, Any]] = {
        **switch('--distributed', 'join the hosts of a TPU pod or Slurm job'),
        '--coordinator': {'metavar': 'HOST:PORT', 'help': 'or join hosts by hand, at this address'},
        '--num_processes': {'type': _positive, 'help': 'with --coordinator'},
        '--process_id': {'type': int, 'help': 'with --coordinator, from 0'},
    }
    command('train', 'Train a model, or resume its run.', config, new_run, seeds, hosts)
    command('sweep', "Train every setting of a config's sweep(add).", config, new_run, hosts)
    command('eval', "Score a run's best checkpoint.", saved_run, hosts)
    command(
        'predict',
        'Predict for every row of a table; several runs make an ensemble.',
        saved_runs,
        path('--input', 'a table with a column of SMILES', required=True),
        path('--output', 'the CSV file to write', required=True),
        switch('--embeddings', 'add embedding columns'),
    )
    command(
        'export',
        "Write a run's model as ONNX.",
        saved_run,
        path('--output', 'the ONNX file to write', required=True),
    )
    command(
        'compare',
        'Show the curves, scores and speed of runs side by side.',
        saved_runs,
        path(
            '--output', 'the picture to write (default: comparison.png)', default='comparison.png'
        ),
    )
    command(
        'benchmark',
        'Time the fused model against the reference.',
        config,
        path('--output', 'a JSON file for the figures'),
        path('--plot', 'a PNG file for a picture of the step times'),
        steps,
        switch('--breakdown', 'also time the fused model with stock operations for its kernels'),
        switch('--peer', 'also time PyTorch Geometric, which must be installed'),
    )
    return parser


def _seeds(text: str) -> list[int]:
    words = [word.strip() for word in text.split(',')]
    if not all(map(str.isdecimal, words)) or len(set(map(int, words))) < len(words):
        raise argparse.ArgumentTypeError(
            f'{text!r} is not a list of different seeds, such as 0,1,2'
        )
    return [*map(int, words)]


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f'{text!r} is not a whole number above 0')
    return int(text)
