"""The learning curve, as JSON Lines and as TensorBoard events."""

from __future__ import annotations

import tempfile
from typing import Any

from etils import epath

from atrpp_jax import storage
from atrpp_jax.workdir import METRICS_FILE, read_metrics

Row = dict[str, Any]

_EVENTS_FILE = "tensorboard/events.out.tfevents.0.atrpp"


class MetricsLog:
    """Both files are replaced whole, so they are never torn and need no append."""

    def __init__(self, folder: epath.Path, step: int) -> None:
        """Forgets the lines after `step`, which a resumed run is about to write again."""
        self._folder = folder
        self.rows = [row for row in read_metrics(folder) if row["step"] <= step]
        self._lines = [storage.to_json(row) + "\n" for row in self.rows]
        self._events = _events(self.rows)

    def add(self, row: Row) -> None:
        self.rows.append(row)
        self._lines.append(storage.to_json(row) + "\n")
        self._events += _events([row])
        storage.write_text(self._folder / METRICS_FILE, "".join(self._lines))
        storage.write_bytes(self._folder / _EVENTS_FILE, self._events)


def _events(rows: list[Row]) -> bytes:
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import RecordWriter

    with tempfile.TemporaryDirectory() as folder:
        path = epath.Path(folder) / "events"
        writer = RecordWriter(str(path))
        for row in rows:
            event = Event(step=row["step"])
            for tag, value in row.items():
                if tag != "step" and value is not None:
                    event.summary.value.add(tag=tag, simple_value=value)
            writer.write(event.SerializeToString())
        writer.close()
        return path.read_bytes()
