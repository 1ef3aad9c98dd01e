"""A user's mixer is edited between runs. The stored workdir is never remade."""

import inspect
import re
import shutil

import numpy as np
import pytest

import atrpp_jax
from atrpp_jax import InputError, storage
from atrpp_jax.running.resolve.overrides import with_overrides
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.running.runner import run_trials
from atrpp_jax.running.trial import TrialRun
from experiments.config_files import find_config, load_config
from experiments.entrants import chosen_model
from tests.commands import ROOT, contents

pytestmark = pytest.mark.slow

STORED = ROOT / "tests/stored/own-mixer-format-1"
CODE = (STORED / "config.py").read_text()
OTHER_SCALE = CODE.replace("scale=0.5", "scale=0.9")
WITH_SITE = CODE.replace("jnp.tanh(total),", "Site(name='total')(jnp.tanh(total)),").replace(
    "class RunningSum",
    "class Site(nn.Module):\n    def __call__(self, x): return x\n\nclass RunningSum",
)


@pytest.fixture(scope="module")
def register(tmp_path_factory):
    path = tmp_path_factory.mktemp("code") / "config.py"

    def register(code):
        path.write_text(code)
        return load_config(find_config(str(path)))

    return register


def run(config, workdir, **overrides):
    trials = resolve(with_overrides(config, {"seeds": (0,), "plan.layout": "shared", **overrides}))
    assert run_trials(trials, storage.absolute(workdir)) == 0
    return atrpp_jax.load(workdir)


def change_named_by_refusal(config, workdir, **overrides):
    with pytest.raises(InputError, match="has changed") as refusal:
        run(config, workdir, **overrides)
    return re.search(r"--config.same_code=(\S+)", str(refusal.value))[1]


def loss(results):
    return [stored.score("test", "log_loss") for stored in results]


