"""`metrics.jsonl`, and the same figures as TensorBoard events."""

import contextlib
import json
from pathlib import Path
from typing import Any

from ogbg_molpcba.files import atomically

Record = dict[str, Any]


def read_records(folder: Path) -> list[Record]:
    path = folder / 'metrics.jsonl'
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError):  # a kill or a full disk may have spoilt a line
            records.append(json.loads(line))
    return records


class MetricLog:
    """Opens the logs as they stood at `step`, so that a resumed run repeats no step in them."""

    def __init__(self, folder: Path, step: int) -> None:
        from tensorboardX import SummaryWriter

        self._path = folder / 'metrics.jsonl'
        records = [record for record in read_records(folder) if record['step'] <= step]
        with atomically(self._path) as scratch:
            scratch.write_text(''.join(map(_line, records)), encoding='utf-8')
        for events in folder.glob('events.out.tfevents.*'):
            events.unlink()
        self._events = SummaryWriter(str(folder))
        for record in records:
            self._add_events(record)

    def write(self, record: Record) -> None:
        with self._path.open('a', encoding='utf-8') as file:
            file.write(_line(record))
        self._add_events(record)
        self._events.flush()

    def close(self) -> None:
        self._events.close()

    def _add_events(self, record: Record) -> None:
        for name, value in record.items():
            if name != 'step' and value is not None:
                self._events.add_scalar(name, value, record['step'])


def _line(record: Record) -> str:
    return json.dumps(record, allow_nan=False) + '\n'
