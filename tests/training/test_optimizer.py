"""The optimiser against a NumPy transcription of github.com/KellerJordan/Muon."""

from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest

from atrpp_jax.training.config import TrainConfig
from atrpp_jax.training.optimizer import make_optimizer

RATE, DECAY, BETA, STEPS = 0.02, 0.1, 0.85, 6
# Inputs and outputs. Two share a shape, so a norm that was taken over a whole stack would show.
SHAPES = {"tall": (40, 10), "wide": (10, 25), "fused": (16, 48), "a": (16, 16), "b": (16, 16)}


def newton_schulz(g):
    a, b, c = 3.4445, -4.7750, 2.0315
    x = g.T if g.shape[0] > g.shape[1] else g
    x = x / (np.linalg.norm(x) + 1e-7)
    for _ in range(5):
        square = x @ x.T.conj()
        x = a * x + (b * square + c * square @ square) @ x
    return x.T if g.shape[0] > g.shape[1] else x


def reference_muon(weight, gradients):
    """`SingleDeviceMuon`, on a weight in PyTorch's layout: a row for each output."""
    momentum = np.zeros_like(weight)
    for gradient in gradients:
        momentum = momentum + (1 - BETA) * (gradient - momentum)
        update = newton_schulz(gradient + BETA * (momentum - gradient))
        update *= max(1, gradient.shape[0] / gradient.shape[1]) ** 0.5
        weight = weight * (1 - RATE * DECAY) - RATE * update
    return weight


def drawn(shapes, seed, dtype=np.float32):
    """Matrices whose sizes differ by powers of ten."""
    random = np.random.default_rng(seed)

    def draw(shape):
        imaginary = 1j * random.normal(size=shape) if dtype == np.complex64 else 0
        return random.normal(size=shape) + imaginary

    return {
        name: (draw(shape) * 10.0 ** (index - 2)).astype(dtype)
        for index, (name, shape) in enumerate(shapes.items())
    }


def trained(weights, gradients, optimizer="muon"):
    """After a step of the whole optimiser for each gradient, at a constant rate."""
    config = TrainConfig(
        optimizer=optimizer, learning_rate=RATE, weight_decay=DECAY, momentum=BETA,
        warmup_steps=0, decay_share=0, clip_norm=0,
    )  # fmt: skip

    def in_a_block(matrices):
        return {"blocks_0": {name: {"kernel": x} for name, x in matrices.items()}}

    whole, params = make_optimizer(config, SimpleNamespace(mixers=())), in_a_block(weights)
    state, update = whole.init(params), jax.jit(whole.update)
    for gradient in gradients:
        updates, state = update(in_a_block(gradient), state, params)
        params = optax.apply_updates(params, updates)
    return {name: np.asarray(layer["kernel"]) for name, layer in params["blocks_0"].items()}


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_muon_is_the_reference_over_several_steps(dtype):
    weights = {name: x / abs(x).max() for name, x in drawn(SHAPES, 0, dtype).items()}
    gradients = [drawn(SHAPES, step + 1, dtype) for step in range(STEPS)]
    for name, ours in trained(weights, gradients).items():
        # PyTorch's gradient of a complex weight is the conjugate of JAX's.
        theirs = reference_muon(weights[name].T, [g[name].T.conj() for g in gradients])
        np.testing.assert_allclose(ours, theirs.T, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(("optimizer", "ratio"), [("muon", 1), ("muon_unscaled", 3**-0.5)])
def test_fused_and_separate_projections_take_steps_of_equal_size(optimizer, ratio):
    fused = drawn({"qkv": (64, 192)}, 0)["qkv"]
    gradients = {"qkv": fused, **dict(zip("qkv", np.split(fused, 3, 1), strict=True))}
    steps = trained(jax.tree.map(np.zeros_like, gradients), [gradients], optimizer)
    for name, part in zip("qkv", np.split(steps["qkv"], 3, 1), strict=True):
        # Newton-Schulz leaves singular values only near 1.
        assert np.linalg.norm(part) / np.linalg.norm(steps[name]) == pytest.approx(ratio, rel=0.1)


def test_the_other_two_rules_are_optaxs_without_its_scale_and_with_it():
    weights = jax.tree.map(np.zeros_like, drawn(SHAPES, 0))
    gradients = [drawn(SHAPES, step + 1) for step in range(STEPS)]
    theirs = optax.contrib.muon(RATE, beta=BETA, weight_decay=DECAY)
    expected, state, update = weights, theirs.init(weights), jax.jit(theirs.update)
    for gradient in gradients:
        updates, state = update(gradient, state, expected)
        expected = optax.apply_updates(expected, updates)

    scaled = trained(weights, gradients, "muon_debiased")
    unscaled = trained(weights, gradients, "muon_unscaled")
    for name, (inputs, outputs) in SHAPES.items():
        np.testing.assert_allclose(scaled[name], expected[name], atol=1e-5)
        scale = max(1, outputs / inputs) ** 0.5
        np.testing.assert_allclose(unscaled[name] * scale, expected[name], atol=1e-5)
