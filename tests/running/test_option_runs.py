"""A mixer's options in results, and across edits to its code."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import atrpp_jax
from atrpp_jax import InputError, Mixer, storage
from atrpp_jax.running.resolve.overrides import with_overrides
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.running.runner import run_trials
from tests.tasks.own_tasks import Copy
from tests.tasks.test_own_tasks import edited

pytestmark = pytest.mark.slow

CONFIG = {
    "task": {"name": "recall", "pairs": 2, "num_keys": 2, "num_values": 3},
    "model": {"name": "own", "layers": 1, "width": 12, "mlp_ratio": 0},
    "train": {"steps": 0},
    "eval": {"examples": 8},
    "signature": {"pairs": 0},
}
CONSTANTS = {"decay": 0.9, "power": 1}


def decaying(state, x):
    return (CONSTANTS["decay"] * state + x,) * 2


class Own(Mixer):
    gain: float = 1.0
    rate: float = 0.0

    @nn.compact
    def __call__(self, x, carry):
        start = jnp.zeros_like(x[:, 0]) if carry is None else carry
        carry, y = jax.lax.scan(decaying, start, x.swapaxes(0, 1))
        y = nn.Dropout(self.rate, deterministic=not self.has_rng("dropout"))(y.swapaxes(0, 1))
        return nn.Dense(x.shape[-1])(y * self.gain ** CONSTANTS["power"]), carry


def swept(workdir, option="gain", values=(1.0,), **overrides):
    atrpp_jax.register_mixer("own", Own)
    sweep = atrpp_jax.sweep.values(f"model.mixers.own.{option}", values)
    trials = resolve(with_overrides({**CONFIG, "sweep": sweep}, overrides))
    assert run_trials(trials, storage.absolute(workdir)) == 0
    return atrpp_jax.load(workdir)


def test_an_option_is_a_column_even_at_its_default_and_its_values_compete(tmp_path):
    results = swept(tmp_path, "rate", (0.0, 0.1))
    assert set(results.table["model.mixers.own.rate"]) == {0.0, 0.1}
    assert set(results.table.variant) == {"own mixers.own.rate=0.0", "own mixers.own.rate=0.1"}
    assert len(results.select({"model.mixers.own.rate": 0.0, "model.mixers.own.gain": 1})) == 1
    assert atrpp_jax.stats.best(results).table.tried.tolist() == [2]


def test_a_new_value_never_shares_a_source_with_an_unused_one_whose_code_has_changed(
    tmp_path, monkeypatch
):
    swept(tmp_path, values=(1.0, 2.0))
    assert "model.source" not in swept(tmp_path, values=(1.0, 4.0)).table
    monkeypatch.setitem(CONSTANTS, "power", 2)
    table = swept(tmp_path, values=(1.0, 3.0)).table
    source = dict(zip(table["model.mixers.own.gain"], table["model.source"], strict=True))
    assert source[1] == source[2] == source[4] != source[3]


def test_a_constant_that_a_scans_body_reads_is_seen_in_a_live_process(tmp_path, monkeypatch):
    model = atrpp_jax.load_model(*swept(tmp_path).folders.values())
    pairs = model.pairs(count=2)
    monkeypatch.setitem(CONSTANTS, "decay", 0.1)
    with pytest.raises(InputError, match="has changed since loading"):
        model.patch(pairs)
    with pytest.raises(InputError, match="the code of own has changed"):
        swept(tmp_path)


def test_a_task_that_gains_a_field_is_not_pooled_with_its_earlier_self(tmp_path):
    config = {**CONFIG, "task": {"name": "copy"}, "model": {**CONFIG["model"], "name": "lstm"}}
    later = edited(
        __annotations__={"letters": int},
        letters=2,
        sample=lambda self, key, _: self.encode(jax.random.randint(key, (4,), 0, self.letters)),
    )
    for name, kind in (("first", Copy), ("second", later)):
        atrpp_jax.register_task("copy", kind)
        run_trials(resolve(config), storage.absolute(tmp_path / name))
    table = atrpp_jax.load(tmp_path / "first", tmp_path / "second").table
    assert table.variant.nunique() == table.task.nunique() == 2
