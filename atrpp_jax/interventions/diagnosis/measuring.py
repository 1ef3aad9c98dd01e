"""Chooses where a model has failed, and tries the repairs there."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from atrpp_jax.interventions.diagnosis.cases import FEWEST_ERRORS, draw_cases
from atrpp_jax.interventions.diagnosis.curve import Curve, still_learning
from atrpp_jax.interventions.diagnosis.edited_model import EditedModel
from atrpp_jax.interventions.diagnosis.repairs import try_repairs
from atrpp_jax.interventions.diagnosis.tracks import measure_tracks
from atrpp_jax.interventions.protocol import DIAGNOSIS_VERSION
from atrpp_jax.models.backbone import Backbone, Params
from atrpp_jax.models.state import hides_its_state
from atrpp_jax.tasks.built import BuiltTask
from atrpp_jax.tasks.config import EvalConfig
from atrpp_jax.tasks.ladder import level_text
from atrpp_jax.training.config import TrainConfig
from atrpp_jax.training.prediction import predictor
from atrpp_jax.training.solved import first_failed_rung, is_solved

Row = Mapping[str, Any]


class Training(NamedTuple):
    """A trial's settings, and its lines of metrics."""

    config: TrainConfig
    metrics: Sequence[Row]


def measure_diagnosis(
    task: BuiltTask,
    model: Backbone,
    params: Params,
    evaluation: Row,
    config: EvalConfig,
    memory_gb: float,
    training: Training | None = None,
    on_pass: Callable[[], object] = lambda: None,
) -> dict[str, Any]:
    """What a diagnosis's file holds. `reading.Diagnosis` turns that into answers."""
    predict = predictor(model, params, task.feeds_back)

    def diagnose(name: str, form: BuiltTask, split: str, level: int | None = None) -> list[Row]:
        """One failure, or none if there are too few errors. A rung has a `level`."""
        cases = draw_cases(form, split, predict, config)
        if cases.is_wrong.sum() < FEWEST_ERRORS:
            return []
        curve = _curve(training, level) if training and split == "test" else None
        is_to_the_end = training and curve and training.metrics[-1]["step"] in curve.steps
        repairs = still_learning(curve) if curve and is_to_the_end else []
        if not task.feeds_back and (any(case.needed for case in cases.each) or _may_attend(model)):
            repairs += try_repairs(EditedModel(model, params, memory_gb), cases, on_pass)
        failure = {
            "on": name,
            "is_rung": level is not None,
            "was_trained": bool(curve.steps) if curve else None,
            "errors": int(cases.is_wrong.sum()),
            "accuracy": float(cases.weight @ ~cases.is_wrong / cases.weight.sum()),
            "floor": form.floor(split),
        }
        return [{**failure, "repairs": repairs}]

    # The first failed rung, and then each failed split. If `test` fails, the first is enough.
    failures: list[Row] = []
    if task.ladder and (rung := first_failed_rung(evaluation)) is not None:
        level, form = task.ladder.rungs[rung]
        failures += diagnose(level_text(level, task.ladder.unit), form, "test", level)
    if not is_solved(evaluation):
        failures = failures or diagnose("test", task, "test")
    else:
        for split in task.shifted_splits:
            if split in task.splits and not is_solved(evaluation, split):
                failures += diagnose(split, task, split)

    tracks: dict[str, Any] = {}
    if task.machine and is_solved(evaluation):
        tracks = (
            {"note": "tracks needs a carry of the mixer's state, and not its inputs"}
            if hides_its_state(model.mixers)
            else measure_tracks(task, task.machine, model, params, config.seed, memory_gb, on_pass)
        )
    return {"version": DIAGNOSIS_VERSION, "failures": failures, "tracks": tracks}


def _may_attend(model: Backbone) -> bool:
    """If not, and the task names no records, there is no repair to compile a program for."""
    sees_tokens = (x.scores_all_tokens or hasattr(x, "window") for x in model.mixers)
    return bool(model.own_mixers) or any(sees_tokens)


def _curve(training: Training, level: int | None) -> Curve:
    """On a rung, only the lines from the steps that were spent on it."""
    config, measure = training.config, "validation_accuracy" if level is None else "rung_accuracy"
    rows = [row for row in training.metrics if level in (None, row.get("level"))]
    rows = [row for row in rows if row[measure] is not None]
    steps, accuracies = [row["step"] for row in rows], [row[measure] for row in rows]
    decay_start = config.steps * (1 - config.decay_share)
    return Curve(steps, accuracies, config.validation_examples, decay_start)
