"""The learning curve, as JSON Lines and as TensorBoard events."""

from __future__ import annotations

import json
import re
import tempfile
import time
from typing import Any

from etils import epath

from atrpp_jax import storage
from atrpp_jax.storage.workdir import METRICS_FILE, Row, metrics_checksum, read_metrics

_EVENTS_FOLDER = "tensorboard"


class MetricsLog:
    """Each row is stored as it comes, and the earlier ones are not written again."""

    def __init__(
        self,
        folder: epath.Path,
        step: int,
        expected: int | None = None,
        earlier: epath.Path | None = None,
    ) -> None:
        """Forgets the lines after `step`, which a resumed run is about to write again.

        Args:
          folder: The trial's.
          step: That of the checkpoint that training goes on from.
          expected: The checksum that the lines had when that checkpoint was saved.
          earlier: The folder with those lines, if this trial has just taken over from another.
        """
        path, source = folder / METRICS_FILE, earlier or folder
        self.rows = [row for row in read_metrics(source) if row["step"] <= step]
        self.checksum = metrics_checksum(self.rows)
        if expected not in (None, self.checksum) and storage.exists(source / METRICS_FILE):
            raise storage.DamageError(source / METRICS_FILE, "it does not match its checksum")
        self._lines = storage.GrowingFile(path, b"".join(map(_line, self.rows)))

        # A running TensorBoard stops reading a file that is replaced, so each start has its own.
        number = _next_file_number(folder / _EVENTS_FOLDER)
        unwritten = self.rows if earlier or number == 0 else []
        first_step = unwritten[0]["step"] if unwritten else step + 1
        self._events = storage.GrowingFile(
            folder / _EVENTS_FOLDER / f"events.out.tfevents.{number:06}.atrpp",
            _encoded([*_opening_events(first_step), *map(_event, unwritten)]),
        )

    def add(self, row: Row) -> None:
        """Appends one row to both files."""
        self.rows.append(row)
        self.checksum = metrics_checksum([json.loads(_line(row))], self.checksum)
        self._lines.append(_line(row))
        self._events.append(_encoded([_event(row)]))

    def finish(self) -> None:
        """On an object store, this joins the pieces of each file."""
        self._lines.join()
        self._events.join()


def _line(row: Row) -> bytes:
    return (storage.to_json(row) + "\n").encode()


def _next_file_number(folder: epath.Path) -> int:
    """TensorBoard reads a folder's files in the order of their names."""
    matches = (
        re.search(r"tfevents\.(\d+)\.atrpp", path.name) for path in storage.list_folder(folder)
    )
    return max((int(match[1]) + 1 for match in matches if match), default=0)


def _opening_events(first_step: int) -> list[Any]:
    """These tell TensorBoard to forget any points from that step on, which are about to recur."""
    from tensorboardX.proto.event_pb2 import Event, SessionLog

    start = SessionLog(status=SessionLog.START)
    return [
        Event(wall_time=time.time(), file_version="brain.Event:2"),
        Event(wall_time=time.time(), step=first_step, session_log=start),
    ]


def _event(row: Row) -> Any:
    from tensorboardX.proto.event_pb2 import Event

    event = Event(wall_time=time.time(), step=row["step"])
    for tag, value in row.items():
        if tag != "step" and value is not None:
            event.summary.value.add(tag=tag, simple_value=value)
    return event


def _encoded(events: list[Any]) -> bytes:
    from tensorboardX.record_writer import RecordWriter

    with tempfile.TemporaryDirectory() as folder:
        path = epath.Path(folder) / "events"
        writer = RecordWriter(str(path))
        for event in events:
            writer.write(event.SerializeToString())
        writer.close()
        return path.read_bytes()
