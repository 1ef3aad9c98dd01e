"""Checks a user's task, and names the version of its code. It traces, and compiles nothing.

A version is a hash of the programs that the task's methods trace to. They hold every operation and
constant, wherever the Python code kept them, so no edit that changes an example can keep the hash.
"""

from __future__ import annotations

import contextlib
import dataclasses
import numbers
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp

from atrpp_jax.errors import choose_from
from atrpp_jax.models import programs
from atrpp_jax.models.host_draws import draws_while_traced
from atrpp_jax.storage import fingerprint
from atrpp_jax.tasks import sampled, sampled_pairs
from atrpp_jax.tasks.base import MAIN_SPLITS, Task
from atrpp_jax.tasks.config import SOURCE_FIELDS, TaskConfig
from atrpp_jax.tasks.registry import fresh_task, is_shipped_task, parse_task, task_class

MAX_VOCABULARY = 2**17


def versioned(config: TaskConfig) -> TaskConfig:
    """With `source` and `analysis_source` filled in, if the task is a user's."""
    if is_shipped_task(config):
        return config
    task = fresh_task(config, task_class(config.name))
    _check_vocabulary(task)
    _check_names(task)
    for split in task.splits:
        _check_split(task, split)
    source, analysis_source = _hashes(task)
    again: list[tuple[str, str]] = []
    draws = draws_while_traced(
        lambda: again.extend(map(_hashes, (task, fresh_task(config, type(task)))))
    )
    if draws or set(again) != {(source, analysis_source)}:
        problem = "it draws from NumPy or Python, which happens once for all its examples"
        remedy = (
            "draw examples from `key` with jax.random, and fixed tables from a seeded generator"
        )
        raise sampled.fault(task, f"{problem}; {remedy}")
    return dataclasses.replace(config, source=source, analysis_source=analysis_source)


@lru_cache(maxsize=256)
def version_at_defaults(config: TaskConfig) -> dict[str, str]:
    """Both hashes with every field at its default, so that any two settings can be compared."""
    defaults = parse_task({"name": config.name})
    with contextlib.suppress(Exception):  # Whatever a task raises for defaults that it rejects.
        hashes = _hashes(fresh_task(defaults, task_class(config.name)))
        fields = fingerprint(defaults.as_dict())
        return {"fields": fields, **dict(zip(SOURCE_FIELDS, hashes, strict=True))}
    return {}


def change_between(stored_source: str, present_source: str) -> str:
    """The hash by which `same_code` vouches that two versions of a task sample the same."""
    return fingerprint([stored_source, present_source])


def _hashes(task: Task) -> tuple[str, str]:
    return fingerprint(_what_training_uses(task)), fingerprint(_what_analysis_uses(task))


def _what_training_uses(task: Task) -> list[Any]:
    """Training stops by `validation`, and a table of positions covers the longest split."""
    used = [task.token_names(), task.query_start]

    def rows(key: Any, split: str) -> Any:
        return sampled.without_guesses(task.sample(key, split))

    for split in ("train", "validation"):
        used.append(_hash(task, "sample", lambda key, split=split: rows(key, split)))
    if task.has_aids:
        jax.eval_shape(lambda key: sampled.training_example(task, key, 1.0), _key())
        rate = jax.ShapeDtypeStruct((), jnp.float32)
        used.append(_hash(task, "sample_with_hints", task.sample_with_hints, rate))
    return [*used, max(map(task.sequence_length, task.splits))]


def _what_analysis_uses(task: Task) -> list[Any]:
    used: list[Any] = [task.token_names(), task.query_start, bool(task.has_anchors)]
    used += [list(task.breakdown), list(task.training_only)]
    for split in task.splits:
        if split == "train" and task.training_only:
            continue  # Those fields must leave this hash alone.
        floor = task.exact_floor(split)
        used += [split, None if floor is None else float(floor)]
        used.append(_hash(task, "sample", lambda key, split=split: task.sample(key, split)))
    for split in ("test", *task.shifted_splits):
        used += [[name, _corruption_hash(task, split, name)] for name in task.corruptions]
    return used


def _corruption_hash(task: Task, split: str, name: str) -> str:
    clean = sampled.shapes_of(task, split)

    def corrupt(key: Any, tokens: Any, targets: Any) -> Any:
        example = clean._replace(tokens=tokens, targets=targets)
        corrupted, records = sampled_pairs.corrupted_example(task, key, example, name)
        return corrupted.tokens, corrupted.targets, records

    return _hash(task, "corrupt", corrupt, clean.tokens, clean.tokens)  # A target for each token.


