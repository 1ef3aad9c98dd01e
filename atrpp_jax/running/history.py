"""Sig and the certificate at each checkpoint that a trial kept."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from atrpp_jax import storage
from atrpp_jax.errors import bad_value
from atrpp_jax.interventions import verdict
from atrpp_jax.interventions.certificate.reading import ANSWERS, Certificate
from atrpp_jax.interventions.protocol import SignatureConfig
from atrpp_jax.progress import say
from atrpp_jax.running.analyses import Analyses
from atrpp_jax.running.loading import OpenedTrial
from atrpp_jax.running.training_data import seen_examples
from atrpp_jax.settings import parse
from atrpp_jax.training.solved import scores_of, why_unsolved

if TYPE_CHECKING:
    import pandas as pd


def over_training(
    folder: str | os.PathLike[str],
    steps: Sequence[int] | None = None,
    pairs: int | None = None,
    *,
    same_code: bool = False,
) -> pd.DataFrame:
    """Measures Sig and the certificate at a trial's checkpoints. `plots.over_training` draws them.

    Each takes as long as the trial's own analyses did, and nothing is stored.

    Args:
      folder: The trial's, as `Results.folders` gives it. Train it with `train.keep_every` or
        `train.keep_log_spaced`, or it has only its last two checkpoints.
      steps: Some of its stored steps. None: all.
      pairs: For each corruption. None: the trial's `signature.pairs`, or 128 if that is 0.
      same_code: As in `load_model`.

    Returns:
      A row for each step, with its `accuracy` on `test`, `solved`, `mechanism`, `binding`, `store`,
      `program` and each component of Sig. The certificate's components have `_low` and `_high` too.
      Where Sig leaves one out because under half of the pairs were kept, it is given here if 8
      were. `binding_kept` and `store_kept` are those shares.
    """
    import pandas as pd  # Slow to import.

    opened = OpenedTrial(folder)
    run, trial = opened.run, opened.run.trial
    if not opened.steps or not run.task.corruptions:
        remedy = "it needs checkpoints, and a task with corruptions; name another trial"
        raise bad_value("folder", str(run.folder), remedy)
    if steps is not None and not (hasattr(steps, "__len__") and len(steps)):
        raise bad_value("steps", steps, "give a list of stored steps, or None for all")
    wanted = opened.steps if steps is None else list(steps)
    for step in wanted:
        opened.check_step(step)
    count = pairs or trial.signature.pairs or SignatureConfig.pairs
    settings = {**dataclasses.asdict(trial.signature), "pairs": count, "screening": False}
    config = parse(SignatureConfig, settings, "signature")
    if not same_code:
        opened.check_code()

    rows, scored_on = [], dataclasses.replace(trial.eval, file="")
    seen = seen_examples(dataclasses.replace(trial, eval=scored_on), run.folder, run.record)
    for number, step in enumerate(sorted(set(wanted)), 1):
        title = f"{run.title}, step {step}"
        analyses = Analyses(run.task, run.model, opened.params_at(int(step)), title)
        evaluation = analyses.evaluation(scored_on, run.data and run.data.batches, seen)
        signature, _ = analyses.signature(config, ())
        figures = _figures(
            evaluation, signature, analyses.certificate(config, evaluation), run.task.has_anchors
        )
        rows.append({"trial": run.folder.name, "step": int(step), **figures})
        say(f"[{number}/{len(set(wanted))}] {title} is measured")
    return pd.DataFrame(rows)


def _figures(evaluation: Any, signature: Any, measured: Any, has_anchors: bool) -> dict[str, Any]:
    test, certificate = scores_of(evaluation, "test"), Certificate(measured)
    solved = not why_unsolved(test)
    as_stored = json.loads(storage.to_json(signature))  # With null for NaN.
    figures = {
        "accuracy": next(row["accuracy"] for row in evaluation["splits"] if row["split"] == "test"),
        "solved": solved,
        "mechanism": verdict.stored_verdict(evaluation, as_stored).mechanism if has_anchors else "",
        **(certificate.answers if solved else dict.fromkeys(ANSWERS, "")),
        **signature["components"],
    }
    # Early in training few edits move the answer, and those few are all that there is to see.
    thin = [{**score, "drawn": score["count"]} for score in measured["scores"]]
    thin_scores = Certificate({**measured, "scores": thin}).component_scores
    for name, score in certificate.component_scores.items():
        score = score or thin_scores[name]
        for suffix, figure in (("", "score"), ("_low", "low"), ("_high", "high")):
            figures[name + suffix] = score[figure] if score else math.nan
    for measurement in ("binding", "store"):
        if scores := certificate.select(measurement):
            figures[f"{measurement}_kept"] = max(row["count"] / row["drawn"] for row in scores)
    return figures
