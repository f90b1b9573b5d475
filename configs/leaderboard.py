"""BondNet, sized for all of ogbg-molpcba on one accelerator.

    python main.py --config=configs/leaderboard.py --seeds=0,1,2

It aims at a test AP above 0.30. That is an aim, not a result: nobody has run it there yet.
"""

from ml_collections import ConfigDict

from ogbg_molpcba import default_config


def get_config() -> ConfigDict:
    return default_config(
        model='BondNet',
        add_self_loops=False,
        latent_size=384,
        message_passing_steps=10,
        num_mlp_layers=2,
        head_size=1024,
        dropout_rate=0.2,
        optimizer='adamw',
        learning_rate=1e-3,
        weight_decay=0.05,
        clip_norm=1.0,
        schedule='cosine',
        warmup_fraction=0.05,
        batch_size=512,
        num_epochs=100,
    )
