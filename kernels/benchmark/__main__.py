"""Prints each operation's error against float64, and its speed against stock Flax."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax

from kernels.benchmark import measure
from kernels.benchmark.cases import CASES, Case
from kernels.benchmark.measure import Row

_SHAPES = [(6_656, 256), (33_280, 256)]  # the nodes, and the edges, of a batch of 256 molecules
_BANDWIDTH_SHAPE = (262_144, 256)  # for LayerNorm on an accelerator: far larger than its caches
_INTERPRETED_SHAPE = (9, 256)
_HEADER = (
    f'  {"":11}{"forward":>10}{"":8}{"+backward":>10}{"":8}{"saved":>10}{"of copy":>9}'
    '  error against float64 (unfused)'
)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_args(argv)
    if arguments.rounds < 1:
        sys.exit('Error: --rounds must be at least 1.')
    if arguments.output and not arguments.output.parent.is_dir():
        sys.exit(f'Error: there is no folder {arguments.output.parent} for --output.')
    device = jax.devices()[0].device_kind
    print(f'{device}, jax {jax.__version__}. Times are medians; ratios are to stock Flax.')
    rows: list[Row] = []
    for case in CASES:
        if not arguments.operations or str(case) in arguments.operations:
            rows += _measure(case, arguments)
    if arguments.output:
        report = {'device': device, 'jax': jax.__version__, 'results': rows}
        arguments.output.write_text(json.dumps(report, indent=2) + '\n')
    if wrong := [row for row in rows if not row.get('correct', True)]:
        names = sorted({f'{row["operation"]} on {row["implementation"]}' for row in wrong})
        sys.exit(f'Wrong results: {", ".join(names)}')


def _measure(case: Case, arguments: argparse.Namespace) -> Iterator[Row]:
    on_cpu = jax.default_backend() == 'cpu'
    shapes = arguments.shapes or _SHAPES + ([] if on_cpu or case.activation else [_BANDWIDTH_SHAPE])
    for dtype in arguments.dtypes:
        for shape in [*shapes, *[None] * (on_cpu and arguments.interpret)]:
            if shape is None:
                shape, rows = (
                    _INTERPRETED_SHAPE,
                    measure.interpreted(case, _INTERPRETED_SHAPE, dtype),
                )
            else:
                rows = measure.on_device(case, shape, dtype, arguments.rounds)
            print(f'\n{case}, {shape[0]} x {shape[1]}, {dtype}\n{_HEADER}')
            for row in rows:
                print(_format(row), flush=True)
                yield {'operation': str(case), 'shape': shape, 'dtype': dtype, **row}


def _format(row: Row) -> str:
    line = f'  {row["implementation"]:11}'
    if row['ran'] == 'interpreted':
        line += f'{"interpreted, so not timed":>55}'
    else:
        for part in ('forward', 'forward_backward'):
            line += f'{row[f"{part}_seconds"] * 1e3:7.3f} ms{row[f"{part}_speedup"]:7.2f}x'
        line += f'{row["saved_bytes"] / 1e6:7.1f} MB{row["share_of_copy_bandwidth"]:9.0%}'
    for name, error in row.get('errors', {}).items():
        line += f'  {name} {error:.0e} ({row["unfused_errors"][name]:.0e})'
    return line + ('' if row.get('correct', True) else '  WRONG')


def _shape(text: str) -> tuple[int, int]:
    rows, width = map(int, text.split('x'))
    if min(rows, width) < 1:
        raise ValueError
    return rows, width


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog='python -m kernels.benchmark', description=__doc__)
    names = [*map(str, CASES)]
    parser.add_argument('--output', type=Path, help='a JSON file for the figures')
    parser.add_argument(
        '--operations', nargs='+', choices=names, metavar='NAME', help=', '.join(names)
    )
    parser.add_argument('--shapes', nargs='+', type=_shape, metavar='ROWSxWIDTH')
    parser.add_argument(
        '--dtypes',
        nargs='+',
        choices=['float32', 'bfloat16', 'float16'],
        default=['float32', 'bfloat16'],
    )
    parser.add_argument('--rounds', type=int, default=7, help='timings of each function')
    parser.add_argument(
        '--interpret',
        action=argparse.BooleanOptionalAction,
        default=True,
        help='on a CPU, also check the Pallas kernels in the interpreter',
    )
    return parser


if __name__ == '__main__':
    main()
