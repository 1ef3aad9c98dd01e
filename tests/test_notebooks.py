"""The notebooks, run in this environment, or in one like Colab's if `.ci/colab` has made it."""

import json
import os
import shutil
import subprocess
import sys

import nbclient
import nbformat
import pytest

from experiments import EXAMPLE_RESULTS
from tests import xla_flags
from tests.commands import ROOT

COLAB_PYTHON = os.environ.get("ATRPP_TEST_COLAB")
NOTEBOOKS = ROOT / "experiments/notebooks"
# Colab has imported these before the first cell.
START = "import google.protobuf, matplotlib.pyplot, numpy, pandas, psutil"
LIST_VERSIONS = """
import importlib.metadata, json
print(json.dumps({package.name: package.version for package in importlib.metadata.distributions()}))
"""
# Every cell runs, on fewer examples and for fewer steps.
SMALLER = {
    "count=32": "count=4",
    "count=64": "count=4",
    "arange(64)": "arange(4)",
    "count=512": "count=16",
    "steps=100)": "steps=2)",
    "in (2, 8, 16)": "in (2,)",
    "pairs = 32": "pairs = 8",
    ', "transformer"])': "])",
}


@pytest.fixture
def execute(tmp_path, monkeypatch):
    """Runs a notebook with some text replaced, in a folder to which the source was uploaded."""
    kernel = tmp_path / "kernels/tested"
    kernel.mkdir(parents=True)
    command = [COLAB_PYTHON or sys.executable, "-m", "ipykernel", "-f", "{connection_file}"]
    (kernel / "kernel.json").write_text(json.dumps({"argv": command, "language": "python"}))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    if COLAB_PYTHON:
        monkeypatch.delenv("PYTHONPATH", raising=False)
        monkeypatch.setenv("XLA_FLAGS", xla_flags.for_jaxlib(versions()["jaxlib"]))
        left_out = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "runs", "build")
        shutil.copytree(ROOT, tmp_path / "atrpp-jax", ignore=left_out)

    def figures_drawn(name, replacements):
        notebook = read(name)
        for cell in notebook.cells:
            for old, new in replacements.items():
                cell.source = cell.source.replace(old, new)
        notebook.cells.insert(0, nbformat.v4.new_code_cell(START))
        nbclient.execute(notebook, cwd=str(tmp_path), timeout=900, kernel_name="tested")
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
        return sum("image/png" in output.get("data", ()) for output in outputs)

    return figures_drawn


def read(name):
    return nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4)


def versions():
    listing = [COLAB_PYTHON or sys.executable, "-c", LIST_VERSIONS]
    return json.loads(subprocess.check_output(listing, cwd=NOTEBOOKS))


def changed_since(before):
    now = versions()
    return {name for name, version in before.items() if now.get(name) != version}


@pytest.mark.slow
def test_comparing_uploaded_results_upgrades_nothing(execute, tmp_path):
    before = versions()
    shutil.make_archive(str(tmp_path / "mine"), "zip", EXAMPLE_RESULTS)
    assert execute("compare_signatures", {"RESULTS = EXAMPLE_RESULTS": "RESULTS = 'mine.zip'"}) == 6
    assert not changed_since(before)


@pytest.mark.slow
def test_a_notebook_that_runs_models_upgrades_flax_alone(execute):
    if COLAB_PYTHON:  # As a new runtime finds it.
        subprocess.run([COLAB_PYTHON, "-m", "pip", "uninstall", "-qy", "atrpp-jax"], check=True)
    before = versions()
    assert execute("own_mixer", SMALLER) >= 3
    assert changed_since(before) <= {"flax"}


@pytest.mark.slow
def test_the_notebook_on_two_hops_installs_in_the_same_way_and_runs(execute):
    assert read("two_hops").cells[0].source == read("own_mixer").cells[0].source
    assert execute("two_hops", SMALLER) >= 3


def test_the_first_notebook_compares_sig_within_three_cells():
    assert read("compare_signatures").cells[2].source.endswith("plots.signatures(shown)")


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_missing_source_is_named(path, tmp_path):
    cell = nbformat.read(path, 4).cells[0].source
    bare = subprocess.run([sys.executable, "-IS", "-c", cell], cwd=tmp_path, capture_output=True)
    (line,) = bare.stderr.decode().splitlines()
    assert bare.returncode and line.startswith("SOURCE='./atrpp-jax': nothing is there; upload")
