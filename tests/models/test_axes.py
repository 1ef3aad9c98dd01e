"""On a CPU, jaxlib 0.10.2 can crash where it sums an array of 7 axes or more."""

import dataclasses

import jax
import numpy as np

from atrpp_jax.models.programs import inner_programs
from tests.builders import random_model
from tests.models.suite import PLAIN, every

MOST_AXES = 5  # A `vmap` over trials or patches makes it 6.


def most_axes_summed(program):
    sums = [step for step in program.eqns if step.primitive.name in ("reduce_sum", "dot_general")]
    here = [operand.aval.ndim for step in sums for operand in step.invars]
    inside = [most_axes_summed(inner) for step in program.eqns for inner in inner_programs(step)]
    return max(here + inside, default=0)


@every(PLAIN, quick=("gla", "kda"))
def test_training_on_long_chunks_sums_only_arrays_of_few_axes(config):
    model, params = random_model(dataclasses.replace(config, chunk_size=64, layers=1))
    tokens = np.zeros((2, 128), np.int32)
    gradient = jax.grad(lambda params: model.apply({"params": params}, tokens).sum())
    assert most_axes_summed(jax.make_jaxpr(gradient)(params).jaxpr) <= MOST_AXES
