import random
import re

import jax
import numpy as np
import pytest
import scipy.fft
import scipy.linalg
import torch

import atrpp_jax
from atrpp_jax.models.config import ModelConfig
from atrpp_jax.models.pytorch.building import Recipe
from atrpp_jax.models.pytorch.seeds import problem_with_seeds
from tests.references.torch_modules import Scaled

DRAWN_ONCE = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))
STEPS = np.arange(32)
X = np.ones((1, 2, 4), np.float32)


def mixer_of(draw):
    return atrpp_jax.from_torch(lambda width: Scaled(draw()))(ModelConfig(width=4))


def starting_values(draw, seed=0):
    return mixer_of(draw).init(jax.random.key(seed), X, None)["params"]["torch"]["values"]


def problem_with(draw):
    return problem_with_seeds(Recipe(type(mixer_of(draw)), width=4, options=()))


def after(seed, draw):
    return lambda: (seed(0), draw())[1]


def hippo():
    roots = np.sqrt(2 * STEPS + 1)
    return np.tril(np.outer(roots, roots)) - np.diag(STEPS)


def sinusoids():
    angles = STEPS[1:, None] / 1e4 ** (np.arange(8) / 8)
    return np.stack([np.sin(angles), np.cos(angles)], -1).reshape(31, 16)


FIXED_DRAWS = {
    "manual_seed": after(torch.manual_seed, lambda: torch.rand(2)),
    "Generator": lambda: torch.empty(2).uniform_(generator=torch.Generator().manual_seed(5)),
    "signs": lambda: torch.randint(2, (40,), generator=torch.Generator()),
    "numpy.seed": after(np.random.seed, lambda: np.random.rand(16)),
    "default_rng": lambda: np.random.default_rng(1).normal(size=(512, 512)),
    "near the identity": lambda: np.eye(8) + 0.01 * np.random.RandomState(0).randn(8, 8),
    "random.seed": after(random.seed, lambda: [random.random() for _ in range(32)]),
    "on import": DRAWN_ONCE.clone,
}
BY_DESIGN = {
    "zeros": lambda: np.zeros(64),
    "identity": lambda: np.eye(16),
    "typed in": lambda: [0.9, 0.1, 0.99, 0.5],
    "rates": lambda: np.log(STEPS[1:17]),
    "S4D": lambda: -0.5 + 1j * np.pi * STEPS,
    "HiPPO": hippo,
    "S5": lambda: np.linalg.eigh(1j * (np.tril(hippo(), -1) - np.tril(hippo(), -1).T))[1],
    "sinusoids": sinusoids,
    "Fourier": lambda: scipy.linalg.dft(32),
    "cosine": lambda: scipy.fft.dct(np.eye(32), norm="ortho"),
    "overwritten": after(torch.manual_seed, lambda: torch.randn(32).fill_(1)),
}


@pytest.mark.parametrize("name", FIXED_DRAWS)
def test_random_weights_that_ignore_the_seed_are_refused(name):
    assert re.search(r"values \(.*\) from the same random", problem_with(FIXED_DRAWS[name]))


def test_weights_that_no_seed_can_repeat_are_refused():
    mixer = mixer_of(lambda: np.random.default_rng().random(2))
    problem = mixer.mistranslation(mixer.init(jax.random.key(0), X, None), X)
    assert "differently under one seed" in problem


@pytest.mark.parametrize("name", BY_DESIGN)
def test_weights_that_are_constant_by_design_pass(name):
    assert problem_with(BY_DESIGN[name]) is None


@pytest.mark.parametrize("draw", [np.random.rand, random.random], ids=["NumPy", "Python"])
def test_the_global_generators_follow_the_seed_and_are_left_as_they_were(draw):
    before = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    first, again, other = (starting_values(draw, seed) for seed in (0, 0, 1))
    assert first == again != other
    assert before == (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
    )
