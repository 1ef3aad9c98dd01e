import pytest

from atrpp_jax.running.resolve.overrides import with_overrides
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.tasks.registry import make_task
from experiments.config_files import find_config, load_config, shipped_configs
from tests.commands import results, run


@pytest.mark.parametrize(
    "name", [*shipped_configs(), "automata:C2xC2", "recall:treecall", "leaderboard:lstm"]
)
def test_a_shipped_config_resolves_and_has_every_split(name):
    trials = resolve(load_config(find_config(name)))
    missing = {split for trial in trials for split in make_task(trial.task).missing_splits}
    few_types = ("extensions", "hops", "cures", "memory_controls")
    lacks_one = name.endswith(("_ladder", "_frontier")) or name in few_types
    if name == "published_mqar":  # Its source tests at the training length alone.
        assert missing == {"length"}
    else:
        assert trials and missing == ({"heldout_bindings"} if lacks_one else set())


@pytest.mark.parametrize("name", [name for name in shipped_configs() if "published" in name])
def test_a_published_result_has_the_same_task_and_model_size_at_either_budget(name):
    cpu, full = (resolve(load_config(find_config(source))) for source in (name, f"{name}:full"))
    sizes = [
        {(trial.task, trial.model.name, trial.model.layers, trial.model.width) for trial in trials}
        for trials in (cpu, full)
    ]
    assert sizes[0] == sizes[1] and cpu != full


@pytest.mark.slow
def test_the_certificates_come_out_as_documented(tmp_path):
    """Through the command, for two circuits. tests/interventions measures the other four."""
    two = [{"model.name": name} for name in ("pointer_jumping", "streaming_table")]
    assert all(entry in load_config(find_config("certificates")).sweep for entry in two)
    flags = ["--config=certificates:1", f"--config.sweep={two}", "--config.task.max_nodes=8"]
    flags += ["--config.signature.pairs=8", "--config.eval.examples=128"]
    run("experiments.run", *flags, f"--workdir={tmp_path}", devices=1)
    columns = ("model", "errors", "mechanism", "binding", "store", "program")
    assert {tuple(map(row.get, columns)) for row in results(tmp_path)} == {
        ("pointer_jumping", "0", "bind_then_read", "residual", "cache", "key0 key1 answer"),
        ("streaming_table", "0", "direct_retrieval", "in_mixer", "state", "key0 key1 answer"),
    }


@pytest.mark.parametrize(
    "overrides",
    [
        {"model.name": "mamba2+transformer"},
        {"model.name": "pointer_jumping"},
        {"task.max_nodes": 48, "task.hops": (1, 2, 3, 4, 5, 6)},
        {"task.max_nodes": 12, "task.hops": (2,)},
    ],
)
def test_the_flagships_ladder_follows_its_flags(overrides):
    config = with_overrides(load_config(find_config("atrpp")), overrides)
    (trial,) = resolve(config)
    assert trial.task.rung_records[-1] == config["task"]["max_nodes"]
    assert set(trial.task.rung_hops) == set(config["task"]["hops"])
