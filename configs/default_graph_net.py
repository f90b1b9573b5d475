"""GraphNet on ogbg-molpcba, with the Flax example's settings.

python main.py --config=configs/default_graph_net.py
"""

from ml_collections import ConfigDict

from ogbg_molpcba import default_config


def get_config() -> ConfigDict:
    return default_config(
        model='GraphNet', add_virtual_node=True, num_mlp_layers=1, eval_every_steps=10_000
    )
