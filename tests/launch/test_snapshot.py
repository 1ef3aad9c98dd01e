import json
import os
import subprocess
import sys
import tarfile
import types

import pytest

from launch import imports
from tests.commands import ROOT

CONFIG = """
import os
from pathlib import Path

import atrpp_jax
from lab import mixers


def get_config(width):
    atrpp_jax.register_mixer("mine", mixers.Mine)
    config = atrpp_jax.default_config("automata")
    config.task.table = atrpp_jax.read_table("tables/mine.csv")
    config.model.update(name="mine", width=int(width))
    config.label = os.environ.get("LABEL", "")
    Path(".secret").exists() and Path(".secret").read_text()
    return config


def on_metrics(trial, metrics):
    import sympy
"""
MIXERS = """
import flax.linen as nn

import atrpp_jax

from .sizes import SCALE


class Mine(atrpp_jax.Mixer):
    @nn.compact
    def __call__(self, x, carry):
        import lazily_imported

        return nn.Dense(x.shape[-1])(x) * SCALE * lazily_imported.ONE, None
"""
PACK = """
import json, sys
from pathlib import Path

from atrpp_jax.running.resolve.resolution import resolve
from experiments.config_files import find_config, load_config
from experiments.flag_values import with_flags
from launch import imports, pod_scripts, snapshot
from launch.job import Job

with imports.watching() as seen:
    file = find_config(sys.argv[1])
    trials = resolve(config := with_flags(load_config(file), {}))
if sys.argv[2:]:
    copy = snapshot.take(file, config, seen)
    copy.check(from_copied_folder=True)
    pod_scripts.write_archive(Job(file, [], None, trials, "", None), copy, Path(sys.argv[2]))
print(json.dumps([[*trial.identity, trial.label] for trial in trials]))
"""


def python(*arguments, cwd, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_archive_gives_the_same_trials_where_none_of_the_users_files_are(tmp_path):
    home, pod = tmp_path / "home", tmp_path / "pod"
    files = {
        "project/configs/mine.py": CONFIG,
        "project/configs/lazily_imported.py": "ONE = 1",
        "project/tables/mine.csv": "0,1\n1,0\n",
        "project/.secret": "a key",
        "project/unread.csv": "0",
        "elsewhere/lab/__init__.py": "",
        "elsewhere/lab/mixers.py": MIXERS,
        "elsewhere/lab/sizes.py": "SCALE = 0.5",
    }
    for name, text in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    settings = {"LABEL": "at submission", "PYTHONPATH": f"{ROOT}:{home}/elsewhere"}
    archive = tmp_path / "job.tar.gz"
    here = python("-c", PACK, "configs/mine.py:32", archive, cwd=home / "project", **settings)

    home.rename(tmp_path / "gone")
    with tarfile.open(archive) as packed:
        packed.extractall(pod, filter="data")
    copied_home = pod / "snapshot/files" / home.relative_to("/")
    copied = {str(path.relative_to(copied_home)) for path in copied_home.rglob("*.*")}
    assert copied == files.keys() - {"project/.secret", "project/unread.csv"}
    assert "\nsympy==" in (pod / "requirements.txt").read_text()
    there = python("-c", PACK, pod / "snapshot/submitted.py", cwd=copied_home / "project")
    assert there == here and json.loads(there)[0][2] == "at submission"


@pytest.mark.parametrize(
    ("origin", "travels"),
    [
        ({"url": "file:///home/conda/feedstock_root/work", "dir_info": {}}, []),
        ({"url": ROOT.as_uri(), "dir_info": {}}, ["einops"]),
        ({"url": "ssh://git.example/lab", "vcs_info": {}}, ["einops"]),
    ],
)
def test_an_installed_library_travels_only_if_it_is_plain_python_from_a_source_of_ones_own(
    monkeypatch, origin, travels
):
    library = types.SimpleNamespace(read_text=lambda name: json.dumps(origin))
    monkeypatch.setattr(imports, "_libraries_with", lambda name: [library])
    assert list(filter(imports._is_own, ["einops", "numpy"])) == travels
