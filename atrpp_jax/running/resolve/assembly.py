"""Builds a trial's task and model. Equal settings give one object, and so share compilations."""

from __future__ import annotations

import dataclasses
from functools import lru_cache
from typing import NamedTuple

from atrpp_jax.circuits.blueprint import Language
from atrpp_jax.circuits.registry import CIRCUITS, is_circuit
from atrpp_jax.models.backbone import Backbone, Params
from atrpp_jax.models.config import MemoryConfig, ModelConfig
from atrpp_jax.models.embedding import Vocabulary
from atrpp_jax.models.mixer import NamedMixer
from atrpp_jax.models.registry import named_mixers
from atrpp_jax.running.memory_tokens import WithMemory
from atrpp_jax.tasks.built import BuiltTask
from atrpp_jax.tasks.config import TaskConfig
from atrpp_jax.tasks.registry import make_task


class Assembly(NamedTuple):
    """What a trial's settings stand for."""

    task: BuiltTask
    model: Backbone
    hand_set: Params | None  # A circuit's weights.


def assemble(task_config: TaskConfig, config: ModelConfig) -> Assembly:
    """With the mixers and tasks that are registered now."""
    task = task_with_memory(task_config, config.memory)
    pattern = () if is_circuit(config) else named_mixers(config)
    return _assemble(task, dataclasses.replace(config, source=""), pattern)


def task_with_memory(config: TaskConfig, memory: MemoryConfig) -> BuiltTask:
    """The task as a model with those memory tokens meets it."""
    task = make_task(config)
    return _with_memory(task, memory) if memory.tokens else task


@lru_cache(maxsize=1024)
def _assemble(task: BuiltTask, config: ModelConfig, pattern: tuple[NamedMixer, ...]) -> Assembly:
    vocabulary = _vocabulary(task)
    if pattern:
        return Assembly(task, Backbone(config, vocabulary, pattern, parent=None), None)
    language = Language(
        tuple(task.token_names()), vocabulary.answers, vocabulary.length, task.config
    )
    circuit = CIRCUITS[config.name](language, config.circuit)
    model = Backbone(circuit.config, vocabulary, circuit.pattern, parent=None)
    return Assembly(task, model, circuit.params)


@lru_cache(maxsize=256)
def _with_memory(task: BuiltTask, memory: MemoryConfig) -> BuiltTask:
    return WithMemory(task, memory.tokens, memory.where)


@lru_cache(maxsize=256)
def _vocabulary(task: BuiltTask) -> Vocabulary:
    lengths = [task.sequence_length(split) for split in task.splits]
    length = max(*lengths, *(rung.sequence_length("train") for rung in task.rung_tasks))
    return Vocabulary(task.token_parts, task.num_answers, length, task.query_marker)
