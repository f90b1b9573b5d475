"""Which molecules each training step takes, and how batches are made ahead of the device."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

_Item = TypeVar('_Item')
_Result = TypeVar('_Result')
_LOOK_AHEAD = 4


class Shuffle:
    """An endless run of full shuffles. A step's molecules depend on the seed and the step alone."""

    def __init__(self, indices: np.ndarray, batch_size: int, seed: int) -> None:
        self._size = len(indices)
        self._batch_size = batch_size
        self._epoch = functools.lru_cache(2)(
            lambda epoch: np.random.default_rng([seed, epoch]).permutation(indices)
        )

    def at(self, step: int) -> np.ndarray:
        """Steps count from 1."""
        start, stop = (step - 1) * self._batch_size, step * self._batch_size
        epochs = range(start // self._size, (stop - 1) // self._size + 1)
        return np.concatenate(
            [self._epoch(e)[max(start - e * self._size, 0) : stop - e * self._size] for e in epochs]
        )


def ahead(make: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """Like `map`, with a thread working a few items ahead."""
    with ThreadPoolExecutor(1) as pool:
        pending: collections.deque[Future[_Result]] = collections.deque()
        for item in items:
            pending.append(pool.submit(make, item))
            if len(pending) > _LOOK_AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
