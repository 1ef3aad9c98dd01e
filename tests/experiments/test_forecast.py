import numpy as np
import pandas as pd
import pytest

import atrpp_jax
from experiments import EXAMPLE_RESULTS, forecast, invariances
from tests import builders, solver

GRID = invariances.Grid(types=16, rows=4)


def test_a_twin_has_the_same_answer_and_could_be_a_training_example():
    task, rng = builders.task(hops=(1, 2), max_nodes=12), np.random.default_rng(0)
    changed = np.zeros(3)
    for row, answers in solver.rows(task, task.examples("test", 0, 64)):
        (answer,) = answers.values()
        twins = [
            invariances.with_other_types(row, answer, GRID, rng),
            invariances.in_another_order(row, rng),
            invariances.with_other_keys(row, rng),
        ]
        for twin in map(solver.read, twins):
            assert twin.answers == answers and twin.is_tree
            assert sorted(int(name) % 4 for name in set(twin.type.values())) == [0, 1, 2, 3]
        changed += [twin != row for twin in twins]
    assert (changed == 64).all()


@pytest.mark.slow
def test_the_measures_find_what_a_circuit_holds(tmp_path):
    """Before its last block, one holds the parent's key and the other that parent's place."""
    config = atrpp_jax.default_config()
    config.eval.examples, config.signature.pairs = 16, 0
    config.sweep = [{"model.name": name} for name in ("pointer_jumping", "position_lookup")]
    by_key, by_place = (
        invariances.measure(atrpp_jax.load_model(stored.folder), GRID, count=64)
        for stored in atrpp_jax.run(config, tmp_path)
    )
    unmoved = dict.fromkeys(by_key, 0)
    assert by_key == pytest.approx(unmoved | {"keys_move_query": 1}, abs=0.1)
    assert min(by_place["order_move_query"], by_place["place_share"]) > 0.7
    assert by_place["keys_move_query"] < 0.5 and by_place["order_move_margin"] < 1e-3


def population(seed, effect):
    """Twenty architectures. `effect` is that of one measure among nine on the split's accuracy."""
    rng = np.random.default_rng(seed)
    architecture = np.repeat(np.arange(20), 10)
    names = [
        *forecast.BASELINE,
        "has_absolute_positions",
        *(f"sig_{n}" for n in range(8)),
        "twin_a",
    ]
    shape = len(architecture), len(names)
    values = rng.normal(size=(20, len(names)))[architecture] + rng.normal(size=shape)
    models = pd.DataFrame(values, columns=names)
    noise = rng.normal(size=20)[architecture] + rng.normal(size=len(architecture))
    length = 0.5 + 0.02 * (effect * models["twin_a"] + noise)
    return models.assign(architecture=architecture, half=1 + architecture % 2, length=length)


@pytest.mark.parametrize(("effect", "least", "most"), [(0, 0, 1), (3, 10, 10)])
def test_a_rival_wins_only_if_it_knows_something(effect, least, most):
    tables = [pd.DataFrame(forecast.forecasts(population(n, effect), "length")) for n in range(10)]
    wins = sum(table.set_index("predictor")["high"] < 1 for table in tables)
    assert least <= wins["with Sig and invariances"] <= most and wins["with Sig"] <= 1


def test_the_second_half_plays_no_part_in_the_choice():
    models = population(0, effect=3)
    scrambled = models.assign(length=models["length"].where(models["half"] == 1, models["sig_3"]))
    chosen = [
        [row["features"] for row in forecast.forecasts(table, "length")]
        for table in (models, scrambled)
    ]
    assert chosen[0] == chosen[1] and chosen[0][-1].startswith("twin_a")


def test_another_studys_workdir_is_refused():
    with pytest.raises(atrpp_jax.InputError, match="give a workdir of --config=sig_ood"):
        forecast.measured_models(EXAMPLE_RESULTS)