@pytest.fixture(scope="module")
def trained(register, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("trained")
    run(register(CODE), workdir)
    return workdir


def test_an_edited_constant_is_refused_and_an_added_site_is_not(register, trained):
    before, (folder,) = contents(trained), atrpp_jax.load(trained).folders.values()
    with pytest.raises(InputError, match="code of running_sum has changed"):
        run(register(OTHER_SCALE), trained)
    with pytest.raises(InputError, match="code has changed"):
        atrpp_jax.load_model(folder)
    run(register(WITH_SITE), trained)
    model = atrpp_jax.load_model(folder)
    result = atrpp_jax.patch_module(
        model.module, model.variables, model.pairs(count=1), "blocks_0/mixer/total"
    )
    assert np.isfinite(result.patched).all() and contents(trained) == before


def clipped(limit):
    """No input comes near the limit, so only the program shows the edit."""
    return CODE.replace("jnp.tanh(total),", f"jnp.tanh(jnp.clip(total, -{limit}, {limit})),")


def test_another_program_is_other_code_until_that_very_change_is_vouched_for(register, trained):
    before, (folder,) = contents(trained), atrpp_jax.load(trained).folders.values()
    change = change_named_by_refusal(register(clipped(1000)), trained)
    assert [*run(register(clipped(1000)), trained, same_code=change).folders.values()] == [folder]
    with pytest.raises(InputError, match="same_code=True"):
        atrpp_jax.load_model(folder)
    assert atrpp_jax.load_model(folder, same_code=True).step == 20
    assert change_named_by_refusal(register(clipped(999)), trained, same_code=change) != change
    assert contents(trained) == before


WITH_OPTION = CODE.replace("    @nn.compact", "    gated: bool = False\n\n    @nn.compact").replace(
    "jnp.tanh(total),", "jnp.tanh(total) * (0.7 if self.gated else 1),"
)


@pytest.mark.parametrize(
    ("edited", "versions"),
    [
        (WITH_OPTION, 1),
        (WITH_OPTION.replace("scale=0.5", "scale=0.9"), 2),
        (WITH_OPTION.replace("0.7 if", "0.8 if"), 2),  # The default settings never reach this.
    ],
    ids=["unedited", "constant", "branch"],
)
def test_versions_of_two_sizes_in_two_workdirs_never_compete(register, tmp_path, edited, versions):
    for width, code in ((8, WITH_OPTION), (16, edited)):
        fields = {"model.width": width, "model.mixers.running_sum.gated": True}
        fields["same_code"] = "a hash that was left in the config"
        (trial,) = resolve(with_overrides(register(code), {"seeds": (0,), **fields}))
        TrialRun(trial, storage.absolute(tmp_path / str(width) / "trials/only")).start()
    both = atrpp_jax.load(tmp_path / "8", tmp_path / "16")
    assert len({stored.fields["model.source"] for stored in both}) == versions


def test_seeds_on_both_sides_of_a_vouched_change_are_one_variant(register, trained, tmp_path):
    workdir = shutil.copytree(trained, tmp_path / "run")
    change = change_named_by_refusal(register(clipped(1000)), workdir)
    results = run(register(clipped(1000)), workdir, seeds=(0, 1), same_code=change)
    assert len(results) == 2 and len({stored.variant for stored in results}) == 1


def test_frontier_takes_the_flag_that_vouches():
    assert chosen_model(None, "lstm", {"same_code": "123e45"})["same_code"] == "123e45"


def test_a_constant_edited_in_a_live_process_gives_new_results_and_another_variant(
    register, trained, tmp_path
):
    config, (folder,) = register(CODE), atrpp_jax.load(trained).folders.values()
    model = atrpp_jax.load_model(folder)
    assert loss(run(config, tmp_path / "same")) == loss(atrpp_jax.load(trained))
    mixer = model.module.mixers[0]
    inspect.unwrap(mixer.__call__).__globals__["SETTINGS"].scale = 0.9
    with pytest.raises(InputError, match="changed since loading"):
        model.patch(model.pairs(count=1))
    assert loss(run(config, tmp_path / "edited")) != loss(atrpp_jax.load(trained))
    both = atrpp_jax.load(trained, tmp_path / "same", tmp_path / "edited")
    assert len(both) == len(atrpp_jax.stats.summary(both)) == 2


def test_in_a_sweep_the_edited_mixer_runs_again_beside_its_old_trials(register, tmp_path):
    sweep = [{}, {"model.name": "lstm"}]
    run(register(CODE), tmp_path, sweep=sweep)
    with pytest.warns(UserWarning, match="code of running_sum has changed"):
        results = run(register(OTHER_SCALE), tmp_path, sweep=sweep)
    assert len(set(loss(results.select(model="running_sum")))) == 2 and len(results) == 3
    before = contents(tmp_path)
    for code in (CODE, OTHER_SCALE):
        with pytest.warns(UserWarning, match="earlier code"):
            run(register(code), tmp_path, sweep=sweep)
    assert contents(tmp_path) == before


def test_trials_of_format_1_open_and_resume_if_their_code_is_vouched_for(register, tmp_path):
    workdir = shutil.copytree(STORED, tmp_path / "old")
    finished = next(workdir.glob("trials/*seed0"))
    before = contents(finished / "checkpoints")
    with pytest.raises(InputError, match=r"has changed.*choose another --workdir$"):
        run(register(OTHER_SCALE), workdir)
    with pytest.raises(InputError, match="has changed"):
        atrpp_jax.load_model(finished)
    register(WITH_SITE)
    atrpp_jax.load_model(finished)

    same_code = change_named_by_refusal(register(CODE), workdir)
    resumed = run(register(CODE), workdir, seeds=(0, 1), same_code=same_code)
    assert contents(finished / "checkpoints") == before
    assert len(list(workdir.glob("trials/*"))) == 2
    unbroken = run(register(CODE), tmp_path / "new", seeds=(0, 1))
    assert loss(resumed) == pytest.approx(loss(unbroken), rel=1e-4)
    assert resumed.curves["step"].tolist() == [5, 10, 15, 20] * 2
