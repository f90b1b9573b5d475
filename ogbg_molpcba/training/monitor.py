"""Shows how training goes, and notices a request to stop."""

import contextlib
import logging
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax
import tqdm
from jax.experimental import multihost_utils
from tqdm.contrib.logging import logging_redirect_tqdm

from ogbg_molpcba.progress import progress_bar

_log = logging.getLogger(__name__)


class Monitor:
    """A progress bar on a terminal, a line per log step elsewhere; and the clock behind both."""

    def __init__(self, step: int, last_step: int, batch_size: int) -> None:
        self._last_step = last_step
        self._batch_size = batch_size
        self._lap_step, self._lap_start = step, time.perf_counter()
        self._bar = progress_bar(
            'Training',
            show=jax.process_index() == 0,
            initial=step,
            total=last_step,
            bar_format='{l_bar}{bar}| {n_fmt}/{total_fmt}, {remaining} left{postfix}',
        )

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        redirect: Any = contextlib.nullcontext if self._bar.disable else logging_redirect_tqdm
        with self._bar, redirect():
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Time spent in here does not count against the speed."""
        start = time.perf_counter()
        yield
        self._lap_start += time.perf_counter() - start

    def advance(self, step: int, loss: float | None) -> None:
        if loss is not None:
            self._bar.set_postfix_str(self._describe(loss, self._speed(step)), refresh=False)
        self._bar.update()

    def lap(self, step: int, loss: float | None) -> float:
        """Returns the molecules per second since the last lap."""
        speed = self._speed(step)
        self._lap_step, self._lap_start = step, time.perf_counter()
        if self._bar.disable:
            left = tqdm.tqdm.format_interval((self._last_step - step) * self._batch_size / speed)
            _log.info(
                'Step %d/%d: %s, %s left', step, self._last_step, self._describe(loss, speed), left
            )
        elif loss is not None:
            self._bar.set_postfix_str(self._describe(loss, speed))
        return speed

    def _speed(self, step: int) -> float:
        return (step - self._lap_step) * self._batch_size / (time.perf_counter() - self._lap_start)

    @staticmethod
    def _describe(loss: float | None, speed: float) -> str:
        return f'{"no labels" if loss is None else f"loss {loss:.4f}"}, {speed:,.0f} molecules/s'


class StopRequest:
    """Turns the first Ctrl-C or SIGTERM into a flag, so that the loop can save before it stops."""

    def __init__(self) -> None:
        self._signal = 0

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        def receive(number: int, _frame: object) -> None:
            self._signal = number
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C does not wait

        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
        before = {number: signal.signal(number, receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def received(self, is_log_step: bool) -> int:
        """The signal, or 0. Several processes must agree, and confer only at log steps."""
        if jax.process_count() == 1:
            return self._signal
        return int(multihost_utils.process_allgather(self._signal).max()) if is_log_step else 0
