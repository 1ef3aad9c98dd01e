import sys

import numpy as np
import pytest

from atrpp_jax import storage
from atrpp_jax.interventions import cone
from atrpp_jax.models.registry import SHIPPED
from experiments import doctor, machine_checks
from tests.commands import run

# tests/interventions holds the patchers to a plain loop for every mixer, so one is enough here.
SOME_MODELS = [*machine_checks.CIRCUITS, "gated_deltanet", "transformer, bfloat16"]
SHORTER_DOCTOR = f"""
from atrpp_jax.__main__ import main
from experiments import machine_checks

checks = machine_checks.of_the_models()
machine_checks.of_the_models = lambda: {{name: checks[name] for name in {SOME_MODELS}}}
main()
"""


@pytest.mark.slow
def test_a_healthy_machine_passes_its_checks_and_keeps_no_file(tmp_path):
    (tmp_path / "shorter.py").write_text(SHORTER_DOCTOR)
    printed = run("shorter", "doctor", "--workdir=new", cwd=tmp_path, devices=1).stdout
    rows = [line.split("|") for line in printed.splitlines() if line.startswith("|")][2:]
    found = [(row[1].strip(), row[2].strip()) for row in rows]
    assert found == [(name, "ok") for name in ("devices", "storage", *SOME_MODELS)]
    assert {path.name for path in tmp_path.iterdir()} <= {"shorter.py", "__pycache__"}


@pytest.mark.slow
def test_every_trained_mixer_has_a_check_whose_model_can_be_built():
    for name in SHIPPED.keys() - {"table"}:
        assert name in machine_checks.of_the_models()
        assert machine_checks._first_state(machine_checks._trial(name)).params


def test_each_failure_gets_its_row_and_the_exit_code_says_so(tmp_path, monkeypatch, capsys):
    checks = {"fine": lambda: (True, "a | b"), "broken": lambda: 1 / 0}
    monkeypatch.setattr(machine_checks, "of_the_models", lambda: checks)
    monkeypatch.setattr(doctor, "_compile_quickly_on_cpus", lambda: None)
    monkeypatch.setattr(doctor.jax.config, "update", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["doctor"])
    (tmp_path / "file").touch()
    flags = doctor.argparse.Namespace(hosts=None, config=None, overrides={})
    flags.platform, flags.workdir = "tpu", tmp_path / "file"
    assert doctor.main(flags) == 1
    printed = capsys.readouterr().out
    assert "FAILED: devices, storage, broken," in printed and "| a / b |" in printed
    assert "platform='tpu': JAX runs on 4 cpu device(s)" in printed


def test_a_bucket_is_checked_and_left_as_it_was(bucket):
    assert machine_checks.check_storage(storage.absolute("gs://bucket/run"))[0]
    assert len(bucket.written) > 3 and not bucket.objects


def test_an_error_as_small_as_that_of_tf32_fails(monkeypatch):
    monkeypatch.setattr(machine_checks, "_has_accelerator", lambda: True)
    passed, found = machine_checks.check_mixer("convolution")
    assert passed and "gradient" in found

    def a_little_off(*arguments):
        result = exact(*arguments)
        return result._replace(patched=result.patched + np.float32(1e-3))

    exact = cone.patch_layers
    monkeypatch.setattr(cone, "patch_layers", a_little_off)
    passed, found = machine_checks.check_mixer("convolution")
    assert not passed and "fast patcher 1e-03" in found
