import json
import shutil

import pytest

from experiments import EXAMPLE_RESULTS


@pytest.fixture
def workdir(tmp_path):
    """A copy of the shipped results of `quickstart`."""
    return shutil.copytree(EXAMPLE_RESULTS, tmp_path / "run")


def edit(path, change):
    values = json.loads(path.read_text())
    change(values)
    path.write_text(json.dumps(values))


def trial_files(workdir, pattern="trial.json"):
    return sorted(workdir.glob(f"trials/*/{pattern}"))
