"""The layout and format version of what a run stores. docs/workdir.md describes each file."""

from __future__ import annotations

import json
from typing import Any

from etils import epath

from atrpp_jax import storage
from atrpp_jax.errors import InputError

FORMAT_VERSION = 1

TRIALS_FOLDER = "trials"
TRIAL_FILE = "trial.json"
REPORT_FILE = "report.html"
RESULTS_FILE = "results.csv"
METRICS_FILE = "metrics.jsonl"

# A workdir of its own, with the circuits that the trials' signatures are compared with.
REFERENCES_FOLDER = "references"
REFERENCES = ("pointer_jumping", "streaming_table")


def trial_folders(workdir: epath.Path) -> list[epath.Path]:
    trials = workdir / TRIALS_FOLDER
    if not trials.is_dir():
        return []
    return sorted(folder for folder in trials.iterdir() if (folder / TRIAL_FILE).exists())


def read_trial(folder: epath.Path) -> dict[str, Any]:
    path = folder / TRIAL_FILE
    record = storage.read_json(path)
    version = record.get("format_version") if isinstance(record, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path} has no format_version; restore it, or remove its folder")
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path} has format_version={version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade atrpp-jax"
        )
    return record


def write_trial(folder: epath.Path, record: dict[str, Any]) -> None:
    storage.write_json(folder / TRIAL_FILE, {**record, "format_version": FORMAT_VERSION})


def read_metrics(folder: epath.Path) -> list[dict[str, Any]]:
    path = folder / METRICS_FILE
    try:
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}); restore it, or remove it") from error


def copy_results(source: epath.Path, target: epath.Path) -> None:
    """All that analysis reads, and no checkpoint."""
    for within in ((), (REFERENCES_FOLDER,)):
        for folder in trial_folders(source.joinpath(*within)):
            for path in sorted(folder.iterdir(), key=lambda path: path.name == TRIAL_FILE):
                if path.suffix in (".json", ".jsonl", ".npz"):
                    copy = target.joinpath(*within, TRIALS_FOLDER, folder.name, path.name)
                    storage.write_bytes(copy, path.read_bytes())


class NewerFormatError(InputError):
    """A later release wrote this."""
