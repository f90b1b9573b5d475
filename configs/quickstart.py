"""A small GraphConvNet on the demo set, which needs no network.

    python main.py --config=configs/quickstart.py

About two minutes on 2 CPU cores; docs/results.md has its score.
"""

from ml_collections import ConfigDict

from ogbg_molpcba import default_config


def get_config() -> ConfigDict:
    return default_config(
        dataset='demo',
        latent_size=128,
        message_passing_steps=4,
        batch_size=64,
        schedule='cosine',
        warmup_fraction=0.05,
        learning_rate=2e-3,
        num_train_steps=3_000,
        eval_every_steps=250,
        checkpoint_every_steps=500,
    )
