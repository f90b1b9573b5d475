"""The Flax example's sweep over its five Boolean options: 32 long runs, ending in a table.

python main.py sweep --config=configs/hparam_sweep.py
"""

import itertools
from collections.abc import Callable

from ml_collections import ConfigDict

from ogbg_molpcba import default_config

_OPTIONS = (
    'add_virtual_node',
    'add_undirected_edges',
    'add_self_loops',
    'layer_norm',
    'skip_connections',
)


def get_config() -> ConfigDict:
    return default_config(add_virtual_node=True, num_train_steps=500_000)


def sweep(add: Callable[..., None]) -> None:
    for values in itertools.product((True, False), repeat=len(_OPTIONS)):
        add(**dict(zip(_OPTIONS, values, strict=True)))
