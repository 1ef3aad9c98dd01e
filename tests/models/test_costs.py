import dataclasses

import jax
import jax.numpy as jnp
import pytest

from atrpp_jax import InputError, default_config, sweep
from atrpp_jax.models import costs
from atrpp_jax.models.backbone import Backbone
from atrpp_jax.models.registry import SHIPPED
from atrpp_jax.running.resolve.assembly import assemble
from atrpp_jax.running.resolve.resolution import resolve
from tests.builders import VOCABULARY, random_tokens, small_config
from tests.models.suite import PLAIN, every


@every(PLAIN, quick=("transformer", "mamba", "lstm"))
def test_flop_counts_of_training_agree_with_xlas_cost_analysis(config):
    check_against_xla(config, training=True)


def test_so_do_those_of_the_forward_pass_alone():
    check_against_xla(PLAIN["mamba2"], training=False)


def check_against_xla(config, training):
    # One chunk holds every write. Unrolling two would drop work that the real scan does.
    writes = 12 * max(mixer.steps_per_token for mixer in Backbone(config, VOCABULARY).mixers)
    model = Backbone(dataclasses.replace(config, layers=1, width=64, chunk_size=writes), VOCABULARY)

    def total(params):
        return jnp.square(model.apply({"params": params}, random_tokens(1, 12))).sum()

    counted = 12 * costs.flops_per_token(model, 12, training)
    with jax.disable_jit():  # This unrolls each scan, whose body XLA would count only once.
        program = jax.make_jaxpr(jax.grad(total) if training else total)(
            costs.parameter_shapes(model)
        )
    lowered = jax.jit(jax.extend.core.jaxpr_as_fun(program)).lower(
        *jax.tree.leaves(costs.parameter_shapes(model))
    )
    assert counted == pytest.approx(lowered.cost_analysis()["flops"], rel=0.03)


@pytest.mark.parametrize(
    ("measure", "names"),
    [
        ("parameters", list(SHIPPED)),
        ("flops", ["transformer", "mamba", "lstm", "gla"]),
    ],
)
def test_matching_comes_within_five_percent(measure, names):
    config = default_config()
    config.match, config.model.layers = measure, 1
    config.sweep = sweep.values("model.name", names)
    models = [assemble(trial.task, trial.model).model for trial in resolve(config)]
    cost = (
        costs.parameter_count if measure == "parameters" else lambda m: costs.flops_per_token(m, 57)
    )
    assert models[0].config.width == 64 and len({model.config.width for model in models}) > 1
    assert [cost(model) / cost(models[0]) for model in models] == pytest.approx(
        [1] * len(names), abs=0.05
    )


def test_a_match_that_cannot_be_met_is_refused():
    config = default_config()
    config.match, config.sweep = "parameters", [{"model.name": "mamba2", "model.layers": 2}]
    config.model.update(width=16, heads=16, mlp_ratio=0)
    with pytest.raises(InputError, match="off by"):
        resolve(config)


@pytest.mark.parametrize(("name", "layers"), [("transformer", 4), ("mamba2+window", 7)])
def test_a_deep_models_costs_are_those_of_tracing_all_of_it(name, layers):
    model = Backbone(small_config(name, layers=layers), VOCABULARY)
    shapes = costs.parameter_shapes(model)
    assert costs.parameter_count(model) == sum(leaf.size for leaf in jax.tree.leaves(shapes))
    assert costs.flops_per_token(model, 12) == costs._traced_flops(model, 12, True) / 12
