import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.commands import ROOT

PACKAGES = {"atrpp_jax", "experiments", "launch"}


@pytest.mark.slow
def test_the_wheel_holds_every_file_of_the_packages_and_nothing_else(tmp_path):
    left_out = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "runs", "build", "stored")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=left_out)
    files = [path for name in PACKAGES for path in (source / name).rglob("*") if path.is_file()]
    expected = {str(path.relative_to(source)) for path in files}
    subprocess.run([sys.executable, "-m", "uv", "build", "--quiet", "--wheel", source], check=True)
    (wheel,) = source.glob("dist/*.whl")
    held = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert held == expected and "atrpp_jax/__init__.pyi" in held
