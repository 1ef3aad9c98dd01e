"""Checks a user's task, and names the version of its code.

A version is a hash of the programs that the task's methods trace to. They hold every operation and
constant, wherever the Python code kept them, so no edit that changes an example can keep the hash.
A hook that a task does not define adds nothing to its hash.

Tracing compiles nothing. Only `pair_batch`, `subsets`, `shortcut` and `needed_records` run in NumPy
and leave no trace, so a task that has those is sampled, and they are known by what they give. A
task that has `generate` is all in Python, and `generator_code.py` checks and hashes that.
"""

from __future__ import annotations

import contextlib
import dataclasses
import numbers
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from atrpp_jax.models import programs
from atrpp_jax.models.host_draws import draws_while_traced
from atrpp_jax.running import generator_code
from atrpp_jax.storage import checksum, fingerprint
from atrpp_jax.tasks import algorithm_checks, checks, sampled, sampled_pairs
from atrpp_jax.tasks.algorithm import Needed, Variable
from atrpp_jax.tasks.base import Task, Tokens, defines, split_named
from atrpp_jax.tasks.built import BuiltTask
from atrpp_jax.tasks.config import SOURCE_FIELDS, TaskConfig
from atrpp_jax.tasks.curriculum import aids_in
from atrpp_jax.tasks.examples import DRAW_SIZE, keys_from
from atrpp_jax.tasks.registry import fresh_task, is_shipped_task, parse_task, task_class


def versioned(config: TaskConfig) -> TaskConfig:
    """With `source` and `analysis_source` filled in, if the task is a user's."""
    if is_shipped_task(config):
        return config
    kind = task_class(config.name)
    task = fresh_task(config, kind)
    checks.check_attributes(task.definition, config.options)
    checks.check_ladder(task)
    for form in (task, *task.rung_tasks):
        for split in form.splits:
            _check_split(form, split)
    _check_aids(task)
    programs_used = _programs_used(task)
    if task.is_generated:
        generator_code.check_is_reproducible(task, fresh_task(config, kind))
    else:
        _check_draws_from_its_key(task, programs_used)
    source, analysis_source = _hashes(task, programs_used)
    return dataclasses.replace(config, source=source, analysis_source=analysis_source)


def _check_draws_from_its_key(task: BuiltTask, programs_used: tuple[list[Any], list[Any]]) -> None:
    config, kind = task.config, type(task.definition)
    again: list[Any] = []
    draws = draws_while_traced(
        lambda: again.extend(map(_programs_used, (task, fresh_task(config, kind))))
    )
    if draws or any(other != programs_used for other in again):
        problem = "it draws from NumPy or Python, which happens once for all its examples"
        remedy = (
            "draw examples from `key` with jax.random, and fixed tables from a seeded generator, "
            "or write generate(self, rng, split) in place of sample"
        )
        raise sampled.fault(task.definition, f"{problem}; {remedy}")


@lru_cache(maxsize=256)
def version_at_defaults(config: TaskConfig) -> dict[str, str]:
    """Both hashes with every field at its default, so that any two settings can be compared."""
    defaults = parse_task({"name": config.name})
    with contextlib.suppress(Exception):  # Whatever a task raises for defaults that it rejects.
        task = fresh_task(defaults, task_class(config.name))
        hashes = _hashes(task, _programs_used(task))
        fields = fingerprint(defaults.as_dict())
        return {"fields": fields, **dict(zip(SOURCE_FIELDS, hashes, strict=True))}
    return {}


def change_between(stored_source: str, present_source: str) -> str:
    """The hash by which `same_code` vouches that two versions of a task sample the same."""
    return fingerprint([stored_source, present_source])


def _hashes(task: BuiltTask, programs_used: tuple[list[Any], list[Any]]) -> tuple[str, str]:
    in_training, in_analysis = programs_used
    return fingerprint(in_training), fingerprint([*in_analysis, *_what_numpy_gives(task)])


def _programs_used(task: BuiltTask) -> tuple[list[Any], list[Any]]:
    """What training depends on, and what the analyses do."""
    in_training, in_analysis = _what_training_uses(task), _what_analysis_uses(task)
    if ladder := task.definition.ladder():
        rungs = list(zip(ladder.rungs, task.rung_tasks, strict=True))
        in_training += [ladder.mixes_itself, *([n, _what_training_uses(x)] for n, x in rungs)]
        in_analysis += [ladder.unit, *([n, _what_analysis_uses(x)] for n, x in rungs)]
    return in_training, in_analysis


