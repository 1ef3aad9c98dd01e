"""The shapes that every part of the benchmark uses."""

from __future__ import annotations

import dataclasses
import itertools
import math
from functools import partial
from typing import Any

import jax
import numpy as np

from atrpp_jax import devices
from atrpp_jax.interventions.pairs import Pairs
from atrpp_jax.interventions.protocol import SignatureConfig
from atrpp_jax.interventions.signature.measurement import Condition, measure
from atrpp_jax.interventions.signature.patching import patcher
from atrpp_jax.models import costs
from atrpp_jax.models.backbone import Backbone, Params
from atrpp_jax.models.config import ModelConfig
from atrpp_jax.running.resolve.assembly import assemble
from atrpp_jax.tasks.built import BuiltTask
from atrpp_jax.tasks.config import TaskConfig
from atrpp_jax.tasks.registry import parse_task
from atrpp_jax.training.config import TrainConfig
from atrpp_jax.training.engine import Engine, Layout, Stretch
from atrpp_jax.training.program import Program, hyperparameters_of
from atrpp_jax.training.sampling import Sampler, order_of
from atrpp_jax.training.step import initial_state, train_step

BATCH = 32
# 32 records and one query are 99 tokens.
TASK = parse_task({"max_nodes": 32, "min_nodes": 32, "num_keys": 64, "queries": 1})
LONG_TASK = parse_task({"name": "flipflop", "length": 1024})
_SIZES: dict[str, Any] = {"layers": 4, "width": 128, "heads": 4, "shared_embeddings": False}
TRANSFORMER = ModelConfig(name="transformer", mlp_ratio=4.0, rope_base=10_000.0, **_SIZES)
MAMBA = ModelConfig(name="mamba", mlp_ratio=0.0, expand=2, state_size=16, **_SIZES)
MAMBA2 = dataclasses.replace(MAMBA, name="mamba2")
GATED_DELTANET = ModelConfig(name="gated_deltanet", mlp_ratio=0.0, expand=2, **_SIZES)


def prepare_jax(trials: int = 1) -> None:
    """Call it before JAX starts. Programs are always compiled anew, so that this can be timed."""
    jax.config.update("jax_enable_compilation_cache", False)
    devices.use_cpu_cores([BATCH], trials)


def build(
    config: ModelConfig, task_config: TaskConfig = TASK
) -> tuple[BuiltTask, Backbone, Params]:
    """A task, and an untrained model for it."""
    task, model, _ = assemble(task_config, config)
    params = jax.jit(model.init)(jax.random.key(0), np.zeros((1, 2), np.int32))["params"]
    return task, model, jax.device_get(params)


@dataclasses.dataclass(frozen=True)
class Workload:
    """What is trained, by us and by a peer alike."""

    model: ModelConfig
    task: TaskConfig = TASK
    precision: str = "auto"  # As `train.precision`.
    trials: int = 1


def long_workload(mixer: str) -> Workload:
    """The small Transformer at twice the width, with this mixer, on long rows in bfloat16."""
    return Workload(dataclasses.replace(TRANSFORMER, name=mixer, width=256), LONG_TASK, "bfloat16")


class Training:
    """Our training, ready to be timed. It uses AdamW, as the peers do."""

    def __init__(self, workload: Workload, steps: int) -> None:
        task, model, _ = assemble(workload.task, workload.model)
        self.config = TrainConfig(
            steps=steps,  # So the engine samples nothing ahead, while a peer is being timed.
            batch_size=BATCH,
            optimizer="adamw",
            learning_rate=1e-3,
            precision=workload.precision,
        )
        self.program = Program.of(task, model, self.config)
        per_device = math.ceil(workload.trials / jax.local_device_count())
        layout = Layout("devices") if workload.trials == 1 else Layout("none", per_device)
        self._engine = Engine(self.program, layout)
        self._sampler = Sampler(task, tuple(range(BATCH)))
        self._first_states = [
            jax.device_get(initial_state(self.program, seed)) for seed in range(workload.trials)
        ]
        self._data_seeds = itertools.count()

    def run(self) -> None:
        """Takes each trial from its first weights through the steps, and back to the host.

        Each call has new data. The engine keeps recent batches, and would not sample them again.
        """
        steps = self.config.steps
        stretches = [
            Stretch(state, hyperparameters_of(self.config, next(self._data_seeds)), steps)
            for state in self._first_states
        ]
        states, _ = self._engine.advance(stretches)
        if not all(state.step == steps and state.finite for state in states):
            raise RuntimeError("a step went wrong and training stopped, so its time means nothing")

    def sample(self) -> None:
        """Only draws as many batches as `run` does."""
        config = dataclasses.replace(self.config, data_seed=0)
        steps = range(config.steps * len(self._first_states))
        self._sampler.draw([order_of(self.program.task, config, {}, step, 0) for step in steps])

    def flops(self) -> float:
        """Of one call. Our last block gives an output at the answers alone, and so saves some."""
        arguments = hyperparameters_of(self.config, 0), self._first_states[0]
        step = jax.make_jaxpr(partial(train_step, self.program))(*arguments, self._sampler.shapes())
        return costs.count_flops(step.jaxpr) * self.config.steps * len(self._first_states)


def sizes(workload: Workload) -> dict[str, Any]:
    """What a peer needs to build a model like this one, and a batch for it."""
    task, model, _ = assemble(workload.task, workload.model)
    fields = ("name", "layers", "width", "heads", "expand", "state_size", "mlp_ratio", "rope_base")
    example = jax.eval_shape(lambda key: task.training_example(key, 0.0, {}), jax.random.key(0))
    return {
        **{field: getattr(workload.model, field) for field in fields},
        "tokens": len(model.vocabulary.parts),
        "answers": model.vocabulary.answers,
        "batch": BATCH,
        "time": task.sequence_length("train"),
        "queries": len(example.positions),
        "precision": workload.precision,
    }


def even_pairs(task: BuiltTask, count: int) -> Pairs:
    """One token of each document changes, at positions spread evenly over it."""
    examples = task.examples("test", 0, count)
    clean, rows = np.asarray(examples.tokens), np.arange(count)
    edits = ((rows + 0.5) * 3 * TASK.max_nodes / count).astype(int)
    corrupted = clean.copy()
    corrupted[rows, edits] = (clean[rows, edits] + 1) % len(task.token_parts)
    return Pairs(clean, corrupted, examples.positions[:, 0], examples.targets[:, 0])


def cone_flops(model: Backbone, pairs: Pairs) -> float:
    """What a Transformer's grid needs at least. Padding and the two unpatched runs do not count."""
    config, time = model.config, pairs.clean.shape[1]
    block = costs.flops_per_token(model, time, training=False) / config.layers
    keys_and_values = 4 * config.width**2  # All that the last block does before the answer.
    suffixes = time - (pairs.clean != pairs.corrupted).argmax(1)
    # Below the first block only the edited token differs. Above it, all that follow do.
    tokens = [suffixes.sum(), *[(suffixes * (suffixes + 1) // 2).sum()] * (config.layers - 1)]
    above = np.arange(config.layers)[::-1]
    return float(np.dot(tokens, above * block + keys_and_values))


def long_measurement(pairs: int) -> None:
    """On flip-flop, whose edits come late enough for this to take minutes and not hours."""
    devices.use_cpu_cores([BATCH])
    task, model, params = build(
        ModelConfig(layers=16), parse_task({"name": "flipflop", "length": 1000})
    )
    condition = Condition("test", "written_value", 0)
    config = SignatureConfig(pairs=pairs)
    measure(task, patcher(model, params, config), config, condition)
