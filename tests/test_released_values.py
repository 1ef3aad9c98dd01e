"""Values that stored work depends on. They come from the first release, and never change."""

import dataclasses
import json
import shutil
import zlib
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import atrpp_jax
from atrpp_jax import default_config
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.storage import absolute
from atrpp_jax.storage.workdir import read_trial
from atrpp_jax.tasks.pairs import draw_pairs
from atrpp_jax.tasks.registry import aids_of, make_task
from atrpp_jax.training.step import training_batch

# For each task's default config: a CRC of its first test rows.
PINNED = {
    "atrpp": 4242114755,
    "pointer_chasing": 3321826051,
    "flipflop": 1220028297,
    "automata": 3064244966,
    "recall": 4042215027,
    "treecall": 3718390940,
}


@pytest.mark.parametrize("task", PINNED)
def test_a_tasks_rows_stay_as_released(task):
    (trial,) = resolve(default_config(task))
    rows = next(make_task(trial.task).batches("test", 0, 8))
    listed = json.dumps([rows.tokens.tolist(), rows.targets.tolist()])
    assert zlib.crc32(listed.encode()) == PINNED[task]


# For each task's default config: CRCs of a training batch, and of each corruption's first pairs.
TRAINING_AND_PAIRS = {
    "atrpp": (2659526984, 3588581095),
    "pointer_chasing": (625832729, 2630397281),
    "flipflop": (201886326, 1929012106),
    "automata": (3766832751, 3844060235),
    "recall": (3049446738, 1950463080),
    "treecall": (1818030630, 4040970208),
}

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


def crc(*arrays):
    return zlib.crc32(json.dumps([np.asarray(array).tolist() for array in arrays]).encode())


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAINING_AND_PAIRS)
def test_training_batches_and_pairs_stay_as_released(name):
    (trial,) = resolve(default_config(name))
    task, config = make_task(trial.task), dataclasses.replace(trial.train, data_seed=0)
    batch = jax.jit(
        lambda: training_batch(task, config, aids_of(trial.task), 3, 100, np.arange(4))
    )()
    parts = []
    for corruption in task.corruptions:
        pairs = draw_pairs(task, "test", corruption, task.scored_hops[-1], 0, 8)
        parts += [pairs.clean.tokens, pairs.corrupted.tokens, pairs.roles]
    assert (crc(batch.tokens, batch.targets, batch.scored), crc(*parts)) == TRAINING_AND_PAIRS[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", MIXERS)
def test_a_mixers_first_weights_and_outputs_stay_as_released(name):
    config = default_config("recall")
    config.task.update(pairs=2, num_keys=4, num_values=5, queries=2)
    config.model.update(name=name, layers=1, width=12, heads=2, mlp_ratio=0)
    config.model.update(state_size=4, conv_width=3, radius=2)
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

    (before,), (after,) = atrpp_jax.load(old), atrpp_jax.run(config, new)
    assert after.name == stored.name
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
