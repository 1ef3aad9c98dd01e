"""`atrpp doctor --config` and `--dry_run`, on a user's own code."""

import pytest

from tests.commands import run

pytestmark = pytest.mark.slow

CONFIG = """
import flax.linen as nn
import jax.numpy as jnp

import atrpp_jax


class Mine(atrpp_jax.Mixer):
    @nn.compact
    def __call__(self, x):
        gain, spare = self.param("gain", nn.zeros, ()), self.param("spare", nn.ones, ())
        return atrpp_jax.Site(name="terms")({terms}).cumsum(1)


atrpp_jax.register_mixer("mine", Mine)


def get_config():
    config = atrpp_jax.default_config("flipflop")
    config.task.length = 8
    config.model.update(name="mine", layers=1, width=8)
    return config
"""


def command(name, terms, folder, *flags, code=0):
    (folder / "mine.py").write_text(CONFIG.format(terms=terms))
    return run("atrpp_jax", name, "--config=mine.py", *flags, cwd=folder, code=code, devices=1)


def test_the_doctor_says_what_a_sound_mixer_has_and_lacks(tmp_path):
    done = command("doctor", "gain * x", tmp_path)
    assert "no gradient reaches spare |" in done.stdout and "| terms |" in done.stdout
    assert "All 3 checks passed" in done.stdout and "note: mine has no carry" in done.stderr


def test_the_doctor_checks_a_mixer_with_no_config_whatever_its_label(tmp_path):
    (tmp_path / "mine.py").write_text(CONFIG.format(terms="gain * x").partition("def get_")[0])
    flags = "--config=mine.py", "--config.label=other"
    assert "mine: contract" in run("atrpp_jax", "doctor", *flags, cwd=tmp_path, devices=1).stdout


def test_the_doctor_finds_a_gradient_that_would_end_the_first_step(tmp_path):
    printed = command("doctor", "jnp.sqrt(gain**2) * x", tmp_path, code=1).stdout
    assert "NaN or infinity in the gradient of gain" in printed


def test_a_dry_run_refuses_a_mixer_that_sees_the_future_as_a_run_does(tmp_path):
    for flags in (["--dry_run"], []):
        assert "is not causal" in command("run", "x[:, ::-1]", tmp_path, *flags, code=2).stderr
    assert not (tmp_path / "runs").exists()
