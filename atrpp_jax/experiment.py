"""A whole experiment: its trials, and then its report."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from etils import epath
from ml_collections import ConfigDict

from atrpp_jax import storage
from atrpp_jax.analysis.references import measure_references
from atrpp_jax.errors import bad_value
from atrpp_jax.progress import say
from atrpp_jax.running.preparation import prepare_jax
from atrpp_jax.running.resolve.overrides import with_overrides
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.running.runner import run_trials
from atrpp_jax.running.tracking import OnMetrics
from atrpp_jax.storage import workdir as layout

if TYPE_CHECKING:
    from atrpp_jax.analysis.results import Results


def run(
    config: Mapping[str, Any] | ConfigDict,
    workdir: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    on_metrics: OnMetrics | None = None,
) -> Results:
    """Does what `atrpp run` does: trains, evaluates, computes signatures and writes the report.

    The same call again resumes. A trial that fails is named on stderr, and has the status `failed`
    in the results.

    Args:
      config: From `default_config`, or nested dictionaries with the fields that differ from it.
      workdir: The folder that everything is stored in.
      overrides: Values by dotted name, such as `{"train.steps": 500}`. They win over the sweep.
      on_metrics: Called as `on_metrics(trial, metrics)` for each new line of a learning curve.
        `trial` has a `name`, a `seed`, a `folder` and `settings`. `metrics` is the line, as a
        dictionary. If it raises, its traceback is shown once, and training goes on.

    Returns:
      Every trial in the workdir.
    """
    if on_metrics is not None and not callable(on_metrics):
        raise bad_value("on_metrics", on_metrics, "give a function of (trial, metrics)")
    trials = resolve(with_overrides(config, overrides or {}), prepare_jax)
    folder = storage.absolute(workdir)
    run_trials(trials, folder, on_metrics=on_metrics)
    return report_on(folder)


def report_on(workdir: epath.Path) -> Results:
    """Writes the workdir's report, and returns the results that it shows."""
    # These import pandas and matplotlib, which is slow.
    from atrpp_jax.analysis.report import write_report
    from atrpp_jax.analysis.results import Results, load

    def finished(results: Results) -> list[Any]:
        ended = [stored for stored in results if stored.status != "running"]
        return [(stored.folder, stored.status, stored.record["files"]) for stored in ended]

    if not layout.trial_folders(workdir):
        return Results([])
    # Another shard may end meanwhile, and this report must not overwrite a fuller one for good.
    reported, results = None, load(workdir)
    while len(results) and reported != finished(results):
        if measure_references(results, workdir):
            results = load(workdir)
        write_report(results, workdir)
        reported, results = finished(results), load(workdir)
    for warning in filter(None, (stored.runaway_loss for stored in results)):
        warnings.warn(warning, stacklevel=2)
    say(f"Wrote {workdir / layout.REPORT_FILE}")
    return results
