"""What each command of the command line does with its arguments."""

import contextlib
import logging
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from ogbg_molpcba import config as configuration
from ogbg_molpcba import devices
from ogbg_molpcba.data.sources import canonical_name, data_dir
from ogbg_molpcba.errors import UserError
from ogbg_molpcba.files import write_json
from ogbg_molpcba.storage.run import Run


def run(arguments: Namespace) -> Any:
    """Returns what the command prints."""
    arguments.overrides = configuration.parse_overrides(arguments.overrides)
    command = {
        'train': _train,
        'sweep': _sweep,
        'eval': _eval,
        'predict': _predict,
        'export': _export,
        'compare': _compare,
        'benchmark': _benchmark,
    }[arguments.command]
    with _stdout_to_stderr():
        output = command(arguments)
    return output if jax.process_index() == 0 else None


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keeps standard output for the result: TFDS and Gloo, in C++, print their chatter there."""
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)


def _train(arguments: Namespace) -> str | None:
    from ogbg_molpcba.training import job, series

    config, _ = _new_config(arguments)
    _set_up(config, arguments)
    if arguments.seeds:
        return series.train_seeds(config, _workdir(arguments, config, '-seeds'), arguments.seeds)
    job.train(config, _workdir(arguments, config))
    return None


def _sweep(arguments: Namespace) -> str:
    from ogbg_molpcba.training import series

    config, names = _new_config(arguments)
    if 'sweep' not in names:
        raise UserError(f'The config {arguments.config} has no sweep(add), as hparam_sweep has.')
    _set_up(config, arguments)
    return series.run_sweep(config, _workdir(arguments, config, '-sweep'), names['sweep'])


def _eval(arguments: Namespace) -> dict[str, Any]:
    from ogbg_molpcba.evaluation import evaluate

    saved = Run.open(arguments.workdir)
    _set_up(saved.with_overrides(arguments.overrides, also=configuration.DATA_KEYS), arguments)
    return evaluate(saved, arguments.overrides)


def _predict(arguments: Namespace) -> None:
    from ogbg_molpcba.predict import predict_file
    from ogbg_molpcba.predictor import load

    smiles_column = arguments.overrides.pop('smiles_column', '')
    workdirs = _workdirs(arguments)
    config = Run.open(workdirs[0]).with_overrides(arguments.overrides)
    _set_up(config, arguments)
    devices.announce(config)
    predict_file(
        load(workdirs, **arguments.overrides),
        arguments.input,
        arguments.output,
        smiles_column=smiles_column,
        embeddings=arguments.embeddings,
    )


def _export(arguments: Namespace) -> None:
    try:
        from ogbg_molpcba.export.onnx_model import export
    except ModuleNotFoundError as error:
        raise UserError(
            f"export needs {error.name}: run pip install '.[onnx]' in a clone."
        ) from error
    export(Run.open(arguments.workdir), arguments.output)


def _compare(arguments: Namespace) -> str:
    from ogbg_molpcba.storage.reports import compare

    table = compare([Run.open(folder).folder for folder in _workdirs(arguments)], arguments.output)
    return f'{table}\n\nCurves: {arguments.output}'


def _benchmark(arguments: Namespace) -> str:
    from ogbg_molpcba.benchmark import measure, report

    config, _ = _new_config(arguments)
    # Without the compilation cache, which would hide the compile times.
    devices.set_up(fused=True, cache_dir=None)
    figures = measure.measure(config, arguments.steps, arguments.breakdown, arguments.peer)
    if arguments.output:
        write_json(arguments.output, figures)
    if arguments.plot:
        report.plot(figures, arguments.plot)
    if figures['disagreement']:
        raise UserError(f'The sides differ ({figures["disagreement"]}).\n{report.as_text(figures)}')
    return report.as_text(figures)


def _new_config(arguments: Namespace) -> tuple[ConfigDict, dict[str, Any]]:
    config, names = configuration.read_config_file(arguments.config)
    config = configuration.changed(config, **arguments.overrides)
    config.dataset = canonical_name(config.dataset)
    return config, names


def _workdir(arguments: Namespace, config: ConfigDict, suffix: str = '') -> Path:
    name = f'{Path(arguments.config).stem}-{configuration.settings_hash(config)}{suffix}'
    return arguments.workdir or Path('runs') / name


def _workdirs(arguments: Namespace) -> list[Path]:
    """The runs named: also as a list with commas, or as the folder that --seeds made."""
    folders = []
    for path in arguments.workdir:
        for folder in [path] if path.exists() else map(Path, str(path).split(',')):
            folders += sorted(folder.glob('seed-*')) or [folder]
    return folders


def _set_up(config: ConfigDict, arguments: Namespace) -> None:
    devices.set_up(config.fused, data_dir(config) / 'compiled')
    by_hand = [
        getattr(arguments, key, None) for key in ('coordinator', 'num_processes', 'process_id')
    ]
    if by_hand != [None] * 3:
        if None in by_hand:
            raise UserError('--coordinator, --num_processes and --process_id go together.')
    elif not getattr(arguments, 'distributed', False):
        return
    devices.join_hosts(*by_hand)
    if jax.process_index():
        logging.getLogger('ogbg_molpcba').setLevel(logging.ERROR)
