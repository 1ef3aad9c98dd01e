"""Calls a task's samplers, and turns what they return into examples."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, PRNGKeyArray

from atrpp_jax.devices import host_jit
from atrpp_jax.errors import InputError, bad_value
from atrpp_jax.tasks.algorithm import Variable
from atrpp_jax.tasks.base import Split, Task, defines, split_named, tokens_of
from atrpp_jax.tasks.curriculum import Aids, aids_in
from atrpp_jax.tasks.examples import Example, Lookups, concatenate, key_batches, select

Returned = TypeVar("Returned")

FEATURES = "feature"  # Their names in a data set start with this, so they hide none of ours.
_TARGET_PARTS = ("answers", "positions", "scored", "guesses")  # Of targets that are a dictionary.


def as_example(task: Task, hook: str, returned: Any) -> Example:
    """An example from the tokens, the targets and any features that the named method returned."""
    if isinstance(returned, Example):
        return _checked_example(task, hook, returned)
    if not isinstance(returned, tuple | list) or len(returned) not in (2, 3):
        raise fault(task, f"its {hook} must return (tokens, targets)")
    if isinstance(returned[1], Mapping):
        return _from_target_parts(task, hook, returned)
    tokens, targets = jnp.asarray(returned[0]), jnp.asarray(returned[1])
    if tokens.ndim != 1 or tokens.shape != targets.shape or not tokens.size:
        shapes = f"tokens of shape {tokens.shape} and targets of shape {targets.shape}"
        raise fault(task, f"its {hook} gives {shapes}; give one example, with both of shape [time]")
    for name, array in (("tokens", tokens), ("targets", targets)):
        if not jnp.issubdtype(array.dtype, jnp.integer):
            raise fault(task, f"its {hook} gives {name} of {array.dtype}; give integers")
    features = returned[2] if len(returned) == 3 else {}
    if not isinstance(features, Mapping) or not all(str(name).isidentifier() for name in features):
        raise fault(task, f"a third value from its {hook} must be a dictionary of named arrays")

    tokens, targets = tokens.astype(jnp.int32), targets.astype(jnp.int32)
    is_asked = targets >= 0
    return Example(
        tokens=tokens,
        length=jnp.int32(len(tokens)),
        positions=jnp.arange(len(tokens), dtype=jnp.int32),
        targets=targets,
        supervised=is_asked,
        scored=is_asked,
        valid=_in_vocabulary(task, tokens, targets),
        hidden={FEATURES: {name: jnp.asarray(value) for name, value in features.items()}},
    )


def _in_vocabulary(task: Task, tokens: Array, targets: Array) -> Bool[Array, ""]:
    """JAX would clamp a number outside the vocabulary in silence."""
    vocabulary = tokens_of(task)
    tokens_fit = ((tokens >= 0) & (tokens < len(vocabulary.names))).all()
    return tokens_fit & ((targets >= -1) & (targets < vocabulary.answers)).all()


def _checked_example(task: Task, hook: str, given: Example) -> Example:
    answers = (given.positions, given.targets, given.supervised, given.scored)
    ranks = [jnp.ndim(array) for array in (given.tokens, *answers, given.length, given.valid)]
    if ranks != [1, 1, 1, 1, 1, 0, 0] or len(set(map(len, answers))) > 1:
        remedy = "give one example, with positions, targets, supervised and scored of one length"
        raise fault(task, f"its {hook} gives an Example of other shapes; {remedy}")
    return given  # `fetch` checks its numbers, which would slow every training step here.


def _from_target_parts(task: Task, hook: str, returned: Sequence[Any]) -> Example:
    """An example whose targets are a dictionary, as `Task.sample` describes it."""
    tokens, parts = jnp.asarray(returned[0]), _checked_parts(task, hook, returned[1])
    answers = parts["answers"]
    along_tokens = jnp.zeros(tokens.shape, jnp.int32) if "positions" in parts else answers
    whole = as_example(task, hook, (tokens, along_tokens, *returned[2:]))
    is_asked = answers >= 0
    is_valid = whole.valid & _in_vocabulary(task, whole.tokens, answers)

    positions = whole.positions
    if "positions" in parts:
        # The model takes a row with as many answers as tokens to have them in order.
        if len(answers) >= len(tokens):
            problem = f"its {hook} gives {len(answers)} positions for {len(tokens)} tokens"
            raise fault(task, f"{problem}; give fewer, or no positions and a target for each token")
        positions = jnp.where(is_asked, parts["positions"], 0)
        in_row = (positions >= 0) & (positions < len(tokens))
        times_asked = jnp.zeros(len(tokens), jnp.int32).at[positions].add(is_asked)
        is_valid &= in_row.all() & (times_asked <= 1).all()

    guesses = {"guesses": parts["guesses"]} if "guesses" in parts else {}
    return whole._replace(
        positions=positions,
        targets=answers,
        supervised=is_asked,
        scored=is_asked & parts.get("scored", True),
        valid=is_valid,
        hidden={**whole.hidden, **guesses},
    )


def _checked_parts(task: Task, hook: str, given: Mapping[str, Any]) -> dict[str, Array]:
    if "answers" not in given or not set(given) <= set(_TARGET_PARTS):
        remedy = "give answers, and any of positions, scored and guesses"
        raise fault(task, f"its {hook} gives targets with the keys {list(given)}; {remedy}")
    parts = {}
    for name, value in given.items():
        array = jnp.asarray(value)
        kind, kind_name = (jnp.bool, "booleans") if name == "scored" else (jnp.integer, "integers")
        fits = array.ndim == 1 and array.shape == jnp.asarray(given["answers"]).shape
        if not fits or not array.size or not jnp.issubdtype(array.dtype, kind):
            problem = f"its {hook} gives {name} of {array.dtype} and shape {array.shape}"
            raise fault(task, f"{problem}; give {kind_name}, one for each answer")
        parts[name] = array if name == "scored" else array.astype(jnp.int32)
    return parts


def scored_targets(example: Example) -> Int[Array, " time"]:
    """For each token of one example, the answer that is scored there, or -1."""
    nothing = jnp.full(example.tokens.shape, -1, jnp.int32)
    return nothing.at[example.positions].max(jnp.where(example.scored, example.targets, -1))


def without_guesses(returned: Sequence[Any]) -> Any:
    """The tokens and the targets that `sample` returned, less what only the floor reads."""
    if isinstance(returned, Example):
        return returned._replace(hidden=None)
    tokens, targets = returned[:2]
    if not isinstance(targets, Mapping):
        return returned[:2]
    return tokens, {name: part for name, part in targets.items() if name != "guesses"}


def example(task: Task, key: PRNGKeyArray, split: str | Split) -> Example:
    """One example of the split."""
    split = split_named(task, split) if isinstance(split, str) else split
    return as_example(task, "sample", task.sample(key, split))


def plain_example(task: Task, key: PRNGKeyArray) -> Example:
    """One in the form that training takes, without hints or aids."""
    hook = "training_example" if defines(task, "training_example") else "sample"
    return as_example(task, hook, task.training_example(key))


def with_hints(task: Task, key: PRNGKeyArray, hint_rate: Array, aids: Aids) -> tuple[Any, ...]:
    """What `sample_with_hints` returns, with these values for the task's aids."""
    aided = copy.copy(task) if aids_in(type(task)) else task
    for field, _, needs_hints in aids_in(type(task)):
        value = jnp.asarray(aids.get(field, 0.0), jnp.float32)
        setattr(aided, field, value * (hint_rate > 0) if needs_hints else value)
    return aided.sample_with_hints(key, hint_rate)