def _hash(task: Task, hook: str, function: Callable[..., Any], *arguments: Any) -> str:
    """Of the program that a function of a key traces to."""
    digest = programs.digest(function, _key(), *arguments)
    if not digest.is_complete:
        remedy = "calls back into Python, where an edit cannot be seen; write it with jax.numpy"
        raise sampled.fault(task, f"its {hook} {remedy}")
    return digest.whole


def _check_vocabulary(task: Task) -> None:
    vocabulary: Any = task.vocabulary
    if isinstance(vocabulary, set | frozenset) or not hasattr(vocabulary, "__len__"):
        problem = f"its vocabulary is a {type(vocabulary).__name__}"
        raise sampled.fault(task, f"{problem}; give a tuple of names, or a property that does")
    if not 2 <= len(vocabulary) <= MAX_VOCABULARY:
        problem = f"its vocabulary has {len(vocabulary):,} tokens"
        raise sampled.fault(task, f"{problem}; give from 2 to {MAX_VOCABULARY:,}")
    names = task.token_names()
    if len(set(names)) < len(names):
        raise sampled.fault(task, "its vocabulary repeats a name; give each token its own")
    if task.query_start is not None and task.query_start not in names:
        remedy = choose_from(task.query_start, names[:200])
        raise sampled.fault(task, f"its query_start={task.query_start!r} is no token; {remedy}")


def _check_names(task: Task) -> None:
    if not isinstance(task.corruptions, Mapping):
        remedy = "give a dictionary from each name to what it does"
        raise sampled.fault(task, f"its corruptions are {task.corruptions!r}; {remedy}")
    if bool(task.corruptions) != (type(task).corrupt is not Task.corrupt):
        raise sampled.fault(task, "it has only one of corruptions and corrupt; define both")
    for member in ("splits", "breakdown", "training_only", "corruptions"):
        names = getattr(task, member)
        is_plain = all(isinstance(name, str) and name.isidentifier() for name in names)
        if isinstance(names, str | set) or not is_plain or len(set(names)) < len(names):
            remedy = "list names of letters, digits and underscores, each once"
            raise sampled.fault(task, f"its {member} are {names!r}; {remedy}")
    if not set(MAIN_SPLITS) <= set(task.splits) or {"file", "all"} & set(task.splits):
        remedy = "list train, validation and test, and name no other `file` or `all`"
        raise sampled.fault(task, f"its splits are {task.splits!r}; {remedy}")
    for name in task.training_only:
        if name not in task.config.options:
            remedy = choose_from(name, task.config.options)
            raise sampled.fault(task, f"its training_only names {name!r}; {remedy}")


def _check_split(task: Task, split: str) -> None:
    shapes = sampled.shapes_of(task, split)
    program = jax.make_jaxpr(lambda key: sampled.example(task, key, split).tokens)(_key()).jaxpr
    needed = programs.needed_equations(program)
    if not any(used is program.invars[0] for equation in needed for used in equation.invars):
        problem = f"its {split} tokens do not depend on `key`, so all examples would be one"
        raise sampled.fault(task, f"{problem}; draw them from it with jax.random")

    floor = task.exact_floor(split)
    if floor is not None and not (isinstance(floor, numbers.Real) and 0 <= float(floor) <= 1):
        raise sampled.fault(task, f"its exact_floor is {floor!r}; give a number from 0 to 1")
    features = sampled.features_of(shapes)
    if features.keys() != sampled.features_of(sampled.shapes_of(task, "train")).keys():
        raise sampled.fault(
            task, f"its {split} and train splits have other features; give the same"
        )
    for name in task.breakdown:
        feature = features.get(name)
        fits = feature is not None and feature.shape in ((), shapes.targets.shape)
        if not fits or jnp.issubdtype(feature.dtype, jnp.inexact):  # type: ignore[union-attr]
            each = "token" if shapes.targets.shape == shapes.tokens.shape else "answer"
            remedy = (
                f"return {{'{name}': ...}} third from sample: an integer, or one for each {each}"
            )
            raise sampled.fault(task, f"its breakdown names {name!r}; {remedy}")


def _key() -> Any:
    return jax.eval_shape(jax.random.key, 0)
