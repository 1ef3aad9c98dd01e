import pytest

from tests import commands

SWEEP = """
import time
import jax.extend
from atrpp_jax import ahead, default_config
from atrpp_jax.running import compiled_programs

compiled_programs._MOST_KEPT = 0  # Three such small models would not reach the usual limit.

def get_config():
    config = default_config()
    config.task = {"name": "flipflop", "length": 16}
    config.model.update(layers=1, heads=1, mlp_ratio=0)
    config.train.update(steps=1, batch_size=4, validation_examples=8, optimizer="adamw")
    config.eval.update(examples=8, sparse_examples=8)
    config.signature.pairs = 0
    config.sweep = [{"model.width": width} for width in (8, 12, 16)]
    return config

def on_metrics(trial, metrics):
    while ahead.is_compiling():  # So that the next model's programs always count.
        time.sleep(0.05)
    print("programs", len(jax.extend.backend.get_backend().live_executables()))
"""


@pytest.mark.slow
def test_a_sweep_holds_no_more_programs_at_its_last_model_than_at_its_first(tmp_path):
    (tmp_path / "widths.py").write_text(SWEEP)
    flags = [f"--config={tmp_path}/widths.py", f"--workdir={tmp_path}/run"]
    lines = commands.run("experiments.run", *flags).stdout.splitlines()
    first, second, last = (int(line.split()[1]) for line in lines if line.startswith("programs"))
    assert 0 < last <= second <= first
