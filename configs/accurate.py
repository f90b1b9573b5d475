"""BondNet, sized for a CPU: the config to use on your own table.

    python main.py --config=configs/accurate.py --config.dataset=assays.csv

About three minutes on 2 cores for 20,000 molecules; docs/results.md has its scores.
"""

from ml_collections import ConfigDict

from ogbg_molpcba import default_config


def get_config() -> ConfigDict:
    return default_config(
        model='BondNet',
        add_self_loops=False,
        latent_size=128,
        message_passing_steps=4,
        num_mlp_layers=1,
        head_size=1024,
        head_dropout_rate=0.5,
        optimizer='adamw',
        learning_rate=3e-3,
        weight_decay=0.05,
        clip_norm=1.0,
        schedule='cosine',
        warmup_fraction=0.1,
        batch_size=128,
        num_train_steps=3_200,
        eval_every_steps=200,
        checkpoint_every_steps=1_000,
    )
