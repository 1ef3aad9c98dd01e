import pytest

from atrpp_jax import InputError, default_config, sweep
from atrpp_jax.running.plan import Machine, describe, make_plan
from atrpp_jax.running.resolve.overrides import with_overrides
from atrpp_jax.running.resolve.resolution import resolve

POD = Machine(workers=4, devices=4, joined=True, is_cpu=False, memory=8 * 2**30)
RATES = sweep.random({"train.learning_rate": sweep.log_uniform(1e-4, 1e-1)}, 32)


def plan(overrides, machine=POD):
    trials = resolve(with_overrides(default_config(), {"model.layers": 1, **overrides}))
    groups = make_plan(trials, machine)
    assert sorted(trial.identity for group in groups for trial in group.trials) == sorted(
        trial.identity for trial in trials
    )
    return groups


def test_trials_that_differ_in_numbers_share_a_program_and_fill_every_device():
    numbers = [
        {**rate, "train.weight_decay": index / 50, "train.steps": 9 + index}
        for index, rate in enumerate(RATES)
    ]
    groups = plan({"sweep": numbers, "seeds": (0, 1)})
    assert len({group.program for group in groups}) == 1
    assert [
        (group.worker, group.layout.shared_by, group.layout.per_device) for group in groups
    ] == [(n, "none", 4) for n in range(4)]
    assert "64 trials in 4 groups" in describe(groups, POD)
    (trial, *_), length = groups[0].trials, groups[0].program.task.sequence_length("train")
    assert f"a state of {2 * trial.model.width * length:,} numbers" in describe(groups, POD)


def test_trials_of_other_shapes_do_not():
    shapes = [{"model.width": 32}, {"train.batch_size": 16}, {"train.optimizer": "adamw"}, {}]
    assert len({group.program for group in plan({"sweep": shapes})}) == 4


def test_one_trial_is_shared_by_every_host():
    (group,) = plan({})
    assert group.layout.spans_hosts
    with pytest.raises(InputError, match="16 devices cannot share it"):
        plan({"train.batch_size": 24})


def test_the_memory_budget_bounds_a_pack_and_the_plan_can_be_overridden():
    one = POD._replace(workers=1, joined=False)
    (roomy,), (tight,) = (
        plan({"sweep": RATES, "plan.memory_gb": budget}, one) for budget in (8, 0.05)
    )
    assert roomy.layout.per_device == 8 > tight.layout.per_device and tight.memory <= 0.05 * 2**30
    (forced,) = plan({"sweep": RATES, "plan.layout": "shared", "plan.trials_per_device": 3}, one)
    assert (forced.layout.shared_by, forced.layout.per_device) == ("devices", 3)


def test_a_cpu_packs_only_tiny_trials():
    cpu = Machine(workers=1, devices=1, joined=False, is_cpu=True, memory=2 * 2**30)
    small = {"sweep": RATES, "model.width": 16, "train.batch_size": 16}
    (alone,), (packed,) = (plan(small | more, cpu) for more in ({}, {"train.batch_size": 1}))
    assert alone.layout.per_device == 1 < packed.layout.per_device


def test_a_longer_random_search_keeps_its_earlier_draws():
    fields = {
        "model.name": sweep.choice(["lstm", "mamba"]),
        "train.learning_rate": sweep.log_uniform(1e-4, 1e-1),
    }
    longer = sweep.random(fields, 400)
    assert [{"train.learning_rate": entry["train.learning_rate"]} for entry in longer[:32]] == RATES
    assert sum(entry["train.learning_rate"] < 1e-3 for entry in longer) == pytest.approx(
        133, abs=30
    )


def test_zip_pairs_entries_and_refuses_unequal_lengths():
    assert sweep.zip(sweep.values("a", (1, 2)), sweep.values("b", (3, 4))) == [
        {"a": 1, "b": 3},
        {"a": 2, "b": 4},
    ]
    with pytest.raises(InputError, match="one length"):
        sweep.zip(sweep.values("a", (1, 2)), sweep.values("b", (3,)))
