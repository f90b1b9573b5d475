"""Most of the tests' time is compilation, which LLVM's optimiser doubles on a CPU."""

import contextlib
import os
from unittest import mock

import jax

_FLAG = 'jax_disable_most_optimizations'


@contextlib.contextmanager
def optimiser(on):
    """Holds in subprocesses too. An accelerator's programs are always optimised."""
    before, off = jax.config.values[_FLAG], not on and jax.default_backend() == 'cpu'
    jax.config.update(_FLAG, off)
    try:
        with mock.patch.dict(os.environ, {_FLAG.upper(): str(off)}):
            yield
    finally:
        jax.config.update(_FLAG, before)
