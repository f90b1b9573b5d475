"""Shows the benchmark's figures as a table, and as a picture."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tabulate import tabulate

from ogbg_molpcba.benchmark.measure import Report
from ogbg_molpcba.files import atomically

_SIDES = {
    'fused': 'Fused',
    'without_kernels': 'Fused, with stock operations for the kernels',
    'reference': 'Reference',
    'pytorch_geometric': 'PyTorch Geometric',
}
_ROWS = {  # key: title, unit, whether more is better
    'step_seconds': ('Train step, median (ms)', 1e-3, False),
    'step_seconds_min': ('Train step, fastest (ms)', 1e-3, None),
    'step_seconds_max': ('Train step, slowest (ms)', 1e-3, None),
    'molecules_per_second': ('Training, molecules/s', 1, True),
    'device_busy': ('Device busy (%)', 0.01, None),
    'eval_molecules_per_second': ('Evaluation, molecules/s', 1, True),
    'temporary_bytes': ('Temporary memory, all devices (MB)', 1e6, False),
    'compile_seconds': ('Compiling one shape (s)', 1, None),
    'batching_molecules_per_second': ('Building batches on one core, molecules/s', 1, None),
    'node_padding': ('Node padding (%)', 0.01, None),
    'edge_padding': ('Edge padding (%)', 0.01, None),
    'num_devices': ('Devices', 1, None),
}


def as_text(report: Report) -> str:
    rows = []
    for key, (title, unit, more_is_better) in _ROWS.items():
        if key in report['fused']:
            fused, reference = report['fused'][key], report['reference'][key]
            ratio = (
                fused / max(reference, 1e-12) if more_is_better else reference / max(fused, 1e-12)
            )
            gain = '' if more_is_better is None else f'{ratio:.2f}x'
            rows.append([title, _number(fused / unit), _number(reference / unit), gain])
    floor, fused, reference = report['floor_seconds'], report['fused'], report['reference']
    lines = [
        tabulate(
            rows,
            ['', 'fused', 'reference', 'gain'],
            disable_numparse=True,
            colalign=['left', *['right'] * 3],
        ),
        '',
        *(
            f'{_SIDES[name]}: {_number(report[name]["step_seconds"] * 1e3)} ms a step.'
            for name in ('without_kernels', 'pytorch_geometric')
            if name in report
        ),
        f'Floor: {_number(floor * 1e3)} ms of matrix products at '
        f'{report["matrix_product_flops_per_second"] / 1e9:,.0f} GFLOP/s. The fused step takes '
        f'{fused["step_seconds"] / floor:.2f} times that; at the floor the gain would be '
        f'{reference["step_seconds"] / floor:.1f}x.',
        f'Largest relative difference: logits {report["logit_difference"]:.1e}, '
        f'gradients {report["gradient_difference"]:.1e}.',
    ]
    return '\n'.join(lines)


def plot(report: Report, path: Path) -> None:
    """A bar for each side's median step, with its range, and a line for the floor."""
    sides = {title: report[name] for name, title in _SIDES.items() if name in report}
    median, fastest, slowest = (
        np.array([side[f'step_seconds{end}'] for side in sides.values()]) * 1e3
        for end in ('', '_min', '_max')
    )
    figure = Figure(figsize=(8, 1.2 + 0.4 * len(sides)), layout='constrained')
    axes = figure.subplots()
    axes.barh(list(sides), median, xerr=[median - fastest, slowest - median])
    axes.axvline(report['floor_seconds'] * 1e3, color='black', linestyle=':', label='floor')
    axes.set(xlabel='Train step (ms)', title=f'{report["config"]["model"]} on {report["device"]}')
    axes.invert_yaxis()
    axes.legend(loc='upper right')
    with atomically(path) as scratch:
        figure.savefig(scratch, format='png')


def _number(value: float) -> str:
    return f'{value:,.0f}' if value >= 100 else f'{value:.3g}'
