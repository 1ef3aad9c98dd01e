"""Takes one trial through training, evaluation and its signature, storing each as it ends."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import math
import platform
import sys
from functools import cache, cached_property
from typing import Any

import jax
from etils import epath
from tqdm import tqdm

import atrpp_jax
from atrpp_jax import storage, workdir
from atrpp_jax.config import Trial, fingerprint, trial_values
from atrpp_jax.interventions import measurement, protocol, signature
from atrpp_jax.models.backbone import Backbone, Params, Vocabulary
from atrpp_jax.tasks.ancestry import AncestryTask
from atrpp_jax.tasks.base import Task
from atrpp_jax.tasks.registry import make_task
from atrpp_jax.training.evaluation import evaluate
from atrpp_jax.training.metrics import Row
from atrpp_jax.training.trainer import train

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


class TrialRun:
    """Analyses are stored under a hash of their settings, so new settings never retrain."""

    def __init__(self, trial: Trial, folder: epath.Path) -> None:
        self.trial, self.folder = trial, folder
        self.task = make_task(trial.task)
        self.model = Backbone(trial.model, vocabulary(self.task))
        self._record = workdir.read_trial(folder) if (folder / workdir.TRIAL_FILE).exists() else {}
        settings = {**dataclasses.asdict(trial.signature), "protocol": protocol.PROTOCOL_VERSION}
        self._files = {
            "evaluation": f"evaluation-{fingerprint(dataclasses.asdict(trial.eval))}.json",
            "signature": f"signature-{fingerprint(settings)}.json"
            if trial.signature.pairs
            else None,
        }

    @property
    def is_complete(self) -> bool:
        record = self._record
        return (
            record.get("status") == "complete"
            and record["files"] == self._files
            and record["config"]["label"] == self.trial.label
            and all((self.folder / name).exists() for name in self._files.values() if name)
        )

    def finish(self, title: str) -> None:
        self._title = title
        if self._record.get("status") != "complete":
            self._update(status="running", error=None, files={}, **self._description())
        evaluation = self._stored("evaluation", self._evaluate)
        mechanism = ""
        if self._files["signature"]:
            score = self._stored("signature", self._measure)["components"].get("anchor_score")
            accuracy = next(
                row["accuracy"] for row in evaluation["splits"] if row["split"] == "test"
            )
            if self._has_anchors:
                mechanism = protocol.verdict(accuracy or 0, math.nan if score is None else score)
        self._update(
            status="complete",
            files=self._files,
            mechanism=mechanism,
            config=trial_values(self.trial),
        )

    def fail(self, error: str) -> None:
        self._update(status="failed", error=error)

    @property
    def _has_anchors(self) -> bool:
        return isinstance(self.task, AncestryTask) and not self.task.encoding.fused_records

    @cached_property
    def _params(self) -> Params:
        """Trains if need be. A finished trial only reads its last checkpoint."""
        with self._progress("train", self.trial.train.steps, "step") as bar:

            def show(step: int, row: Row) -> None:
                if row:
                    bar.set_postfix_str(
                        f"accuracy {row['validation_accuracy']:.3f}, hints {row['hint_rate']:.2f}",
                        refresh=False,
                    )
                bar.update(step - bar.n)

            trained = train(
                self.task, self.model, self.trial.train, self.trial.seed, self.folder, show
            )
            bar.total = trained.steps
        parameters = sum(leaf.size for leaf in jax.tree.leaves(trained.params))
        self._update(
            training={
                "steps": trained.steps,
                "hint_rate": trained.hint_rate,
                "parameters": parameters,
            }
        )
        return trained.params

    def _evaluate(self) -> dict[str, Any]:
        return {
            "settings": dataclasses.asdict(self.trial.eval),
            **evaluate(self.task, self.model, self._params, self.trial.eval),
        }

    def _measure(self) -> dict[str, Any]:
        assert isinstance(self.task, AncestryTask)
        config, params = self.trial.signature, self._params
        conditions = measurement.conditions(self.task, config)
        with self._progress("patch", len(conditions) * config.pairs, "pair") as bar:
            attempts = [
                measurement.measure(self.task, self.model, params, config, each, bar.update)
                for each in conditions
            ]
        measured = [each for each in attempts if each]
        arrays_file = str(self._files["signature"]).removesuffix(".json") + ".npz"
        storage.write_arrays(
            self.folder / arrays_file,
            {name: array for each in measured for name, array in each.arrays().items()},
        )
        return {
            "settings": dataclasses.asdict(config),
            "protocol": protocol.PROTOCOL_VERSION,
            "components": signature.signature(measured),
            "anchor_interval": signature.anchor_interval(measured),
            "measurements": [each.summary() for each in measured],
            "arrays": arrays_file,
        }

    def _stored(self, kind: str, compute: Any) -> Any:
        path = self.folder / str(self._files[kind])
        if not path.exists():
            storage.write_json(path, compute())
        return storage.read_json(path)

    def _description(self) -> dict[str, Any]:
        return {
            "config": trial_values(self.trial),
            "task": {
                "splits": self.task.splits,
                "floor": self.task.floor,
                "missing_splits": self.task.missing_splits,
                "warnings": self.task.warnings,
            },
            "versions": _versions(),
        }

    def _update(self, **fields: Any) -> None:
        self._record |= fields
        workdir.write_trial(self.folder, self._record)

    def _progress(self, stage: str, total: int, unit: str) -> tqdm:
        # In a log file every update stays, so there they come seldom.
        interval = 0.2 if sys.stderr.isatty() else 15
        return tqdm(
            desc=f"{self._title}, {stage}",
            total=total,
            unit=unit,
            mininterval=interval,
            maxinterval=60,
            dynamic_ncols=True,
        )


@cache
def vocabulary(task: Task) -> Vocabulary:
    """One object for each task, so that equal models share their compilations."""
    return Vocabulary(task.token_parts, task.num_answers)


@cache
def _versions() -> dict[str, str]:
    return {
        "atrpp-jax": atrpp_jax.__version__,
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in _LIBRARIES},
        "devices": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
    }
