"""The pod must be able to install what the launcher has."""

import argparse
import importlib.metadata
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from launch import pod_scripts, tpu_checks

JOB = SimpleNamespace(trials=[], workdir="gs://bucket/run")
COPY = SimpleNamespace(needs=SimpleNamespace(libraries=set()))


@pytest.mark.parametrize("minor", [11, 13, 14])
def test_uv_is_asked_for_the_launchers_python_and_no_other(tmp_path, monkeypatch, minor):
    programs = tmp_path / "tools/bin"
    programs.mkdir(parents=True)
    for name, script in {"python3": "true", "uv": 'echo "$@"'}.items():
        (programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (programs / name).chmod(0o755)
    with monkeypatch.context() as patched:
        patched.setattr(sys, "version_info", (3, minor, 2))
        setup = pod_scripts.default_setup()
    path = {"PATH": f"{programs}:{os.defpath}"}
    words = subprocess.check_output(["sh", "-c", setup], cwd=tmp_path, env=path, text=True).split()
    assert words[words.index("--python") + 1] == f"3.{minor}"


def test_a_nightly_is_refused_unless_the_user_installs_it(monkeypatch):
    default, own = argparse.Namespace(setup=None), argparse.Namespace(setup="./install")
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.12.1+cuda13")
    assert tpu_checks.obstacle(JOB, default, COPY) is None
    assert "jax[tpu]==0.12.1" in pod_scripts.requirements(JOB, COPY)
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.13.0.dev20270101")
    assert "cannot fetch jax[tpu]==0.13.0.dev" in str(tpu_checks.obstacle(JOB, default, COPY))
    assert tpu_checks.obstacle(JOB, own, COPY) is None
