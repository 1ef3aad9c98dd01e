"""A trained model on another setting of its task, and whether its weights can take that setting."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from atrpp_jax.errors import InputError, bad_value
from atrpp_jax.models import costs
from atrpp_jax.models.backbone import Backbone
from atrpp_jax.models.overruns import reads_past_an_end
from atrpp_jax.running import task_code
from atrpp_jax.running.resolve.assembly import task_with_memory
from atrpp_jax.running.resolve.trials import Trial
from atrpp_jax.tasks.built import BuiltTask
from atrpp_jax.tasks.config import TaskConfig
from atrpp_jax.tasks.examples import MAX_SEQUENCE_LENGTH, Example
from atrpp_jax.tasks.registry import aids_of, class_of, parse_task, task_options
from atrpp_jax.training.evaluation import Logits, Predict

_NEEDED_SPLITS = ("validation", "test")

# A name, and whether it is an answer: an answer may have the name of an input.
_Token = tuple[str, bool]


class Translation:
    """From the token numbers of one setting of a task to those that a model was trained with.

    A task with fewer hops has fewer tokens, and so it may give the others new numbers. Their names
    stay. The model still chooses among all of its own answers.
    """

    def __init__(self, task: BuiltTask, trained: BuiltTask) -> None:
        ours, theirs = _named_tokens(task), _named_tokens(trained)
        number = {token: index for index, token in enumerate(theirs)}
        self.unknown = [name for name, is_answer in ours if (name, is_answer) not in number]
        self.rests_on_doubtful_names = ours != theirs and _may_mislead(ours, theirs)
        self._numbers = np.array([number.get(token, -1) for token in ours], np.int32)
        self.changes_nothing = ours == theirs
        if self.changes_nothing:  # Then even two tokens of one name keep their numbers.
            self._numbers = np.arange(len(ours), dtype=np.int32)
        answers = self._numbers[: task.num_answers]
        self._answers = np.r_[answers, np.setdiff1d(np.arange(trained.num_answers), answers)]

    def inputs(self, examples: Example) -> Example:
        """The examples with their tokens as the model knows them."""
        return examples._replace(tokens=self._numbers[examples.tokens])

    def predictor(self, predict: Predict) -> Predict:
        """It reads the task's tokens, and its logits start with those of the task's answers."""

        def translated(tokens: Any, positions: Any) -> Logits:
            return predict(self._numbers[tokens], positions)[..., self._answers]

        return translated


@dataclasses.dataclass(frozen=True)
class OtherSetting:
    """What a trial is scored on.

    Attributes:
      config: The task's fields.
      task: It has no ladder, and only the splits to score. Nothing trained on its `train`.
      translation: Of its tokens.
    """

    config: TaskConfig
    task: BuiltTask
    translation: Translation


def other_setting(trial: Trial, fields: Mapping[str, Any]) -> OtherSetting:
    """The trial's task with these fields changed. It refuses what the weights cannot take."""
    trained, model, _ = trial.assembly

    def refusal(problem: str) -> InputError:
        changed = [name for name in fields if fields[name] != trial.task.options[name]]
        first = (changed or list(fields))[0]
        return bad_value(f"task.{first}", fields[first], problem)

    config = _changed(trial.task, fields)
    task = task_with_memory(config, trial.model.memory)
    translation = Translation(task, trained)
    if translation.unknown:
        raise refusal(
            f"it needs tokens that {trial.name} never had, such as {translation.unknown[0]}; "
            "keep to its vocabulary, or train a model on the larger one"
        )
    if config.source and translation.rests_on_doubtful_names:
        raise refusal(
            "it changes the vocabulary, so a token may now mean something else; keep the "
            "vocabulary as it was, or train a model on the new one"
        )

    missing = {}
    for split in task.splits:
        problem = _why_too_long(trial.name, model, task.sequence_length(split))
        if problem and split in _NEEDED_SPLITS:
            raise refusal(f"{problem}; shorten them, or name only the other models' trial folders")
        missing[split] = problem
    scored = _to_score(task, tuple((split, why) for split, why in missing.items() if why))
    return OtherSetting(config, scored, translation)


def _changed(trained: TaskConfig, fields: Mapping[str, Any]) -> TaskConfig:
    config = parse_task({**trained.without_ladder().as_dict(), **fields})
    declared = task_options(class_of(trained))
    training_only = (*class_of(trained).training_only, *aids_of(trained))
    for name, value in fields.items():
        before = trained.options[name]
        if declared[name].rules.get("defines_tokens") and config.options[name] != before:
            remedy = f"it changes what the tokens mean; keep it at {before!r}, or train on it"
            raise bad_value(f"task.{name}", value, remedy)
        if config.options[name] != config.without_ladder().options[name]:
            remedy = "no ladder is climbed here; set the size itself, such as task.hops"
            raise bad_value(f"task.{name}", value, remedy)
        if name in training_only:
            raise bad_value(f"task.{name}", value, "it shapes only training; leave it out")
    return task_code.versioned(config)


def _named_tokens(task: BuiltTask) -> list[_Token]:
    return [(name, number < task.num_answers) for number, name in enumerate(task.token_names())]


def _may_mislead(ours: Sequence[_Token], theirs: Sequence[_Token]) -> bool:
    """Whether the names of a user's smaller vocabulary fail to say which token is which.

    Sums modulo 3 have some of the answers of sums modulo 5, and mean something else by them. And
    where tokens are only numbered, a separator that is last moves onto what was a key.
    """
    lost = set(theirs) - set(ours)
    has_namesakes = len(set(theirs)) < len(theirs)
    return has_namesakes or any(is_answer or name.isdecimal() for name, is_answer in lost)


def _why_too_long(name: str, model: Backbone, length: int) -> str:
    rows = f"rows of {length:,} tokens"
    if length > MAX_SEQUENCE_LENGTH:
        return f"{rows} are past the limit of {MAX_SEQUENCE_LENGTH:,}"
    if model.config.positions == "learned" and length > model.vocabulary.length:
        return f"{rows} are past the {model.vocabulary.length:,} learned positions of {name}"
    if model.own_mixers and (error := _error_at(model, length)):
        return f"{name} cannot read {rows} ({error})"
    if any(reads_past_an_end(mixer, length) for mixer in model.own_mixers.values()):
        return f"{name} cannot read {rows} (it reads past the end of an array)"
    return ""


@lru_cache(maxsize=256)
def _error_at(model: Backbone, length: int) -> str:
    """A user's mixer may have a mask or a table for some longest row."""
    forward: Callable[..., Any] = model.apply
    tokens = jax.ShapeDtypeStruct((1, length), np.int32)
    try:
        jax.eval_shape(forward, {"params": costs.parameter_shapes(model)}, tokens)
    except Exception as error:  # Whatever a mixer raises at a length that it rejects.
        return f"{type(error).__name__}: {error}".strip().partition("\n")[0][:160]
    return ""


@lru_cache(maxsize=256)  # Trials that get the same object share their examples.
def _to_score(task: BuiltTask, too_long: tuple[tuple[str, str], ...]) -> BuiltTask:
    scored, missing = copy.copy(task), {**task.missing_splits, **dict(too_long)}
    scored.splits = tuple(split for split in task.splits if split not in ("train", *missing))
    scored.missing_splits = {split: why for split, why in missing.items() if split != "train"}
    scored.ladder = None
    return scored
