"""Ten steps on the demo set, to see that everything runs. It takes seconds and learns nothing.

python main.py --config=configs/test.py
"""

from ml_collections import ConfigDict

from ogbg_molpcba import default_config


def get_config() -> ConfigDict:
    return default_config(
        dataset='demo',
        batch_size=32,
        num_train_steps=10,
        log_every_steps=5,
        eval_every_steps=5,
        checkpoint_every_steps=5,
        add_virtual_node=True,
        num_mlp_layers=1,
        skip_connections=False,
        layer_norm=False,
    )
