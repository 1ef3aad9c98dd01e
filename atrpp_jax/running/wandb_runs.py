"""One run in Weights & Biases for each trial. Several are open at once, as the trials are."""

from __future__ import annotations

import uuid
from typing import Any

from atrpp_jax import storage
from atrpp_jax.interventions.certificate.reading import Certificate
from atrpp_jax.interventions.diagnosis.reading import Diagnosis
from atrpp_jax.running.trial import TrialRun
from atrpp_jax.storage import workdir
from atrpp_jax.storage.workdir import Row
from atrpp_jax.training.solved import is_solved


class WandbRuns:
    """A trial's record keeps the id of its run, so that a resumed trial adds to the same one."""

    def __init__(self) -> None:
        self._open: dict[TrialRun, Any] = {}
        self._cannot_start = False  # Each try can take a minute, so there is only one.

    def log(self, run: TrialRun, settings: dict[str, Any], row: Row) -> None:
        """Adds a line of the learning curve."""
        if remote := self._run_of(run, settings):
            figures = {name: value for name, value in row.items() if name != "step"}
            remote.log(figures, step=row["step"], commit=True)

    def finish(self, run: TrialRun, settings: dict[str, Any]) -> None:
        """Puts the trial's results in the run's summary, and ends the run."""
        if remote := self._run_of(run, settings):
            remote.summary.update(_summary(run))
            self._open.pop(run).finish(exit_code=int(run.record["status"] != "complete"))

    def close(self) -> None:
        """Ends the runs of the trials that are unfinished."""
        while self._open:
            self._open.popitem()[1].finish(exit_code=1)

    def _run_of(self, run: TrialRun, settings: dict[str, Any]) -> Any:
        if run not in self._open and not self._cannot_start:
            self._cannot_start = True
            self._open[run] = _start(run, settings)
            self._cannot_start = False
        return self._open.get(run)


def _start(run: TrialRun, settings: dict[str, Any]) -> Any:
    import wandb  # An extra, and slow to import.

    if "wandb_id" not in run.record:
        run.update(wandb_id=uuid.uuid4().hex)
    config, folder = run.trial.wandb, run.folder.parent.parent
    mode: Any = config.mode or None
    return wandb.init(
        project=config.project,
        entity=config.entity or None,
        mode=mode,
        id=run.record["wandb_id"],
        resume="allow",
        reinit="create_new",
        name=run.folder.name,
        group=run.folder.name.rpartition("-seed")[0],  # The seeds of one variant.
        config={**settings, "seed": run.trial.seed},
        dir=None if storage.is_remote(folder) else str(folder),
        settings=wandb.Settings(console="off", silent=True),
    )


def _summary(run: TrialRun) -> dict[str, Any]:
    record = run.record
    summary = {"status": record["status"], **record["model"]}
    if name := record["files"].get("evaluation"):
        evaluation = workdir.read_analysis(run.folder, "evaluation", name, run.record)
        for row in evaluation["splits"]:
            for figure in ("accuracy", "log_loss", "floor"):
                summary[f"{row['split']}/{figure}"] = row[figure]
    if name := record["files"].get("signature"):
        components = workdir.read_analysis(run.folder, "signature", name, run.record)["components"]
        summary |= {f"sig/{component}": value for component, value in components.items()}
        summary["mechanism"] = record["mechanism"]
    if name := record["files"].get("certificate"):
        certificate = Certificate(
            workdir.read_analysis(run.folder, "certificate", name, run.record)
        )
        summary |= {f"sig/{name}": value for name, value in certificate.components.items()}
        if is_solved(evaluation):
            summary |= certificate.answers
    if name := record["files"].get("diagnosis"):
        diagnosis = Diagnosis(workdir.read_analysis(run.folder, "diagnosis", name, run.record))
        summary |= {f"failure/{failure.on}": failure.value for failure in diagnosis.failures}
    return summary
