import pytest

import atrpp_jax
from atrpp_jax.circuits.registry import CIRCUITS
from atrpp_jax.running.resolve.resolution import resolve
from experiments.config_files import find_config, load_config, shipped_configs
from tests.commands import ROOT, run

STUDIES = [name for name, summary in shipped_configs().items() if summary.startswith("Study:")]
# These trained in the first release, and the ladders' studies have replaced their results.
SUPERSEDED = {"architectures", "depth_hops", "sig_ood", "state_size"}
PUBLISHED = {path.stem for path in (ROOT / "docs/results").glob("*.csv")}
UNPUBLISHED = sorted(set(STUDIES) - PUBLISHED - SUPERSEDED)


@pytest.mark.slow
@pytest.mark.parametrize("name", STUDIES)
def test_the_full_size_passes_a_dry_run(name, tmp_path):
    done = run("experiments.run", f"--config={name}:full", "--dry_run", cwd=tmp_path)
    *_, total = done.stdout.splitlines()
    config = load_config(find_config(f"{name}:full"))
    circuits = sum(entry.get("model.name") in CIRCUITS for entry in config.sweep)  # Each runs once.
    trained = (len(config.sweep) - circuits) * len(config.seeds)
    assert total.startswith(f"{trained + circuits} trials in ")


@pytest.mark.slow
@pytest.mark.parametrize("name", UNPUBLISHED)
def test_a_study_without_published_results_trains_a_few_steps(name, tmp_path):
    config = load_config(find_config(f"{name}:small"))
    trained = [entry for entry in config.sweep if entry.get("model.name") not in CIRCUITS]
    config.update(seeds=(0,), sweep=[trained[len(trained) // 2 - 1], trained[-1]])
    short = {
        "train.steps": 4,
        "train.validation_examples": 8,
        "eval.examples": 8,
        "eval.sparse_examples": 8 if config.eval.sparse_examples else None,
        "signature.pairs": 0,
    }
    table = atrpp_jax.run(config, tmp_path, short).table
    assert set(table["status"]) == {"complete"} and set(table["steps"]) == {4}
    assert table["variant"].nunique() == len(resolve(config)) == 2
    assert "Accuracy on each split" in (tmp_path / "report.html").read_text()


def test_a_study_has_two_sizes():
    with pytest.raises(atrpp_jax.InputError, match="write :small or :full"):
        load_config(find_config(f"{STUDIES[0]}:medium"))
