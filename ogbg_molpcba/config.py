"""The configuration keys: their defaults, where values come from, and which are valid."""

import hashlib
import json
import math
import runpy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

import kernels
from ogbg_molpcba.errors import UserError, suggestion

# docs/configuration.md says what each key means.
DEFAULTS: dict[str, Any] = {
    # Data.
    'dataset': 'ogbg_molpcba',
    'data_dir': '',
    'split': 'auto',
    'split_seed': 0,
    'smiles_column': '',
    'label_columns': '',
    'split_column': '',
    'task_type': 'auto',
    'decimal_mark': 'auto',
    'skip_invalid': False,
    # Graphs.
    'add_virtual_node': False,
    'add_undirected_edges': True,
    'add_self_loops': True,
    # Model.
    'model': 'GraphConvNet',
    'message_passing_steps': 5,
    'latent_size': 256,
    'num_mlp_layers': 2,
    'num_classes': 128,
    'activation': 'relu',
    'dropout_rate': 0.1,
    'skip_connections': True,
    'layer_norm': True,
    'use_edge_model': True,
    'head_size': 512,
    'head_dropout_rate': 0.2,
    # Training.
    'seed': 0,
    'optimizer': 'adam',
    'learning_rate': 1e-3,
    'momentum': 0.9,
    'weight_decay': 0.0,
    'clip_norm': 0.0,
    'schedule': 'constant',
    'warmup_fraction': 0.0,
    'batch_size': 256,
    'num_train_steps': 100_000,
    'num_epochs': 0,
    'patience': 0,
    'best_metric': 'auto',
    'init_from': '',
    'log_every_steps': 100,
    'eval_every_steps': 1_000,
    'checkpoint_every_steps': 10_000,
    # How it is computed.
    'fused': True,
    'implementation': 'auto',
    'dtype': 'float32',
    'matmul_precision': 'default',
    'self_check': True,
    'profile': False,
}

TABLE_KEYS = (
    'smiles_column',
    'label_columns',
    'split_column',
    'task_type',
    'decimal_mark',
    'skip_invalid',
)
DATA_KEYS = ('dataset', 'split', 'split_seed', *TABLE_KEYS)
# These change how a model is computed or where things lie, and never which model it is.
EXECUTION_KEYS = (
    'fused',
    'implementation',
    'matmul_precision',
    'self_check',
    'profile',
    'data_dir',
)

_CHOICES = {
    'split': ('auto', 'given', 'scaffold', 'random', 'test'),
    'task_type': ('auto', 'classification', 'regression'),
    'decimal_mark': ('auto', '.', ','),
    'model': ('GraphConvNet', 'GraphNet', 'BondNet'),
    'activation': kernels.ACTIVATIONS,
    'optimizer': ('adam', 'adamw', 'sgd'),
    'schedule': ('constant', 'cosine'),
    'best_metric': ('auto', 'mean_average_precision', 'roc_auc', 'rmse', 'loss'),
    'implementation': kernels.IMPLEMENTATIONS,
    'dtype': ('float32', 'bfloat16'),
    'matmul_precision': ('default', 'highest'),
}
_Range = tuple[str, Callable[[float], bool]]
_POSITIVE: _Range = ('above 0', lambda x: x > 0)
_NOT_NEGATIVE: _Range = ('at least 0', lambda x: x >= 0)
_FRACTION: _Range = ('at least 0 and below 1', lambda x: 0 <= x < 1)
_SEED: _Range = (f'from 0 to {2**32 - 1}', lambda x: 0 <= x < 2**32)
_RANGES = {  # every other number must be positive
    'seed': _SEED,
    'split_seed': _SEED,
    'dropout_rate': _FRACTION,
    'head_dropout_rate': _FRACTION,
    'momentum': _FRACTION,
    'warmup_fraction': _FRACTION,
    'weight_decay': _NOT_NEGATIVE,
    'clip_norm': _NOT_NEGATIVE,
    'num_epochs': _NOT_NEGATIVE,
    'patience': _NOT_NEGATIVE,
    'message_passing_steps': _NOT_NEGATIVE,
}
_TYPE_NAMES = {bool: 'True or False', int: 'a whole number', float: 'a number', str: 'text'}


