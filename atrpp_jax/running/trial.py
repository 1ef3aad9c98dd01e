"""One trial's folder: its record, and its evaluation, signature, certificate and diagnosis."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from etils import epath

from atrpp_jax import storage
from atrpp_jax.errors import bad_value
from atrpp_jax.interventions.diagnosis.measuring import Training
from atrpp_jax.interventions.sites import expand_sites
from atrpp_jax.interventions.verdict import stored_verdict
from atrpp_jax.models import costs
from atrpp_jax.models.backbone import Params
from atrpp_jax.running import analyses, analysis_files, training_data
from atrpp_jax.running.analyses import Analyses
from atrpp_jax.running.description import describe_model, describe_task, versions
from atrpp_jax.running.origins import continued_folder
from atrpp_jax.running.resolve.trials import Trial, stored_trial, trial_values
from atrpp_jax.running.stored_loss import give_stored_loss
from atrpp_jax.storage import DamageError, workdir
from atrpp_jax.tasks.registry import aids_of, make_task
from atrpp_jax.training.checkpoints import Checkpoints
from atrpp_jax.training.trainer import Job, Trained


class TrialRun:
    """Analyses are stored under a hash of their settings, so new settings never retrain."""

    def __init__(self, trial: Trial, folder: epath.Path, cautions: Sequence[str] = ()) -> None:
        self.trial, self.folder, self._cautions = trial, folder, cautions
        self.task, self.model, self._params = trial.assembly
        self.record = workdir.read_trial(folder) if workdir.is_trial(folder) else {}
        self._announced: set[str] = set()  # Files that the user has been warned of.

    @classmethod
    def open(cls, folder: epath.Path) -> TrialRun:
        """The trial that is stored there. A user's mixers and task must be registered."""
        return cls(stored_trial(folder, workdir.read_trial(folder)), folder)

    @property
    def title(self) -> str:
        """Its name in progress bars."""
        return f"{self.trial.name} seed {self.trial.seed}"

    @property
    def needs_training(self) -> bool:
        """Whether its final weights have yet to be made."""
        return not self.trial.is_circuit and "training" not in self.record

    @property
    def needs_signature(self) -> bool:
        """Whether it has its weights, and the signature of the present settings is not stored."""
        is_wanted = bool(self._files["signature"]) and not self.needs_training
        return is_wanted and not self._read("signature")

    @property
    def is_complete(self) -> bool:
        """Whether all that the present settings ask for is stored, and whole."""
        return (
            self.record.get("status") == "complete"
            and self.record["files"] == self._files
            and self.record["config"]["label"] == self.trial.label
            and not self._restated_sizes
            and all(self._read(kind) for kind, name in self._files.items() if name)
        )

    @property
    def params(self) -> Params:
        """The weights at the end of training."""
        if self._params is None:
            self._params = self.params_at(self.record["training"]["steps"])
        return self._params

    def weights_give_stored_loss(self) -> bool | None:
        """Whether a checkpoint still gives its line of the learning curve. None: no way to tell."""
        checkpoints = Checkpoints(self.folder)
        for step in reversed(checkpoints.steps):
            try:
                params = checkpoints.params(step, costs.parameter_shapes(self.model))
            except DamageError:
                continue
            if (answer := self._give_stored_loss(params, step)) is not None:
                return answer
        return None

    @cached_property
    def data(self) -> Any:
        """The built data set that it reads, or None if it samples."""
        return training_data.stored_data(self.trial, self.task) if self.trial.train.data else None

    def check_weights(self) -> None:
        """If an unfinished trial's last checkpoint is damaged, it goes back to training."""
        if "training" not in self.record or self.record["status"] == "complete":
            return
        steps = self.record["training"]["steps"]
        try:
            Checkpoints(self.folder).params(steps, costs.parameter_shapes(self.model))
        except DamageError:
            del self.record["training"]

    def job(self, on_metrics: Callable[[workdir.Row], object]) -> Job:
        """Its training, for the trainer."""
        train = self.trial.train
        return Job(
            train,
            aids_of(self.trial.task),
            self.trial.seed,
            self.folder,
            on_start=self.start,
            on_metrics=on_metrics,
            first_params=self._first_params if train.init_from else None,
            continues=self._earlier_checkpoint if train.continue_from else None,
        )

    def compile_ahead(self) -> None:
        """Starts to compile the programs of those analyses that are not stored."""
        files = self._files.items()
        missing = {kind for kind, name in files if name and not storage.exists(self.folder / name)}
        with contextlib.suppress(Exception):  # The analysis itself will meet the same error.
            analyses.compile_ahead(self.task, self.model, self.trial.signature, frozenset(missing))

    def start(self) -> None:
        """Marks it as running, unless it is complete under other analysis settings."""
        if self.record.get("status") != "complete":
            self.update(
                status="running",
                error=None,
                files={},
                config=trial_values(self.trial),
                task=describe_task(self.trial),
                **describe_model(self.trial),
                versions=versions(),
                cautions=self._cautions,
            )

    def trained(self, outcome: Trained) -> None:
        """Records the end of training."""
        for path in storage.list_folder(self.folder) if outcome.took_steps else ():
            if path.name.startswith(analysis_files.PREFIXES):
                warnings.warn(f"removing {path}: its weights were lost", stacklevel=2)
                storage.remove_file(path)
        self._params = outcome.params
        facts = ("steps", "hint_rate", "metrics_checksum", *(["rungs"] if outcome.rungs else []))
        if outcome.took_steps:
            self.record.pop("checksums", None)
        self.update(training={name: getattr(outcome, name) for name in facts})

    def analyse(self, check_stop: Callable[[], None]) -> None:
        """Makes each of its analyses that is not stored already."""
        self._check_stop = check_stop
        if self.record.get("status") in (None, "failed"):
            self.start()
        self.compile_ahead()
        evaluation, mechanism = self._stored("evaluation", self._evaluate), ""
        if self._files["signature"]:
            measured = self._stored("signature", self._measure)
            if self.task.has_anchors:
                mechanism = stored_verdict(evaluation, measured).mechanism
        if self._files.get("certificate"):
            settings = self.trial.signature
            self._stored("certificate", lambda: self._analyses.certificate(settings, evaluation))
        if self._files.get("diagnosis"):
            self._stored("diagnosis", lambda: self._diagnose(evaluation))
        names = filter(None, self._files.values())
        checksums = {name: workdir.analysis_checksum(self.folder, name) for name in names}
        self.update(
            status="complete",
            files=self._files,
            checksums=self.record.get("checksums", {}) | checksums,
            mechanism=mechanism,
            config=trial_values(self.trial),
            task=describe_task(self.trial),
            **self._restated_sizes,
        )
        self._params = self.trial.assembly.hand_set  # Frees trained weights.

    def store_signature(self, summary: dict[str, Any], arrays: dict[str, Any]) -> None:
        """Stores one that was measured elsewhere, which `analyse` then finds."""
        self._stored("signature", lambda: self._with_stored_arrays(summary, arrays))

    def fail(self, error: str, voids_results: bool = False) -> None:
        """A trial that was complete under other analysis settings keeps those results, if sound."""
        if voids_results or self.record.get("status") != "complete":
            self.start()
            self.update(status="failed", error=error, files={}, voids_results=voids_results)

    def update(self, **fields: Any) -> None:
        """Stores new values of these fields of its record."""
        workdir.write_trial(self.folder, self.record | fields)
        self.record |= fields

    def params_at(self, step: int) -> Params:
        """The weights in the checkpoint of that step."""
        checkpoints = Checkpoints(self.folder)
        params = checkpoints.params(step, costs.parameter_shapes(self.model))
        if not checkpoints.has_checksums(step) and self._give_stored_loss(params, step) is False:
            problem = "its weights no longer give their stored loss"
            remedy = (
                "restore it, or the code of your mixer" if self.trial.model.source else "restore it"
            )
            raise DamageError(self.folder / workdir.CHECKPOINTS_FOLDER / str(step), problem, remedy)
        return params

    @property
    def _restated_sizes(self) -> dict[str, Any]:
        """The record's new sizes, if a user has added or mended `state_floats` since it ran."""
        if not self.trial.model.source:
            return {}
        present = costs.state_size(self.model, self.task.sequence_length("train"))
        if present == self.record["model"]["state_size"]:
            return {}
        described = describe_model(self.trial)
        return {
            name: described[name] for name in ("model", "states", "ladder") if name in described
        }

    def _first_params(self) -> Params:
        earlier = TrialRun.open(storage.absolute(self.trial.train.init_from))
        self.update(earlier_training=training_data.earlier_training(self.trial))
        return earlier.params

    def _earlier_checkpoint(self) -> tuple[epath.Path, int]:
        earlier = TrialRun.open(continued_folder(self.trial))
        if earlier.needs_training:
            problem = f"{earlier.folder.name} failed, so there is nothing to continue"
            raise bad_value("train.continue_from", self.trial.train.continue_from, problem)
        step = earlier.record["training"]["steps"]
        earlier.params_at(step)  # It refuses damaged weights.
        runs = training_data.earlier_training(self.trial, str(earlier.folder))
        self.update(continues=str(earlier.folder), earlier_training=runs)
        return earlier.folder, step

    @cached_property
    def _files(self) -> dict[str, str | None]:
        """The name of each analysis that the present settings ask for."""
        files = analysis_files.names(self.trial, self._file_contents)
        if (name := files["signature"]) and self._is_outdated(name):
            # The other one stays, since it may have been published.
            files["signature"] = name.replace(".json", "-corrected.json")
        return self._without_weights(files) if self.record.get("status") == "complete" else files

    def _without_weights(self, wanted: dict[str, str | None]) -> dict[str, str | None]:
        """A copy that has no checkpoints keeps what was made for it under the same settings."""
        recorded = self.record["files"]
        missing = [
            kind
            for kind, name in wanted.items()
            if name and name != recorded.get(kind) and not storage.exists(self.folder / name)
        ]
        if not missing or self.trial.is_circuit or Checkpoints(self.folder).steps:
            return wanted
        earlier = stored_trial(self.folder, self.record)
        kept = [kind for kind in missing if analysis_files.agree(kind, earlier, self.trial)]
        if kept:
            warnings.warn(
                f"trials without checkpoints gain no new {' or '.join(kept)}; to get that, run "
                "this on the workdir that has them",
                stacklevel=1,
            )
        return {kind: name for kind, name in wanted.items() if kind not in kept} | {
            kind: recorded[kind] for kind in kept if kind in recorded
        }

    def _is_outdated(self, name: str) -> bool:
        try:
            return "outdated" in workdir.read_analysis(self.folder, "signature", name, self.record)
        except DamageError:
            return False

    @cached_property
    def _sites(self) -> list[str]:
        return expand_sites(self.model, self.trial.signature.sites)

    @cached_property
    def _file_contents(self) -> str:
        """A hash of the rows of `eval.file`, however they were saved."""
        if not self.trial.eval.file:
            return ""
        rows = make_task(self.trial.task).read_file(self.trial.eval.file)
        parts = [rows.length, rows.tokens]
        if self.trial.task.source:  # A shipped task's answers follow from its tokens.
            parts += [rows.positions, rows.targets, rows.scored]
        return storage.checksum(b"".join(part.tobytes() for part in parts))[:12]

    def _give_stored_loss(self, params: Params, step: int) -> bool | None:
        return give_stored_loss(self.trial, self.folder, params, step, self.record)

    @property
    def _analyses(self) -> Analyses:
        return Analyses(self.task, self.model, self.params, self.title, self._check_stop)

    def _evaluate(self) -> dict[str, Any]:
        seen = training_data.seen_examples(self.trial, self.folder, self.record, self._check_stop)
        scores = self._analyses.evaluation(self.trial.eval, self.data and self.data.batches, seen)
        return {**scores, "file_contents": self._file_contents}

    def _diagnose(self, evaluation: dict[str, Any]) -> dict[str, Any]:
        training, memory_gb = None, self.trial.signature.memory_gb
        with contextlib.suppress(DamageError):  # Whatever reads the results will name the file.
            if not self.trial.is_circuit and (
                metrics := workdir.read_metrics(self.folder, self.record["training"])
            ):
                training = Training(self.trial.train, metrics)
        return self._analyses.diagnosis(evaluation, self.trial.eval, memory_gb, training)

    def _measure(self) -> dict[str, Any]:
        return self._with_stored_arrays(
            *self._analyses.signature(self.trial.signature, self._sites)
        )

    def _with_stored_arrays(
        self, summary: dict[str, Any], arrays: dict[str, Any]
    ) -> dict[str, Any]:
        arrays_file = str(self._files["signature"]).removesuffix(".json") + ".npz"
        checksum = storage.write_arrays(self.folder / arrays_file, arrays)
        return {**summary, "arrays": arrays_file, "arrays_checksum": checksum}

    def _read(self, kind: str) -> dict[str, Any] | None:
        """None if the analysis has yet to be made, or must be made again."""
        name = str(self._files[kind])
        if not storage.exists(self.folder / name):
            return None
        try:
            stored = workdir.read_analysis(self.folder, kind, name, self.record)
            if kind == "signature":
                workdir.check_arrays(self.folder, stored)
        except DamageError as error:
            if name not in self._announced:
                self._announced.add(name)
                warnings.warn(f"{error.finding}; computing it again", stacklevel=2)
            return None
        return stored

    def _stored(self, kind: str, compute: Callable[[], Any]) -> Any:
        if stored := self._read(kind):
            return stored
        name = str(self._files[kind])
        workdir.write_analysis(self.folder, name, compute())
        return storage.read_record(self.folder / name)  # With null for NaN, as it loads.