def training_example(task: Task, key: PRNGKeyArray, hint_rate: ArrayLike, aids: Aids) -> Example:
    """With hints while any are left, and then from the task itself, unless it has aids."""
    if not defines(task, "sample_with_hints"):
        return plain_example(task, key)
    hint_rate = jnp.asarray(hint_rate, jnp.float32)
    hinted = as_example(task, "sample_with_hints", with_hints(task, key, hint_rate, aids))
    if aids_in(type(task)):
        return hinted
    plain = plain_example(task, key)
    hinted = hinted._replace(hidden=plain.hidden)
    if hinted.tokens.shape != plain.tokens.shape:
        lengths = f"{len(hinted.tokens)} tokens, and its sample {len(plain.tokens)}"
        raise fault(task, f"its sample_with_hints gives {lengths}; pad them to one length")
    if hinted.targets.shape != plain.targets.shape:
        counts = f"{len(hinted.targets)} answers, and its sample {len(plain.targets)}"
        raise fault(task, f"its sample_with_hints gives {counts}; give both targets one form")
    return jax.tree.map(partial(jnp.where, hint_rate > 0), hinted, plain)


def batch(task: Task, keys: PRNGKeyArray, split: str | Split) -> Example:
    """One example for each key. A name is compiled in, and the numbers of a `Split` are not."""
    split = split_named(task, split) if isinstance(split, str) else split
    return (
        _batch(task, keys, split, None) if isinstance(split, str) else _batch(task, keys, "", split)
    )


@partial(host_jit, static_argnums=(0, 2))
def _batch(task: Task, keys: PRNGKeyArray, name: str, split: Split | None) -> Example:
    return jax.vmap(lambda key: example(task, key, split or name))(keys)


def fetch(task: Task, examples: Example, count: int, hook: str = "sample") -> Example:
    """Copies the first `count` examples to the host, and refuses any that are not valid."""
    examples = select(jax.device_get(examples), slice(count))
    check_valid(task, bool(examples.valid.all()), hook)
    if not _in_vocabulary(task, examples.tokens, examples.targets):
        raise _out_of_range(task, hook)
    return examples


def draw(task: Task, keys: PRNGKeyArray, split: str | Split) -> Example:
    """What the task's `sample` gives for each key, as a batch of NumPy arrays."""
    return fetch(task, batch(task, keys, split), len(keys))