def _what_training_uses(built: BuiltTask) -> list[Any]:
    """Training stops by `validation`, and a table of positions covers the longest split."""
    task = built.definition
    used: list[Any] = [built.token_names(), task.query_start]

    def rows(key: Any, split: str) -> Any:
        return sampled.without_guesses(task.sample(key, split_named(task, split)))

    for split in ("train", "validation"):
        used.append(_rows_hash(built, split, partial(rows, split=split)))
    if built.has_aids:
        jax.eval_shape(lambda key: sampled.training_example(task, key, 1.0, {}), _key())
        rate = jax.ShapeDtypeStruct((), jnp.float32)
        aids = {aid.field: rate for aid in aids_in(type(task))}
        used.append(_hash(task, "sample_with_hints", partial(sampled.with_hints, task), rate, aids))
    used.append(max(map(built.sequence_length, built.splits)))

    if defines(task, "training_example"):
        used.append(_hash(task, "training_example", task.training_example))
    if isinstance(task.vocabulary, Tokens):
        used += [built.num_answers, built.token_parts.tolist()]
    return [*used, "feeds back"] if built.feeds_back else used


def _what_analysis_uses(built: BuiltTask) -> list[Any]:
    task = built.definition
    used: list[Any] = [built.token_names(), task.query_start, bool(task.has_anchors)]
    used += [list(task.breakdown), list(task.training_only)]

    def sample(key: Any, named: Any) -> Any:
        return task.sample(key, named)

    for split in built.splits:
        if split == "train" and task.training_only:
            continue  # Those fields must leave this hash alone.
        floor, named = task.exact_floor(split), split_named(task, split)
        used += [split, None if floor is None else float(floor)]
        used.append(_rows_hash(built, split, partial(sample, named=named)))
    for split in _patched_splits(built) if defines(task, "corrupt") else ():
        used += [[name, _corruption_hash(built, split, name)] for name in task.corruptions]

    if task.scored_hops != Task.scored_hops or defines(task, "role_names"):
        used += [[hops, task.role_names(hops)] for hops in task.scored_hops]
    if defines(task, "details"):
        used += [repr(built.details), *built.details.certified_by]
    one = built.shapes("test").hidden
    hidden = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype), one)
    if defines(task, "lookups"):
        used.append(_hash(task, "lookups", lambda _, x: sampled.lookups_of(task, x), hidden))
    if names := [name for name, x in built.variables.items() if isinstance(x, Variable)]:
        if not jax.tree.leaves(hidden):
            remedy = "return a dictionary of them third from sample"
            raise sampled.fault(task, f"its variable {names[0]} has no features to read; {remedy}")
        answers = partial(sampled.interchanges_of, task)
        used += [names, _hash(task, "causal_variables", lambda _, x: answers(x), hidden)]
    if machine := built.machine:
        used += [_sum(machine[:-1]), machine.longer]
    return used


def _what_numpy_gives(task: BuiltTask) -> list[Any]:
    """On one batch of each split."""
    algorithm_checks.check_needed_records(task, seed=0)  # Hashing a wrong path would crash.
    given: list[Any] = []
    for split in _patched_splits(task):
        if defines(task.definition, "subsets"):
            subsets = task.definition.subsets(task.examples(split, 0, DRAW_SIZE), split)
            given.append([[name, value, _sum(rest)] for name, value, *rest in subsets])
        if defines(task.definition, "needed_records"):
            found = algorithm_checks.first_needed(task, split, seed=0)
            given.append([_described(needed) for _, _, needed in found])
        has_numpy_pairs = task.is_generated or defines(task.definition, "pair_batch")
        for name in task.corruptions if has_numpy_pairs else ():
            keys = keys_from(0, "version", 0)
            pairs = [task.pair_batch(keys, split, name, hops) for hops in task.scored_hops]
            given.append([name, _sum(pairs)])
    return [*given, task.shortcut] if task.shortcut else given


def _described(needed: Needed) -> str:
    asked = [needed.ask(record, 0) for record in needed.path] if needed.ask else []
    return _sum([needed.records, needed.path, [*needed.decoys.items()], [*needed.stale], asked])


def _sum(arrays: Any) -> str:
    """A checksum. Floats are rounded, since their last digits depend on the machine."""
    rounded = (np.round(np.asarray(array, float), 4) for array in jax.tree.leaves(arrays))
    return checksum(b"".join(array.tobytes() for array in rounded))


def _patched_splits(task: BuiltTask) -> list[str]:
    return ["test", *(split for split in task.shifted_splits if split in task.splits)]


