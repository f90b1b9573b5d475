"""GraphConvNet on ogbg-molpcba, with the Flax example's settings.

    python main.py --config=configs/default.py

The Flax example reports a test AP of 0.244 for these settings, after 3 h 20 min on a V100.
"""

from ml_collections import ConfigDict

from ogbg_molpcba import default_config


def get_config() -> ConfigDict:
    return default_config()
