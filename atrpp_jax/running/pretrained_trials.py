"""Takes a pretrained language model through the tasks of a config."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from atrpp_jax.interventions.signature import components, measurement
from atrpp_jax.pretrained.language_model import LanguageModel
from atrpp_jax.pretrained.patching import patcher
from atrpp_jax.pretrained.prompts import Prompts
from atrpp_jax.progress import progress_bar, say
from atrpp_jax.running.outside import OutsideTrial, check_workdir
from atrpp_jax.running.resolve.trials import Trial
from atrpp_jax.tasks.registry import make_task
from atrpp_jax.tasks.wording import Wording
from atrpp_jax.training.evaluation import evaluate
from atrpp_jax.training.solved import scores_of, why_unsolved

_WORDING_VERSION = 1  # Raise it with any change to a task's text.


def score_tasks(
    model: LanguageModel, trials: Sequence[Trial], workdir: epath.Path, form: str, shots: int
) -> None:
    """Stores a trial for each distinct task. It first checks that every prompt fits the model."""
    by_task = list({trial.task: trial for trial in trials}.values())
    check_workdir(workdir, by_task)
    all_prompts = [_checked_prompts(model, trial, form, shots) for trial in by_task]
    origin = {"checksum": model.checksum, "form": form, "shots": shots, "wording": _WORDING_VERSION}
    label = f"{model.name.rstrip('/').rpartition('/')[2]}, {form}, {shots}-shot"
    for number, (trial, prompts) in enumerate(zip(by_task, all_prompts, strict=True), 1):
        outside = OutsideTrial(workdir, trial, model.name, label, origin)
        _finish(outside, model, prompts, trial)
        say(f"[{number}/{len(by_task)}] {outside.folder.name} is done")


def _finish(outside: OutsideTrial, model: LanguageModel, prompts: Prompts, trial: Trial) -> None:
    """The scores are stored first, so they are kept if the model cannot be patched."""
    if not outside.stored():
        outside.store(_evaluate(model, prompts, trial), model.sizes)
    stored = outside.stored()
    solved = not why_unsolved(scores_of(stored["evaluation"], "test"))
    if solved and trial.signature.pairs and "signature" not in stored:
        outside.store(stored["evaluation"], model.sizes, _patch(model, prompts, trial))


def _checked_prompts(model: LanguageModel, trial: Trial, form: str, shots: int) -> Prompts:
    task = make_task(trial.task)
    wording = Wording(task, form)
    prompts = model.prompts(wording, wording.shots(shots, trial.eval.seed))
    for split in task.splits:
        for rows in task.batches(split, trial.eval.seed, task.evaluation_count(split, trial.eval)):
            for tokens, positions in zip(rows.tokens, rows.positions, strict=True):
                prompts.question(tokens, positions.max())
    return prompts


def _evaluate(model: LanguageModel, prompts: Prompts, trial: Trial) -> dict[str, Any]:
    task = prompts.wording.task
    counts = {split: task.evaluation_count(split, trial.eval) for split in task.splits}
    logits: dict[bytes, np.ndarray] = {}  # By row.
    with progress_bar("Scoring", sum(counts.values()), "example") as advance:
        for split, count in counts.items():
            for rows in task.batches(split, trial.eval.seed, count):
                for tokens, positions, scored in zip(
                    rows.tokens, rows.positions, rows.scored, strict=True
                ):
                    found = logits[tokens.tobytes()] = np.zeros((len(scored), task.num_answers))
                    if scored.any():
                        found[scored] = model.logits(prompts, tokens, positions[scored])
                    advance(1)
    return evaluate(task, lambda rows, _: np.stack([logits[r.tobytes()] for r in rows]), trial.eval)


def _patch(model: LanguageModel, prompts: Prompts, trial: Trial) -> tuple[Any, Any]:
    """Only the measurements behind the anchor score, since each takes many runs of the model."""
    task, config = prompts.wording.task, dataclasses.replace(trial.signature, sites=())
    conditions = [
        measurement.Condition("test", task.document_corruptions[0], hops)
        for hops in task.scored_hops
    ]
    with progress_bar("Patching", len(conditions) * config.pairs, "pair") as advance:
        patch = patcher(model.network, prompts, advance)
        return components.measure_signature(task, patch, config, conditions)
