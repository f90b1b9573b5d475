"""Divides molecules 80 / 10 / 10 among training, validation and test."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from ogbg_molpcba.data.molecules import SPLITS


def scaffold_split(scaffolds: Sequence[Hashable]) -> dict[str, np.ndarray]:
    """OGB's split: large groups first, so that the rarest scaffolds are the ones held out."""
    groups = defaultdict(list)
    for index, scaffold in enumerate(scaffolds):
        groups[scaffold].append(index)
    train: list[int] = []
    validation: list[int] = []
    test: list[int] = []
    for group in sorted(groups.values(), key=lambda group: (len(group), group[0]), reverse=True):
        if len(train) + len(group) <= 0.8 * len(scaffolds):
            train += group
        elif len(train) + len(validation) + len(group) <= 0.9 * len(scaffolds):
            validation += group
        else:
            test += group
    return _named([train, validation, test])


def random_split(size: int, seed: int) -> dict[str, np.ndarray]:
    order = np.random.default_rng(seed).permutation(size)
    return _named(np.split(order, [int(0.8 * size), int(0.9 * size)]))


def _named(parts: Sequence[Sequence[int] | np.ndarray]) -> dict[str, np.ndarray]:
    return {
        name: np.sort(np.array(part, np.int64)) for name, part in zip(SPLITS, parts, strict=True)
    }
