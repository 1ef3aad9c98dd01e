"""Runs the entry points as a user does, in a process of their own."""

import csv
import os
import subprocess
import sys
import time
from pathlib import Path

from tests.forks import Fork

ROOT = Path(__file__).parents[1]

# Smaller than `smoke`, and without a signature or a diagnosis.
TINY = [
    "--config=smoke",
    "--config.model.layers=1",
    "--config.task.num_keys=8",
    "--config.signature.pairs=0",
    "--config.eval.diagnose=False",
]

# The quickest to compile, for tests of what surrounds a trial.
FLIPFLOP = [
    *("--config=flipflop", "--config.eval.diagnose=False"),
    *("--config.task.length=16", "--config.model.width=32", "--config.signature.pairs=0"),
    *("--config.eval.examples=64", "--config.eval.sparse_examples=64"),
    *("--config.train.checkpoint_every=20", "--config.train.validation_examples=64"),
]


def start(module, *arguments, devices=None, cwd=None, env=None, within=(), fresh=False):
    """It is a fork, unless it needs a new interpreter: JAX and Python read some settings once."""
    env, arguments = env or {}, list(map(str, arguments))
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **env}
    if devices:
        environment["JAX_NUM_CPU_DEVICES"] = str(devices)
    if not (fresh or within or any(name.startswith(("JAX_", "PYTHON")) for name in env)):
        return Fork(module, arguments, environment, cwd)
    command = [*within, sys.executable, "-m", module, *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, cwd=cwd, text=True, **pipes)


def run(module, *arguments, code=0, **options):
    process = start(module, *arguments, **options)
    try:
        out, error = process.communicate(timeout=1500)
    finally:
        process.kill()
    assert process.returncode == code, error
    assert "Traceback" not in error
    return subprocess.CompletedProcess(process.args, code, out, error)


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


def results(workdir, name="results.csv"):
    with open(Path(workdir) / name, newline="") as file:
        return list(csv.DictReader(file))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
