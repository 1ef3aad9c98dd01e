"""Stores the scores of a trial's weights on another setting of its task, in another workdir.

Such a trial has the new task in its config, so that it is ranked and plotted on that task. Its
label says what it was trained on, and so no table or figure pools it with a trial that trained on
the new one. It has no checkpoint and no learning curve.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from etils import epath

from atrpp_jax import dotted, storage
from atrpp_jax.errors import bad_value
from atrpp_jax.models import costs
from atrpp_jax.models.config import ModelConfig
from atrpp_jax.progress import progress_bar
from atrpp_jax.running import training_data
from atrpp_jax.running.analyses import Analyses
from atrpp_jax.running.description import describe_states, describe_task
from atrpp_jax.running.loading import OpenedTrial
from atrpp_jax.running.never_trained import never_trained
from atrpp_jax.running.other_setting import other_setting
from atrpp_jax.running.resolve.trials import stored_trial, trial_values
from atrpp_jax.settings import parse
from atrpp_jax.storage import workdir
from atrpp_jax.tasks.config import EvalConfig
from atrpp_jax.training.checkpoints import Checkpoints
from atrpp_jax.training.evaluation import Seen, evaluate, evaluated_examples
from atrpp_jax.training.prediction import predictor
from atrpp_jax.training.trained_contract import BreachError, check_trained

# These parts of a record are about the weights, wherever they are scored.
_OF_THE_WEIGHTS = ("options", "own_mixers", "code", "versions")


class EvaluatedTrial:
    """Making one refuses whatever cannot be scored, and writes nothing. `score` does the work.

    Args:
      source: The folder of the trial whose weights are scored.
      root: The workdir for the scores.
      task_fields: New values for fields of its task.
      eval_fields: New values for fields of `eval`.
      same_code: Vouches that the user's mixer and task compute what they did in training.
    """

    def __init__(
        self,
        source: epath.Path,
        root: epath.Path,
        task_fields: Mapping[str, Any],
        eval_fields: Mapping[str, Any],
        same_code: bool,
    ) -> None:
        opened = OpenedTrial(source)
        self.source = run = opened.run
        self._stored = stored_trial(source, run.record)
        self._status = _status_of_weights(run.record, run.needs_training)
        if self._status == "complete" and not run.trial.is_circuit:
            if run.record["training"]["steps"] not in Checkpoints(source).steps:
                remedy = "it has no checkpoint, as in a copy of results; name where it was trained"
                raise bad_value("trial", str(source), remedy)
            if not same_code:
                opened.check_code()
        self._task_was_edited = not same_code and run.trial.task.source != self._stored.task.source
        self._setting = other_setting(run.trial, task_fields)
        self._fields = sorted(task_fields)

        examples = {**dotted.as_dict(run.trial.eval), **eval_fields, "file": ""}
        self.trial = dataclasses.replace(
            self._stored,
            task=self._setting.config,
            eval=parse(EvalConfig, examples, "eval"),
            signature=dataclasses.replace(run.trial.signature, pairs=0),
            label=self._label(),
            match="none",
            match_target=None,
        )
        setting = [self.trial.task.as_dict(), examples, self.trial.label]
        self.folder = root / workdir.TRIALS_FOLDER / f"{source.name}-{storage.fingerprint(setting)}"

    @cached_property
    def cautions(self) -> list[str]:
        """What a reader of its scores must know."""
        found = list(never_trained(self.source, self._setting.task))
        if self._task_was_edited:
            found.append(
                f"The task {self.trial.task.name} has changed since training, so its training "
                "examples are unknown, and no split counts as solved; if it samples what it did, "
                "pass same_code."
            )
        elif self._status == "complete" and (why := self._why_training_is_unknown()):
            name = self.source.trial.name
            found.append(f"What {name} trained on is unknown, so no split counts as solved: {why}.")
        return found

    def _why_training_is_unknown(self) -> str:
        """Its data set may have moved, or have a path that is relative to another folder."""
        run = self.source
        runs = training_data.training_so_far(run.trial, run.folder, run.record)
        return training_data.why_not_at_hand(runs, run.trial, run.folder)

    @property
    def _all_cautions(self) -> list[str]:
        return [*self.source.record.get("cautions", ()), *self.cautions]

    @property
    def is_stored(self) -> bool:
        """Whether the present weights have been scored, and the scores are whole."""
        if not workdir.is_trial(self.folder):
            return False
        try:
            record = workdir.read_trial(self.folder)
            for kind, name in record["files"].items():
                workdir.read_analysis(self.folder, kind, name, record)
        except storage.DamageError:
            return False
        return (
            record["status"] == self._status == "complete"
            and record["evaluated"]["weights"] == self._weights
            and record["cautions"] == self._all_cautions  # Its training data may be back.
            # A user may have added `state_floats` since.
            and record["states"] == describe_states(self.source.model, self._setting.task)
        )

    def score(self) -> str:
        """Stores the trial, and says in a few words how it ended.

        One that failed in training fails here too, so that it still counts in its variant's mean.
        """
        record = self._record()
        if self._status == "complete":
            try:
                digest = storage.fingerprint(dotted.as_dict(self.trial.eval))
                for kind, analysis in self._analyses().items():
                    name = record["files"][kind] = f"{kind}-{digest}.json"
                    workdir.write_analysis(self.folder, name, analysis)
                names = record["files"].values()
                record["checksums"] = {x: workdir.analysis_checksum(self.folder, x) for x in names}
            except BreachError as error:
                record |= {"status": "failed", "error": str(error), "voids_results": True}
        workdir.write_trial(self.folder, record)  # It goes last, so a trial is never there in part.
        endings = {"complete": "is done", "running": "has not finished training"}
        return endings.get(record["status"], f"failed: {record['error']}")

    @property
    def _trained_on(self) -> str:
        """It has each field that was set, even to its old value, so that a sweep has one label."""
        before, now = self.source.trial.task.options, self._setting.config.options
        names = [name for name in now if name in self._fields or now[name] != before[name]]
        settings = [f"{name}={before[name]}" for name in names]
        if self._task_was_edited:
            settings.append(f"source={self._stored.task.source}")
        return ", ".join(settings)

    def _label(self) -> str:
        verb = "built for" if self._stored.is_circuit else "trained on"
        return f"{self._stored.name} ({verb} {self._trained_on})"

    @property
    def _weights(self) -> str:
        """It changes if the source is trained again, and ends elsewhere."""
        record = self.source.record
        return storage.fingerprint(
            [record.get("training"), record.get("checksums"), record["versions"]]
        )

    def _record(self) -> workdir.Row:
        source, task = self.source.record, self._setting.task
        model, length = self.source.model, task.sequence_length("test")
        # A circuit would be built anew for the new task, so any other model stands in for it.
        stand_in = dataclasses.replace(
            self.trial, model=ModelConfig(memory=self.trial.model.memory)
        )
        described = describe_task(stand_in)
        described["floors"] = {split: described["floors"][split] for split in task.splits}
        described["missing_splits"] = task.missing_splits
        record = {
            **{name: source[name] for name in _OF_THE_WEIGHTS if name in source},
            "status": self._status,
            "error": source["error"] if self._status == "failed" else None,
            "files": {},
            "config": trial_values(self.trial),
            "task": described,
            "model": {
                **source["model"],
                "flops_per_token": costs.flops_per_token(model, length),
                "state_size": costs.state_size(model, length),
            },
            "states": describe_states(model, task),
            "cautions": self._all_cautions,
            "evaluated": {
                "trial": str(self.source.folder),
                "trained_on": self._trained_on,
                "fields": self._fields,
                "weights": self._weights,
            },
        }
        if training := source.get("training"):
            no_curve = workdir.metrics_checksum([])
            kept = {name: training.get(name) for name in ("steps", "hint_rate")}
            record["training"] = {**kept, "metrics_checksum": no_curve}
        return record

    def _analyses(self) -> dict[str, dict[str, Any]]:
        """Its evaluation, and a diagnosis if the task numbers its tokens as the model does."""
        run, task, config = self.source, self._setting.task, self.trial.eval
        translation = self._setting.translation
        params = run.trial.assembly.hand_set or run.params_at(run.record["training"]["steps"])
        check_trained(task, run.model, params)
        seen = self._seen()
        predict = translation.predictor(predictor(run.model, params, task.feeds_back))
        total = sum(task.evaluation_count(split, config) for split in task.splits)
        with progress_bar(f"{run.title}, evaluate", total, "example") as advance:
            scores = evaluate(task, predict, config, None, advance, seen)
        facts = {"training_is_unknown": not seen, "file_contents": ""}
        found = {"evaluation": {"settings": dataclasses.asdict(config), **facts, **scores}}
        if config.diagnose and translation.changes_nothing:
            analyses = Analyses(task, run.model, params, run.title)
            memory_gb = run.trial.signature.memory_gb
            found["diagnosis"] = analyses.diagnosis(found["evaluation"], config, memory_gb, None)
        return found

    def _seen(self) -> Seen | None:
        """A shorter row may well be the start of one that the model trained on."""
        if self._task_was_edited:
            return None
        run, inputs = self.source, self._setting.translation.inputs
        evaluated = map(inputs, evaluated_examples(self._setting.task, self.trial.eval))
        seen = training_data.seen_among(evaluated, run.trial, run.folder, run.record)
        return seen and (lambda examples: seen(inputs(examples)))


def _status_of_weights(record: workdir.Row, needs_training: bool) -> str:
    """A trial that is only waiting for its signature can be scored."""
    if record["status"] == "failed":
        return "failed"
    return "running" if needs_training else "complete"
