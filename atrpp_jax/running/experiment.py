"""A whole experiment: its trials, and then its report."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from atrpp_jax import storage
from atrpp_jax import workdir as layout
from atrpp_jax.config import with_overrides
from atrpp_jax.resolution import resolve
from atrpp_jax.running.progress import say
from atrpp_jax.running.runner import prepare_jax, run_trials


def run(
    config: Mapping[str, Any] | ConfigDict,
    workdir: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
) -> Any:
    """Does what `python -m experiments.run` does, and returns the workdir's `Results`.

    A trial that fails is named on stderr, and has the status `failed` in the results.
    """
    from atrpp_jax.analysis.results import load

    trials, folder = resolve(with_overrides(config, overrides or {})), storage.absolute(workdir)
    prepare_jax(trials)
    run_trials(trials, folder)
    report_on(folder)
    return load(folder)


def report_on(workdir: epath.Path) -> str:
    """Writes the report, and gives the short table."""
    # These import pandas and matplotlib, which is slow.
    from atrpp_jax.analysis.loading import load_trials
    from atrpp_jax.analysis.report import write_report
    from atrpp_jax.analysis.tables import summary_text

    def finished(trials: Any) -> list[Any]:
        return [(each.folder, each.record["files"]) for each in trials if each.evaluation]

    if not layout.trial_folders(workdir):
        return ""
    # Another shard may end meanwhile, and this report must not overwrite a fuller one for good.
    reported, stored = None, load_trials([workdir])
    while reported != finished(stored):
        write_report(stored, workdir)
        reported, stored = finished(stored), load_trials([workdir])
    say(f"Wrote {workdir / layout.REPORT_FILE}")
    return summary_text(stored)
