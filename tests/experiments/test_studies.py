import pytest

import atrpp_jax
from atrpp_jax.circuits.registry import CIRCUITS
from experiments.config_files import find_config, load_config, shipped_configs
from tests.commands import run

STUDIES = [name for name, summary in shipped_configs().items() if summary.startswith("Study:")]


@pytest.mark.slow
@pytest.mark.parametrize("name", STUDIES)
def test_the_full_size_passes_a_dry_run(name, tmp_path):
    done = run("experiments.run", f"--config={name}:full", "--dry_run", cwd=tmp_path)
    *_, total = done.stdout.splitlines()
    config = load_config(find_config(f"{name}:full"))
    circuits = sum(entry.get("model.name") in CIRCUITS for entry in config.sweep)  # Each runs once.
    trained = (len(config.sweep) - circuits) * len(config.seeds)
    assert total.startswith(f"{trained + circuits} trials in ")


def test_a_study_has_two_sizes():
    with pytest.raises(atrpp_jax.InputError, match="write :small or :full"):
        load_config(find_config(f"{STUDIES[0]}:medium"))
