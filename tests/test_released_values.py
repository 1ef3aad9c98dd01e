"""Values that stored work depends on. They come from the first release, and never change."""

import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import atrpp_jax
from atrpp_jax import default_config
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.running.runner import run_trials
from atrpp_jax.storage import absolute
from atrpp_jax.storage.workdir import read_trial

# For each mixer: one logit with its gradient's norm at the start.
MIXERS = {
    "transformer": (0.048118, 3.470062),
    "window": (0.044605, 3.473866),
    "query_attention": (0.048118, 3.470062),
    "convolution": (0.049753, 3.474659),
    "mamba": (0.054395, 3.472385),
    "mamba2": (0.047702, 3.481282),
    "based": (0.065603, 3.470297),
    "deltanet": (0.035582, 3.484204),
    "lstm": (0.063162, 3.467533),
    "table": (0.073852, 3.467575),
}

SOLVED = sorted((Path(__file__).parent / "stored/solved-format-1/trials").iterdir())
# Format 1 kept two pairs of this model's length split whose denominators are negative.
CORRECTED = {"transformer-9cbb293be13b-seed0": {"shift_length": 0.0075}}


@pytest.mark.slow
@pytest.mark.parametrize("name", MIXERS)
def test_a_mixers_first_weights_and_outputs_stay_as_released(name):
    config = default_config("recall")
    config.task.update(pairs=2, num_keys=4, num_values=5, queries=2)
    config.model.update(name=name, layers=1, width=12, heads=2, mlp_ratio=0)
    config.model.update(state_size=4, conv_width=3, radius=2)
    if name in ("mamba", "mamba2", "based", "deltanet"):
        config.model.mixers[name].tuned = True
    (trial,) = resolve(config)
    model, tokens = trial.assembly.model, np.array([[5, 1, 6, 2, 9, 6, 5]])

    def logit_and_gradient():
        variables = model.init(jax.random.key(0), tokens)
        logit, gradient = jax.value_and_grad(lambda v: model.apply(v, tokens)[0, -1, 2])(variables)
        return logit, optax.tree.norm(gradient)

    np.testing.assert_allclose(jax.jit(logit_and_gradient)(), MIXERS[name], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("stored", SOLVED, ids=lambda folder: folder.name)
def test_a_trained_model_gets_the_accuracies_and_the_signature_that_it_was_released_with(
    stored, tmp_path
):
    old, new = tmp_path / "old", tmp_path / "new"
    shutil.copytree(stored, old / "trials" / stored.name)
    analyses = shutil.ignore_patterns("evaluation-*", "signature-*")
    shutil.copytree(stored, new / "trials" / stored.name, ignore=analyses)
    config = read_trial(absolute(stored))["config"]

    assert run_trials(resolve(config), absolute(new)) == 0
    (before,), (after,) = atrpp_jax.load(old), atrpp_jax.load(new)
    assert after.trial.identity == before.trial.identity
    assert after.record["files"]["signature"] == before.record["files"]["signature"]
    assert after.mechanism == before.mechanism == "bind_then_read"
    ours, theirs = (np.load(next(path.glob("trials/*/*.npz"))) for path in (new, old))
    assert sorted(ours) == sorted(theirs)
    for name in theirs:  # Every log-probability behind the signature.
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-3, err_msg=name)
    expected = before.components | CORRECTED.get(stored.name, {})
    assert after.grid_components == pytest.approx(expected, abs=1e-3, nan_ok=True)
    for part in ("splits", "breakdown"):
        assert [row["errors"] for row in after.evaluation[part]] == [
            row["errors"] for row in before.evaluation[part]
        ]
    rows = zip(after.signature["measurements"], before.signature["measurements"], strict=True)
    for ours, theirs in rows:
        assert ours["site"] == theirs["site"]
        grids = [np.array(row.get("by_role", 0), float) for row in (ours, theirs)]
        np.testing.assert_allclose(*grids, atol=1e-3)
