"""Lowering catches operations that a platform lacks. It does not run them."""

import dataclasses
import re
from functools import partial

import jax
import numpy as np
import pytest

from atrpp_jax.models.backbone import Backbone
from atrpp_jax.training.config import TrainConfig
from atrpp_jax.training.program import Program, hyperparameters_of
from atrpp_jax.training.step import initial_state, train_step
from tests import builders
from tests.interventions.lowering import compiled_parts
from tests.models.suite import OPTIONS, PLAIN, every

# One model holds every mixer, so that the optimiser is traced once for them all.
EVERY_MIXER = builders.small_config("+".join(PLAIN), layers=len(PLAIN), radius=3, mlp_ratio=0)
MODELS = {"transformer": PLAIN["transformer"], "every mixer": EVERY_MIXER}


def lowered(function, *arguments):
    """It raises an error if either platform lacks an operation, or would call back to the host."""
    return jax.export.export(jax.jit(function), platforms=["tpu", "cuda"])(*arguments).mlir_module()


def product_types(module):
    """The element type of the left operand of each matrix product."""
    return set(re.findall(r"dot_general.*: \(tensor<(?:\d+x)*(\w+)>", module))


@pytest.mark.parametrize(
    "function",
    [jax.scipy.linalg.schur, lambda x: jax.pure_callback(np.sin, jax.typeof(x), x)],
    ids=["an operation of CPUs alone", "a call into NumPy"],
)
def test_lowering_refuses_what_an_accelerator_cannot_run(function):
    jax.jit(function)(np.eye(2, dtype=np.float32))
    with pytest.raises((NotImplementedError, ValueError)):
        lowered(function, np.eye(2, dtype=np.float32))


@every(MODELS | OPTIONS, quick=("transformer",))
def test_the_training_step_and_both_patchers_lower_for_tpu_and_cuda(config, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")  # Takes the accelerators' paths.
    config = dataclasses.replace(config, width=16)  # Shares no trace with other tests.
    task, built, _ = builders.assembled({"queries": 2})
    model, train = (
        Backbone(config, built.vocabulary),
        TrainConfig(batch_size=4, precision="bfloat16"),
    )
    program = Program.of(task, model, train)
    state = initial_state.eval_shape(program, 0)
    step = lowered(
        partial(train_step, program),
        hyperparameters_of(train, 0),
        state,
        builders.blank_batch(program),
    )
    assert "bf16" in product_types(step)

    for patcher in compiled_parts(model):
        assert product_types(lowered(patcher, state.params)) == {"f32"}


@every(MODELS | {name: OPTIONS[name] for name in ("tuned", "looped")}, quick=("transformer",))
def test_float32_training_asks_for_full_precision_in_every_product(config, monkeypatch):
    """The tests' own default, `highest`, would hide a product that asks for nothing."""
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    task, built, _ = builders.assembled({"queries": 2})
    model = Backbone(dataclasses.replace(config, width=16), built.vocabulary)
    train = TrainConfig(batch_size=4, precision="float32")
    program = Program.of(task, model, train)
    with jax.default_matmul_precision("default"):
        state = initial_state.eval_shape(program, 0)
        step = lowered(
            partial(train_step, program),
            hyperparameters_of(train, 0),
            state,
            builders.blank_batch(program),
        )
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", step)
    assert products and all(product.count("HIGHEST") == 2 for product in products)


def step_for_cuda(model_config, train):
    task, built, _ = builders.assembled({"queries": 2})
    model = Backbone(dataclasses.replace(model_config, width=16), built.vocabulary)
    program = Program.of(task, model, train)
    inputs = hyperparameters_of(train, 0), initial_state.eval_shape(program, 0)
    inputs += (builders.blank_batch(program),)
    return for_cuda(partial(train_step, program), *inputs)


def for_cuda(function, *arguments):
    return jax.export.export(jax.jit(function), platforms=["cuda"])(*arguments).mlir_module()


def unordered_scatters(module):
    """Those that XLA may turn into a slow loop, when it is told to sum in a fixed order."""
    scatters = re.findall(r'stablehlo.scatter".*?\}\) : \(tensor<.*?>', module, re.S)
    return [scatter for scatter in scatters if "unique_indices = true" not in scatter]


def test_the_gradient_of_plain_indexing_is_an_unordered_scatter():
    gradient = jax.grad(lambda table, rows: table[rows].sum())
    assert unordered_scatters(for_cuda(gradient, np.ones(4, np.float32), np.zeros(3, np.int32)))


@every(MODELS | {name: OPTIONS[name] for name in ("canon", "looped")}, quick=("transformer",))
def test_training_on_a_gpu_has_no_unordered_scatter(config, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")  # Takes the accelerators' paths.
    train = TrainConfig(batch_size=4, optimizer="adamw")
    assert not unordered_scatters(step_for_cuda(config, train))


def test_default_training_on_a_gpu_uses_its_matrix_units():
    config = builders.small_config("transformer", layers=1, positions="learned")
    step = step_for_cuda(config, TrainConfig(batch_size=4, optimizer="adamw"))
    assert set(re.findall(r"precision = \[(.*?)\]", step)) == {"HIGH, HIGH"}
    assert not unordered_scatters(step)