def default_config(**changes: Any) -> ConfigDict:
    """Returns the defaults with these changes."""
    return complete(changes)


def complete(values: Mapping[str, Any] | ConfigDict) -> ConfigDict:
    """Checks the values, and gives every missing key its default."""
    config = ConfigDict(DEFAULTS | {key: _checked(key, value) for key, value in values.items()})
    if config.weight_decay and config.optimizer != 'adamw':
        raise UserError(f"config.weight_decay needs optimizer 'adamw', not {config.optimizer!r}.")
    return config


def changed(config: ConfigDict, **changes: Any) -> ConfigDict:
    return complete(config.to_dict() | changes)


def needs_walks(config: ConfigDict) -> bool:
    return config.model == 'BondNet'


def parse_overrides(overrides: Mapping[str, str]) -> dict[str, Any]:
    """Reads values as typed on the command line."""
    return {key: _checked(key, _parse(key, text)) for key, text in overrides.items()}


def read_config_file(name: str) -> tuple[ConfigDict, dict[str, Any]]:
    """Runs a config file, given by path or by shipped name; returns its config and globals."""
    path = _find_config_file(name)
    try:
        names = runpy.run_path(str(path))
        if 'get_config' not in names:
            raise UserError('it defines no get_config().')
        return complete(names['get_config']()), names
    except Exception as error:
        kind = '' if isinstance(error, UserError) else f'{type(error).__name__}: '
        raise UserError(f'Cannot load the config {path}: {kind}{error}') from error


def settings_hash(config: ConfigDict) -> str:
    """Covers only what differs from the defaults, so that a new key renames no run."""
    return short_hash({key: value for key, value in config.items() if value != DEFAULTS[key]})


def short_hash(settings: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]


def _find_config_file(name: str) -> Path:
    package = Path(__file__).parent
    # A wheel carries the configs inside the package; a checkout has them beside it.
    folder = package / 'configs' if (package / 'configs').is_dir() else package.parent / 'configs'
    shipped = {path.stem: path for path in sorted(folder.glob('*.py'))}
    if Path(name).is_file():
        return Path(name)
    if name not in shipped:
        raise UserError(
            f'There is no config file {name}. The shipped configs are: {", ".join(shipped)}.'
        )
    return shipped[name]


def _type_of(key: str) -> type:
    if key not in DEFAULTS:
        raise UserError(f'Unknown config key {key!r}.{suggestion(key, DEFAULTS)}')
    return type(DEFAULTS[key])


def _parse(key: str, text: str) -> Any:
    """Returns the text itself where it does not parse, for `_checked` to report."""
    kind = _type_of(key)
    if kind is bool:
        return {'true': True, '1': True, 'false': False, '0': False}.get(text.lower(), text)
    try:
        return kind(text)
    except ValueError:
        return text


def _checked(key: str, value: Any) -> Any:
    kind = _type_of(key)
    if kind is float and type(value) is int:
        value = float(value)
    elif kind is str and isinstance(value, Path):
        value = str(value)
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise UserError(f'config.{key} must be {_TYPE_NAMES[kind]}, not {value!r}.')
    if key in _CHOICES and value not in _CHOICES[key]:
        choices = ', '.join(map(repr, _CHOICES[key]))
        raise UserError(f'config.{key} must be one of {choices}, not {value!r}.')
    if isinstance(value, int | float) and kind is not bool:
        description, holds = _RANGES.get(key, _POSITIVE)
        if not (math.isfinite(value) and holds(value)):
            raise UserError(f'config.{key} must be {description}, not {value!r}.')
    return value
