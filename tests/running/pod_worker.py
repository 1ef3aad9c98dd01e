"""One host of a pod of CPU devices. It trains its trials for three steps, or only lowers that."""

import json
import sys

import jax
import numpy as np

from atrpp_jax import default_config, sweep
from atrpp_jax.running import hosts
from atrpp_jax.running.plan import Machine, make_plan
from atrpp_jax.running.resolve.overrides import with_overrides
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.tasks.registry import aids_of
from atrpp_jax.training.engine import Engine, Layout, Stretch, dispatcher
from atrpp_jax.training.feed import Fed
from atrpp_jax.training.program import Program, hyperparameters_of
from atrpp_jax.training.step import initial_state
from tests import builders


def trials(models):
    rates = sweep.random({"train.learning_rate": sweep.log_uniform(1e-4, 1e-1)}, 20 // len(models))
    fields = {
        "sweep": sweep.product(sweep.values("model.name", models), rates),
        "seeds": tuple(range(50)),
        "task.length": 8,
        "model.layers": 1,
        "model.width": 8,
        "model.heads": 1,
        "train.batch_size": 256,
        "train.optimizer": "adamw",
        "signature.pairs": 0,
    }
    return resolve(with_overrides(default_config("flipflop"), fields))


def train_own_share(address):
    hosts.join(address)
    machine = Machine.here()._replace(is_cpu=False)  # So that it packs as an accelerator would.
    groups = make_plan(trials(["transformer"]), machine)
    (group,) = [group for group in groups if group.worker == jax.process_index()]
    program = group.program
    stretches = [
        Stretch(
            initial_state(program, trial.seed),
            hyperparameters_of(trial.train, trial.seed, aids_of(trial.task)),
            3,
        )
        for trial in group.trials
    ]
    states, _ = Engine(program, group.layout).advance(stretches)
    hosts.wait_for_all()
    losses = zip(group.trials, states, strict=True)
    return {str(trial.identity): float(state.totals.loss) for trial, state in losses}


def lower_for_a_tpu():
    """For each layout, how many devices the step is for, and whether they exchange anything."""
    trial, found = trials(["transformer"])[0], {}
    program = Program.of(trial.assembly.task, trial.assembly.model, trial.train)
    batches = jax.tree.map(lambda x: x[None], builders.blank_batch(program))
    fed = Fed(batches, *np.zeros((3, 1), np.int32))
    one = initial_state.eval_shape(program, 0), hyperparameters_of(trial.train, 0), fed
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((256, 4, *x.shape), x.dtype), one)
    for shared_by in ("none", "hosts"):
        step = dispatcher(program, Layout(shared_by, 4))
        lowered = jax.export.export(step, platforms=["tpu"])(*shapes)
        found[shared_by] = lowered.nr_devices, "all_reduce" in lowered.mlir_module()
    return found


if __name__ == "__main__":
    print(json.dumps(train_own_share(sys.argv[1]) if sys.argv[1:] else lower_for_a_tpu()))
