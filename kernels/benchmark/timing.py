"""Times several functions in one run, in turn, so that all meet the same conditions."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax


def interleaved(
    functions: Mapping[str, Callable[[], Any]], rounds: int, sample_seconds: float = 0.01
) -> dict[str, list[float]]:
    """Returns each function's seconds per call in each round, after a warm-up.

    A quick call is repeated for `sample_seconds`, or the wait for the device would be the time.
    """
    repeats = {}
    for name, function in functions.items():
        _seconds(function, 1)
        repeats[name] = min(math.ceil(sample_seconds / _seconds(function, 1)), 200)
    samples: dict[str, list[float]] = {name: [] for name in functions}
    for turn in range(rounds):
        for name in list(functions)[:: -1 if turn % 2 else 1]:
            # Untimed, or this sample would pay for the last function freeing its memory.
            _seconds(functions[name], 1)
            samples[name].append(_seconds(functions[name], repeats[name]))
    return samples


def _seconds(function: Callable[[], Any], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        result = function()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / repeats
