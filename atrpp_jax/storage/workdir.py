"""The layout and format version of what a run stores. See docs/reference/workdir.md."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from etils import epath

from atrpp_jax import storage
from atrpp_jax.errors import InputError
from atrpp_jax.storage import DamageError, migrate

FORMAT_VERSION = 3

TRIALS_FOLDER = "trials"
TRIAL_FILE = "trial.json"
REPORT_FILE = "report.html"
RESULTS_FILE = "results.csv"
METRICS_FILE = "metrics.jsonl"
CHECKPOINTS_FOLDER = "checkpoints"

# A workdir of its own, with the circuits that the trials' signatures are compared with.
REFERENCES_FOLDER = "references"
# The page of a profile. Beside it is a workdir for each axis.
PROFILE_FILE = "frontier.html"

Row = dict[str, Any]

# What readers rely on, in every format.
_FIGURES = dict.fromkeys(
    ("split", "count", "errors", "accuracy", "log_loss", "calibrated_log_loss", "floor")
)
_MEASUREMENT = dict.fromkeys(
    ("split", "corruption", "hops", "site", "pairs", "possible_share", "dropped_share")
)
_SHAPES: dict[str, Any] = {
    "trial": {
        **dict.fromkeys(("format_version", "status", "error", "versions")),
        "config": {"task": {}, "model": {"name": None}, "train": {}},
        "files": {},
        "task": {
            **dict.fromkeys(("shifted_splits", "warnings")),
            **{name: {} for name in ("missing_splits", "corruptions", "facts")},
            "floors": {"test": None, "validation": None},
        },
        "model": dict.fromkeys(("parameters", "flops_per_token", "state_size")),
    },
    "evaluation": {
        "settings": {},
        "splits": [_FIGURES],
        "breakdown": [{**_FIGURES, "group": None, "value": None}],
    },
    "signature": {
        **dict.fromkeys(("settings", "protocol", "anchor_interval", "arrays")),
        "components": {},
        "measurements": [_MEASUREMENT],
    },
    "certificate": dict.fromkeys(("version", "mixers", "unseen_blocks", "scores")),
    "diagnosis": dict.fromkeys(("version", "failures", "tracks")),
    "metrics": [dict.fromkeys(("step", "hint_rate", "validation_accuracy", "validation_log_loss"))],
}


class NewerFormatError(InputError):
    """A later release wrote this."""


def trial_folders(workdir: epath.Path) -> list[epath.Path]:
    """Those that have a record, in the order of their names."""
    folders = storage.list_folder(workdir / TRIALS_FOLDER)
    return list(itertools.compress(folders, storage.for_each(is_trial, folders)))


def is_trial(folder: epath.Path) -> bool:
    """Whether the folder has a trial's record."""
    return storage.exists(folder / TRIAL_FILE)


def read_trial(folder: epath.Path) -> Row:
    """The record of a trial, of this format or an earlier one."""
    path = folder / TRIAL_FILE
    data = storage.read_bytes(path)
    # The version comes first, since a later format may have other checksums.
    stated = re.search(rb'"format_version"\s*:\s*(\d+)', data)
    if not stated:
        raise DamageError(path, "it has no format_version")
    if (version := int(stated[1])) > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path} has format_version={version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade atrpp-jax, or restore the file if it is damaged"
        )
    record = _checked(storage.parse_record(path, data, checked=version > 1), "trial", path)
    if version == FORMAT_VERSION:
        return record
    with _as_damage(path):
        return migrate.trial(record)


def write_trial(folder: epath.Path, record: Row) -> None:
    """Always in the present format."""
    storage.write_record(folder / TRIAL_FILE, {**record, "format_version": FORMAT_VERSION})


def ran_on_a_cpu(record: Row) -> bool:
    """Whether that is where the trial was trained."""
    return record["versions"]["devices"].endswith(" x cpu")


