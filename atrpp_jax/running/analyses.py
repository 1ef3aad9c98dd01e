"""The analyses of one set of weights, each as its file holds it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from atrpp_jax.interventions import cone
from atrpp_jax.interventions.certificate import measuring
from atrpp_jax.interventions.diagnosis.measuring import Training, measure_diagnosis
from atrpp_jax.interventions.protocol import SignatureConfig
from atrpp_jax.interventions.signature import components, measurement
from atrpp_jax.interventions.signature.measurement import LayerPatcher
from atrpp_jax.interventions.signature.patching import patcher
from atrpp_jax.interventions.sites import expand_sites
from atrpp_jax.models.backbone import Backbone, Params
from atrpp_jax.progress import progress_bar
from atrpp_jax.tasks.built import BuiltTask
from atrpp_jax.tasks.config import EvalConfig
from atrpp_jax.training import prediction
from atrpp_jax.training.evaluation import (
    Batches,
    Seen,
    evaluate,
    evaluate_rungs,
)
from atrpp_jax.training.solved import rungs_passed
from atrpp_jax.training.trained_contract import check_trained


@dataclasses.dataclass(frozen=True)
class Analyses:
    """Each shows its progress under the `title`, and calls `check_stop` as it goes."""

    task: BuiltTask
    model: Backbone
    params: Params
    title: str
    check_stop: Callable[[], None] = dataclasses.field(default=lambda: None)

    def evaluation(
        self, config: EvalConfig, batches: Batches | None, seen: Seen | None
    ) -> dict[str, Any]:
        """The scores on each split. `batches` gives stored examples, in place of sampled ones.

        `seen` is None if the training examples are not known. It raises a BreachError for a mixer
        that has learned to break its contract.
        """
        task = self.task
        check_trained(task, self.model, self.params)
        predict = prediction.predictor(self.model, self.params, task.feeds_back)
        total = sum(task.evaluation_count(split, config) for split in task.splits)
        total += len(task.rung_tasks) * config.examples
        with progress_bar(f"{self.title}, evaluate", total, "example", self.check_stop) as advance:
            scores = evaluate(task, predict, config, batches, advance, seen)
            if task.ladder:
                scores["rungs"] = evaluate_rungs(task.ladder, predict, config, advance, seen)
        return {"settings": dataclasses.asdict(config), "training_is_unknown": not seen, **scores}

    def signature(
        self,
        config: SignatureConfig,
        sites: Sequence[str],
        over_hosts: Callable[[LayerPatcher], LayerPatcher] | None = None,
    ) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The patching grids' summaries and components, and their arrays.

        `over_hosts` makes a patcher divide its pairs among the hosts of the job.
        """
        task = self.task
        conditions = measurement.conditions(task, sites)
        pairs = config.pairs / (jax.process_count() if over_hosts else 1)
        swaps = pairs * sum(measurement.swaps_per_pair(task, part) for part in conditions)
        total = None if config.screening else swaps  # Screening adds pairs until it can decide.
        with progress_bar(f"{self.title}, patch", total, "swap", self.check_stop) as advance:
            patch = patcher(self.model, self.params, config, advance)
            patch = over_hosts(patch) if over_hosts else patch
            return components.measure_signature(task, patch, config, conditions)

    def certificate(
        self, config: SignatureConfig, evaluation: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """The scores behind `binding`, `store` and `program`.

        On a ladder, `program` is also measured on the rungs that the `evaluation` has passed.
        """
        passed = self.task.rung_tasks[: rungs_passed(evaluation or {})]
        total = None if config.screening else 2 + self.task.has_anchors
        with progress_bar(f"{self.title}, certify", total, "part", self.check_stop) as advance:
            return measuring.measure_certificate(
                self.task, self.model, self.params, config, advance, passed
            )

    def diagnosis(
        self,
        evaluation: Mapping[str, Any],
        config: EvalConfig,
        memory_gb: float,
        training: Training | None,
    ) -> dict[str, Any]:
        """The repairs of each failure that the `evaluation` shows, and the scores of `tracks`."""
        with progress_bar(f"{self.title}, diagnose", None, "pass", self.check_stop) as advance:
            weights = self.task, self.model, self.params
            return measure_diagnosis(
                *weights, evaluation, config, memory_gb, training, lambda: advance(1)
            )


@lru_cache(maxsize=64)  # The seeds of a model share their programs.
def compile_ahead(
    task: BuiltTask, model: Backbone, config: SignatureConfig, kinds: frozenset[str]
) -> None:
    """Starts to compile the model's programs for those kinds of analysis."""
    if "evaluation" in kinds:
        splits = [split for split in task.splits if split != "train"]  # Its length is training's.
        by_length = {task.sequence_length(split): split for split in splits}
        for time, split in by_length.items():
            outputs = task.shapes(split).positions.shape[0]
            prediction.compile_ahead(model, task.feeds_back, time, outputs)
    if "signature" in kinds and config.path != "general":
        for one in measurement.conditions(task, expand_sites(model, config.sites)):
            time, patches = task.sequence_length(one.split), measurement.swaps_per_pair(task, one)
            cone.compile_ahead(model, one.site, time, patches, config.memory_gb)
    if "certificate" in kinds:
        measuring.compile_ahead(task, model, config)
