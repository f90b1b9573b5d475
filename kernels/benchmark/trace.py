"""Reads what an accelerator did, and when, from the JAX profiler."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax


class Span(NamedTuple):
    """One kernel or copy, in seconds."""

    name: str
    start: float
    end: float


def device_spans(function: Callable[[], Any]) -> list[Span]:
    """What the first GPU runs during one call, in order. Empty on other devices."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0  # they would slow the host
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            jax.block_until_ready(function())
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob('*.xplane.pb'))))
    plane = profile.find_plane_with_name('/device:GPU:0')
    streams = [line for line in plane.lines if line.name.startswith('Stream')] if plane else []
    spans = [Span(x.name, x.start_ns / 1e9, x.end_ns / 1e9) for s in streams for x in s.events]
    return sorted(spans, key=lambda span: span.start)


def busy_seconds(spans: list[Span]) -> float:
    """The time in which at least one of the spans runs."""
    total, reached = 0.0, 0.0
    for span in spans:
        total += max(span.end - max(span.start, reached), 0)
        reached = max(reached, span.end)
    return total