def read_analysis(folder: epath.Path, kind: str, name: str, trial: Row) -> Row:
    """An analysis of any kind, such as `evaluation`, of the trial with that record."""
    path = folder / name
    try:
        data = storage.read_bytes(path)
    except FileNotFoundError as error:
        raise DamageError(path, "it is missing", "restore it, or run again") from error
    analysis = storage.parse_record(path, data, checked=not trial.get("has_unchecked_files"))
    expected = trial.get("checksums", {}).get(name)
    if expected and storage.checksum_of_values(analysis) != expected:
        raise DamageError(path, f"it is not the one that {TRIAL_FILE} names, but another trial's")
    _checked(analysis, kind, path)
    if analysis.get("format_version") == FORMAT_VERSION:
        return analysis
    with _as_damage(path):
        return migrate.analysis(kind, analysis, path, trial)


def write_analysis(folder: epath.Path, name: str, analysis: Row) -> None:
    """Always in the present format."""
    storage.write_record(folder / name, {**analysis, "format_version": FORMAT_VERSION})


def analysis_checksum(folder: epath.Path, name: str) -> str:
    """For the `checksums` of its trial's record, which tie it to that trial."""
    return storage.checksum_of_values(storage.read_record(folder / name))


def read_arrays(folder: epath.Path, signature: Row, prefix: str = "") -> dict[str, np.ndarray]:
    """Those of a signature's arrays whose names start with `prefix`."""
    path = folder / signature["arrays"]
    arrays = storage.read_arrays(path, signature["arrays_checksum"], prefix)
    for row in signature["measurements"]:
        name = "{split}/{corruption}/{hops}/{site}/".format(**row)
        name += "patched_positions" if "by_role" in row else "patched"
        if name.startswith(prefix) and name not in arrays:
            raise DamageError(path, f"it lacks {name}")
    return arrays


def check_arrays(folder: epath.Path, signature: Row) -> None:
    """Raises a DamageError if a signature's arrays are damaged."""
    read_arrays(folder, signature, prefix="no array")


def read_metrics(folder: epath.Path, training: Mapping[str, Any] | None = None) -> list[Row]:
    """The learning curve. `training`, from the record of a trained model, says what to expect."""
    path = folder / METRICS_FILE
    # What follows the last line end is still being written, or was cut off by a kill.
    *lines, _ = storage.read_growing(path).split(b"\n")
    try:
        rows = _checked([storage.parse_json(line) for line in lines], "metrics", path)
    except json.JSONDecodeError as error:
        raise DamageError(path, f"it is not JSON Lines: {error}") from error
    except UnicodeDecodeError as error:
        raise DamageError(path, "it is not text") from error
    if training is None:
        return rows
    remedy = "restore it to see that learning curve"
    if training["metrics_checksum"] is None:
        if (rows[-1]["step"] if rows else 0) != training["steps"]:
            raise DamageError(path, f"it does not end at step {training['steps']}", remedy)
    elif metrics_checksum(rows) != training["metrics_checksum"]:
        raise DamageError(path, "it does not match its checksum" if rows else "no lines", remedy)
    return rows


def metrics_checksum(rows: Iterable[Row], so_far: int = 0) -> int:
    """A CRC-32, which can go on from that of the earlier rows."""
    for row in rows:
        so_far = zlib.crc32(json.dumps(row).encode(), so_far)
    return so_far


@contextlib.contextmanager
def _as_damage(path: epath.Path) -> Iterator[None]:
    """A migration fails only on contents that no release has written."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise DamageError(path, f"{type(error).__name__}: {error}"[:120]) from error


def _checked(value: Any, kind: str, path: epath.Path) -> Any:
    if problem := _misfit(value, _SHAPES[kind], kind):
        raise DamageError(path, problem)
    return value


def _misfit(value: Any, shape: Any, name: str) -> str:
    """How the value departs from the shape, in which None stands for anything."""
    if not isinstance(value, type(shape)):
        return f"its {name} is no {type(shape).__name__}"
    if isinstance(shape, list):
        return next(filter(None, (_misfit(item, shape[0], name) for item in value)), "")
    if not shape.keys() <= value.keys():
        return f"its {name} lacks {min(shape.keys() - value.keys())}"
    inner = (_misfit(value[key], part, key) for key, part in shape.items() if part is not None)
    return next(filter(None, inner), "")