def _rows_hash(built: BuiltTask, split: str, sample: Callable[[Any], Any]) -> Any:
    if built.is_generated:
        return generator_code.rows_hash(built.definition, split)
    return _hash(built.definition, "sample", sample)


def _corruption_hash(built: BuiltTask, split: str, name: str) -> str:
    task = built.definition
    if built.is_generated:
        return generator_code.corruption_hash(task)
    clean = sampled.shapes_of(task, split)

    def corrupt(key: Any, tokens: Any, targets: Any) -> Any:
        example = clean._replace(tokens=tokens, targets=targets)
        corrupted, records = sampled_pairs.corrupted_example(task, key, example, name)
        roles = [sampled.features_of(corrupted)["roles"]] if defines(task, "role_names") else []
        return corrupted.tokens, corrupted.targets, records, *roles

    return _hash(task, "corrupt", corrupt, clean.tokens, clean.tokens)  # A target for each token.


def _hash(task: Task, hook: str, function: Callable[..., Any], *arguments: Any) -> str:
    """Of the program that a function of a key traces to."""
    digest = programs.digest(function, _key(), *arguments)
    if not digest.is_complete:
        remedy = "calls back into Python, where an edit cannot be seen; write it with jax.numpy"
        raise sampled.fault(task, f"its {hook} {remedy}")
    return digest.whole


def _check_aids(built: BuiltTask) -> None:
    """An aid that nothing reads would be declared in every table, and seem to have no effect."""
    task, number = built.definition, jax.ShapeDtypeStruct((), jnp.float32)
    in_use = {aid.field for aid in aids_in(type(task)) if built.config.options[aid.field]}
    for field in sorted(in_use - built.details.idle_fields.keys()):

        def draw(value: Any, key: Any, hint_rate: Any, field: str = field) -> Any:
            return sampled.training_example(task, key, hint_rate, {field: value})[:-1]

        if not _reads_first_input(jax.make_jaxpr(draw)(number, _key(), number).jaxpr):
            remedy = f"read self.{field} in sample_with_hints, and not in what setup has bound"
            raise sampled.fault(task, f"its training examples ignore the aid {field}; {remedy}")


def _reads_first_input(program: Any) -> bool:
    needed = programs.needed_equations(program)
    return any(used is program.invars[0] for equation in needed for used in equation.invars)


def _check_sampler(task: Task, split: str) -> None:
    program = jax.make_jaxpr(lambda key: sampled.example(task, key, split).tokens)(_key()).jaxpr
    if not _reads_first_input(program):
        problem = f"its {split} tokens do not depend on `key`, so all examples would be one"
        raise sampled.fault(task, f"{problem}; draw them from it with jax.random")

    declared, length = task.sequence_length(split), sampled.length_of(task, split)
    if declared not in (None, length):
        problem = f"its sequence_length is {declared!r} on {split}, where rows have {length} tokens"
        raise sampled.fault(task, f"{problem}; correct it, or remove it")


def _check_split(built: BuiltTask, split: str) -> None:
    task, shapes = built.definition, built.shapes(split)
    hook = "generate" if built.is_generated else "sample"
    if not built.is_generated:
        _check_sampler(task, split)

    floor = task.exact_floor(split)
    if floor is not None and not (isinstance(floor, numbers.Real) and 0 <= float(floor) <= 1):
        raise sampled.fault(task, f"its exact_floor is {floor!r}; give a number from 0 to 1")
    features = sampled.features_of(shapes)
    if features.keys() != sampled.features_of(built.shapes("train")).keys():
        raise sampled.fault(
            task, f"its {split} and train splits have other features; give the same"
        )
    has_hops = "hops" in features and features["hops"].shape == ()
    if len(task.scored_hops) > 1 and defines(task, "corrupt") and not has_hops:
        remedy = f"return {{'hops': ...}} third from {hook}, with the example's count"
        raise sampled.fault(task, f"it has several scored_hops; {remedy}")
    for name in task.breakdown:
        feature = features.get(name)
        fits = feature is not None and feature.shape in ((), shapes.targets.shape)
        if not fits or jnp.issubdtype(feature.dtype, jnp.inexact):  # type: ignore[union-attr]
            each = "token" if shapes.targets.shape == shapes.tokens.shape else "answer"
            remedy = (
                f"return {{'{name}': ...}} third from {hook}: an integer, or one for each {each}"
            )
            raise sampled.fault(task, f"its breakdown names {name!r}; {remedy}")


def _key() -> Any:
    return jax.eval_shape(jax.random.key, 0)