def first_examples(task: Task, split: str, count: int) -> Example:
    """Those of the split's stream with the seed 0, as a batch of NumPy arrays."""
    draws = key_batches(0, split, count)
    return concatenate([fetch(task, batch(task, keys, split), used) for keys, used in draws])


@lru_cache(maxsize=1024)
def shapes_of(task: Task, split: str) -> Example:
    """An example of the split, with a shape and a type in place of each array."""
    return jax.eval_shape(lambda: example(task, jax.random.key(0), split))


@lru_cache(maxsize=1024)
def length_of(task: Task, split: str) -> int:
    """The tokens in the split's longest form of example, by tracing it."""
    forms = [shapes_of(task, split)]
    if split == "train" and defines(task, "training_example"):
        forms.append(jax.eval_shape(lambda: plain_example(task, jax.random.key(0))))
    if split == "train" and aids_in(type(task)):
        forms.append(jax.eval_shape(lambda: training_example(task, jax.random.key(0), 1.0, {})))
    return max(form.tokens.shape[0] for form in forms)


@partial(host_jit, static_argnums=0)
def lookups_of(task: Task, hidden: Any) -> Lookups | None:
    """What the task's `lookups` gives for each example, from the `hidden` of a batch."""

    def one(features: Any) -> Lookups | None:
        found = task.lookups(features)
        if found is None:
            return None
        key, parent, value, start, _ = returned_by(task, "lookups", Lookups, found)
        shapes = [jnp.shape(array) for array in (key, parent, value, start)]
        if shapes != [shapes[0]] * 3 + [()] or len(shapes[0]) != 1:
            remedy = "give key, parent and value of shape [records], and one number for start"
            raise fault(task, f"its lookups have the shapes {shapes}; {remedy}")
        return found

    return jax.vmap(one)(given_features(hidden))


@partial(host_jit, static_argnums=0)
def interchanges_of(task: Task, hidden: Any) -> dict[str, Int[Array, "receivers donors"]]:
    """For each `Variable`, the answer of each example of a batch with each one's value."""
    features, answers = given_features(hidden), {}
    for name, variable in task.causal_variables().items():
        if isinstance(variable, Variable):
            with_each_value = jax.vmap(variable.answer, (0, None))
            values = jax.vmap(variable.value)(features)
            answers[name] = jax.vmap(with_each_value, (None, 0))(values, features)
            if answers[name].ndim != 2 or not jnp.issubdtype(answers[name].dtype, jnp.integer):
                raise fault(task, f"the answer of its variable {name} is no token; give an integer")
    return answers


def given_features(hidden: Any) -> Any:
    """What a hook gets: the third value from `sample`, or the `hidden` of an `Example`."""
    return hidden[FEATURES] if isinstance(hidden, Mapping) and FEATURES in hidden else hidden


def features_of(examples: Example) -> dict[str, Any]:
    """What `sample` returned beside the tokens and the targets."""
    return examples.hidden.get(FEATURES, {}) if isinstance(examples.hidden, Mapping) else {}


def guesses_of(examples: Example) -> Int[np.ndarray, "batch answers"] | None:
    """What the task's own rule of thumb answers, if `sample` gave one."""
    return examples.hidden.get("guesses") if isinstance(examples.hidden, Mapping) else None


def groups(
    names: Sequence[str], examples: Example
) -> Iterator[tuple[str, int, Bool[np.ndarray, "batch answers"]]]:
    """For each value of each named feature, the answers that have it."""
    for name in names:
        by_row = np.reshape(features_of(examples)[name], (len(examples.tokens), -1))
        values = np.broadcast_to(by_row, examples.scored.shape)
        for value in np.unique(values[examples.scored]).tolist():
            yield name, value, examples.scored & (values == value)


def fault(task: Task, problem: str) -> InputError:
    """An error in what a task's code gives, as one line that names its class."""
    return bad_value("task", type(task).__name__, problem)


def returned_by(task: Task, hook: str, kind: type[Returned], value: Any) -> Returned:
    """The value, if it is of the kind that the hook gives. Otherwise that was no hook at all."""
    if not isinstance(value, kind):
        remedy = f"give a {kind.__name__}, or rename it if it is not meant as Task.{hook}"
        raise fault(task, f"its {hook} gives a {type(value).__name__}; {remedy}")
    return value


def check_valid(task: Task, valid: bool, hook: str = "sample") -> None:
    """Says what is wrong, if the hook has given an example that is not `valid`."""
    if valid:
        return
    if remedy := task.details().if_not_valid:
        raise InputError(remedy)
    raise _out_of_range(task, hook)


def _out_of_range(task: Task, hook: str) -> InputError:
    vocabulary = tokens_of(task)
    return fault(
        task,
        f"its {hook} gave a token outside 0 to {len(vocabulary.names) - 1}, or a target outside -1 "
        f"to {vocabulary.answers - 1}; both index the vocabulary, so lengthen that or mend the "
        "numbers. Any positions must be distinct places in the row",
    )
