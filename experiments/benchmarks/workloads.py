"""The shapes that every part of the benchmark uses."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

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
from atrpp_jax.training.step import initial_state

CLONE = Path(__file__).parents[2]  # It holds `benchmarks/`, which is never installed.
BATCH = 32
# 32 records and one query are 99 tokens.
TASK = parse_task({"max_nodes": 32, "min_nodes": 32, "num_keys": 64, "queries": 1})
_SIZES: dict[str, Any] = {"layers": 4, "width": 128, "heads": 4, "shared_embeddings": False}
TRANSFORMER = ModelConfig(name="transformer", mlp_ratio=4.0, rope_base=10_000.0, **_SIZES)
MAMBA = ModelConfig(name="mamba", mlp_ratio=0.0, expand=2, state_size=16, **_SIZES)
MAMBA2 = dataclasses.replace(MAMBA, name="mamba2")
GATED_DELTANET = ModelConfig(name="gated_deltanet", mlp_ratio=0.0, expand=2, **_SIZES)


def build(
    config: ModelConfig, task_config: TaskConfig = TASK
) -> tuple[BuiltTask, Backbone, Params]:
    """A task, and an untrained model for it."""
    task, model, _ = assemble(task_config, config)
    params = jax.jit(model.init)(jax.random.key(0), np.zeros((1, 2), np.int32))["params"]
    return task, model, jax.device_get(params)


class Training(NamedTuple):
    """A model's training, ready to be timed."""

    program: Program
    config: TrainConfig
    run: Callable[[], object]


def training(config: ModelConfig, steps: int) -> Training:
    """With AdamW, as the peers train."""
    task, model, _ = assemble(TASK, config)
    train = TrainConfig(batch_size=BATCH, optimizer="adamw", learning_rate=1e-3, data_seed=0)
    program = Program.of(task, model, train)
    engine, state = Engine(program, Layout("devices")), jax.device_get(initial_state(program, 0))
    stretch = Stretch(state, hyperparameters_of(train, 0), steps)
    return Training(program, train, lambda: engine.advance([stretch]))


def sizes(config: ModelConfig) -> dict[str, Any]:
    """What a peer needs to build a model like this one, and a batch for it."""
    task, model, _ = assemble(TASK, config)
    fields = ("name", "layers", "width", "heads", "expand", "state_size")
    return {
        **{field: getattr(config, field) for field in fields},
        "tokens": len(model.vocabulary.parts),
        "answers": model.vocabulary.answers,
        "batch": BATCH,
        "time": task.sequence_length("train"),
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
