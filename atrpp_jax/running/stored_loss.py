"""Holds a checkpoint against the validation loss that the learning curve has for its step.

This decides where no hash can. Another version of JAX traces a user's mixer to another program, so
an edit to the mixer shows only in what it computes. So does damage to weights with no checksum.
"""

from __future__ import annotations

import math

import jax
from etils import epath

from atrpp_jax.interventions.protocol import RUNAWAY_LOG_LOSS
from atrpp_jax.models.backbone import Params
from atrpp_jax.running.resolve.trials import Trial
from atrpp_jax.storage import DamageError, workdir
from atrpp_jax.training.evaluation import validate
from atrpp_jax.training.prediction import predictor
from atrpp_jax.training.trainer import CURVE_SEED

# Shares of the loss. The loose one leaves room for the rounding of other hardware.
_TIGHT, _LOOSE = 1e-4, 1e-2
_SMALLEST_LOSS = 0.01  # A smaller loss is allowed the error of this one.


def give_stored_loss(
    trial: Trial, folder: epath.Path, params: Params, step: int, record: workdir.Row
) -> bool | None:
    """None if the curve has no such step, or if rounding alone could move the loss a long way."""
    try:
        losses = {row["step"]: row["validation_log_loss"] for row in workdir.read_metrics(folder)}
    except DamageError:
        return None
    stored = losses.get(step)
    if stored is None or stored > RUNAWAY_LOG_LOSS or trial.model.hard_attention != "never":
        return None
    task, model, _ = trial.assembly
    predict = predictor(model, params, task.feeds_back)
    figures = validate(task, predict, CURVE_SEED, trial.train.validation_examples)
    on_cpus = workdir.ran_on_a_cpu(record) and jax.default_backend() == "cpu"
    share = _TIGHT if on_cpus and trial.model.source else _LOOSE
    loss = figures["validation_log_loss"]
    return math.isclose(loss, stored, rel_tol=share, abs_tol=share * _SMALLEST_LOSS)
