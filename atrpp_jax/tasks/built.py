"""A task as the trainer, the evaluator and the patcher use it: all derived from its hooks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike, Int, PRNGKeyArray

from atrpp_jax.devices import host_jit
from atrpp_jax.errors import bad_value, choose_from
from atrpp_jax.tasks import sampled, sampled_pairs
from atrpp_jax.tasks.algorithm import Machine, Needed, Variable
from atrpp_jax.tasks.base import MAIN_SPLITS, Details, Task, defines, tokens_of
from atrpp_jax.tasks.config import EvalConfig, TaskConfig
from atrpp_jax.tasks.curriculum import Aids
from atrpp_jax.tasks.examples import Example, Lookups, PairBatch, Subset, concatenate, key_batches
from atrpp_jax.tasks.floors import MeasuredFloors
from atrpp_jax.tasks.ladder import Ladder, one_of_the_rungs


class Rung(NamedTuple):
    """One form of the task. Its splits hold this rung alone, and it trains on those below too."""

    level: int  # Its height, in the ladder's unit.
    task: BuiltTask


class BuiltLadder(NamedTuple):
    """The rungs, from the lowest up."""

    unit: str
    rungs: tuple[Rung, ...]


class BuiltTask:
    """`definition` is the object that the task's author wrote. Compiled code is kept by identity.

    Args:
      definition: The task, with its fields set.
      config: The settings that it was made from. A rung has those of its ladder's task.
      below: For a rung, the lower ones to mix into its training. None: it is no rung.
    """

    is_generated = False  # Whether the host draws its examples, as in a `GeneratedTask`.

    def __init__(
        self, definition: Task, config: TaskConfig, below: Sequence[Task] | None = None
    ) -> None:
        self.definition, self.config, self._below = definition, config, below
        details = sampled.returned_by(definition, "details", Details, definition.details())
        self.details: Details = details
        self.missing_splits = {name: why for name, why in details.missing_splits.items() if why}
        self.feeds_back, self.shares_documents = details.feeds_back, details.shares_documents
        self.corruptions, self.has_anchors = definition.corruptions, definition.has_anchors
        self.scored_hops = definition.scored_hops
        self.has_aids = defines(definition, "sample_with_hints")  # Whether the curriculum applies.
        self.splits = tuple(
            name for name in definition.splits if name not in details.missing_splits
        )
        # Those that are out of distribution. Some may be missing.
        self.shifted_splits = tuple(name for name in definition.splits if name not in MAIN_SPLITS)
        self.measured_floors = MeasuredFloors(self)

    @property
    def warnings(self) -> tuple[str, ...]:
        """They are shown with every result."""
        return self.details.warnings

    # Tokens.

    @cached_property
    def token_parts(self) -> Int[np.ndarray, "vocabulary parts"]:
        """What each token is made of (a key, a role), padded with -1."""
        tokens = tokens_of(self.definition)
        return np.arange(len(tokens.names))[:, None] if tokens.parts is None else tokens.parts

    @property
    def num_answers(self) -> int:
        """Targets are the first this many tokens of the vocabulary."""
        return tokens_of(self.definition).answers

    @cached_property
    def query_marker(self) -> int | None:
        """The number of the token between the document and the query."""
        return tokens_of(self.definition).number_of(self.definition.query_start)

    def token_name(self, token: int) -> str:
        """The token as `atrpp data sample` prints it."""
        return tokens_of(self.definition).names[token]

    def token_names(self, most: int | None = None) -> list[str]:
        """The vocabulary, or its first `most` tokens."""
        return [self.token_name(token) for token in range(len(self.token_parts))[:most]]

    def sequence_length(self, split: str) -> int:
        """The padded length of the split's longest form of example."""
        forms = self._training_forms if split == "train" else [self.definition]
        return max(form.sequence_length(split) or sampled.length_of(form, split) for form in forms)

    def shapes(self, split: str) -> Example:
        """An example of the split, with a shape and a type in place of each array."""
        return sampled.shapes_of(self.definition, split)

    # Training.

    @property
    def _training_forms(self) -> list[Task]:
        return [*(self._below or ()), self.definition]

    def training_example(self, key: PRNGKeyArray, hint_rate: ArrayLike, aids: Aids) -> Example:
        """Pure and jittable. An aid that is not given is 0."""
        draw = partial(sampled.training_example, hint_rate=hint_rate, aids=aids)
        if not self._below:
            return draw(self.definition, key)
        for_rung, key = jax.random.split(key)
        return one_of_the_rungs(for_rung, [draw(form, key) for form in self._training_forms])

    def training_examples(self, keys: PRNGKeyArray, hint_rate: float, aids: Aids) -> Example:
        """One for each key, compiled, and without what models never see."""
        return _training_batch(self, keys, hint_rate, dict(aids))

    def generated_batch(self, size: int, seed: int, step: int) -> Example:
        """What training reads at that step, if `is_generated`."""
        raise NotImplementedError

    def plain_example(self, key: PRNGKeyArray) -> Example:
        """One in the form that training takes, without its hints and aids."""
        return sampled.plain_example(self.definition, key)

    @cached_property
    def ladder(self) -> BuiltLadder | None:
        """The rungs that training climbs, if there are any."""
        ladder = self.definition.ladder() if self._below is None else None
        if ladder is None:
            return None
        sampled.returned_by(self.definition, "ladder", Ladder, ladder)
        forms = list(ladder.rungs.values()) if isinstance(ladder.rungs, Mapping) else []
        if not forms or not all(isinstance(form, Task) for form in forms):
            remedy = "give a dictionary from each level to its Task"
            raise sampled.fault(self.definition, f"its ladder has no rungs to climb; {remedy}")
        rungs = [
            type(self)(form, self.config, below=[] if ladder.mixes_itself else forms[:number])
            for number, form in enumerate(forms)
        ]
        return BuiltLadder(ladder.unit, tuple(map(Rung, ladder.rungs, rungs)))

    @property
    def rung_tasks(self) -> tuple[BuiltTask, ...]:
        """The task of each rung, or nothing without a ladder."""
        return tuple(rung.task for rung in self.ladder.rungs) if self.ladder else ()

    def rungs_up_to_itself(self) -> dict[str, Any]:
        """The fields that give it a ladder whose top is the task itself. Empty if none can."""
        return self.definition.rungs_up_to_itself()

    def idle_fields(self) -> dict[str, str]:
        """Each of the task's fields that another one turns off, with the cause."""
        return dict(self.details.idle_fields)

    # Examples for evaluation.

    def evaluation_batch(self, keys: PRNGKeyArray, split: str) -> Example:
        """One example for each key, compiled."""
        return sampled.batch(self.definition, keys, split)

    def evaluation_count(self, split: str, config: EvalConfig) -> int:
        """How many examples of the split a model is scored on."""
        return config.examples_of(split)

    def check_split(self, split: str) -> None:
        """Refuses a split that the task does not have."""
        if split in self.missing_splits:
            raise bad_value("split", split, self.missing_splits[split])
        if split not in self.splits:
            raise bad_value("split", split, f"unknown; {choose_from(split, self.splits)}")

    def check_valid(self, valid: bool) -> None:
        """Says what is wrong, if the sampler has given an example that is not `valid`."""
        sampled.check_valid(self.definition, valid)

    def batches(self, split: str, seed: int, count: int) -> Iterator[Example]:
        """The first `count` evaluation examples of a split, as NumPy batches."""
        self.check_split(split)
        for keys, used in key_batches(seed, split, count):
            yield sampled.fetch(self.definition, self.evaluation_batch(keys, split), used)

    def examples(self, split: str, seed: int, count: int) -> Example:
        """The first `count` evaluation examples of a split, as one NumPy batch."""
        return concatenate(list(self.batches(split, seed, count)))

    def plain_batches(self, split: str, seed: int, count: int) -> Iterator[Example]:
        """Batches in which `train` has the form that training takes, but none of its aids."""
        if split != "train":
            return self.batches(split, seed, count)
        return (
            sampled.fetch(self.definition, _plain_batch(self, keys), used)
            for keys, used in key_batches(seed, split, count)
        )

    def read_file(self, path: str) -> Example:
        """The rows of `eval.file`."""
        if not defines(self.definition, "read_file"):
            remedy = f"{self.config.name} reads no file, as flipflop does; leave this empty"
            raise bad_value("eval.file", path, remedy)
        task = self.definition
        rows = sampled.returned_by(task, "read_file", Example, task.read_file(path))
        return sampled.fetch(task, rows, len(rows.tokens), "read_file")

    # Accuracy.

    def floor(self, split: str) -> float:
        """The exact floor, or else the measured accuracy of a guess."""
        exact = self.definition.exact_floor(split)
        if exact is None:
            return self.measured_floors.of(split).whole
        if self.config.source:  # Tests hold the shipped tasks' floors to this.
            self.measured_floors.check_declared(split, float(exact))
        return float(exact)

    @property
    def floor_kind(self) -> str:
        """`exact`, or `measured` if the floor of any split is."""
        if self.details.floor_is_measured:
            return "measured"
        is_exact = all(self.definition.exact_floor(split) is not None for split in self.splits)
        return "exact" if is_exact else "measured"

    @cached_property
    def independent_errors(self) -> bool:
        """One mistake may spoil the rest of its row, unless a row has one answer."""
        if self.details.independent_errors is not None:
            return self.details.independent_errors
        return all(self.measured_floors.of(split).most_answers <= 1 for split in self.splits)

    def subsets(self, examples: Example, split: str) -> Iterator[Subset]:
        """The rows of the accuracy breakdown."""
        names = list(self.definition.breakdown)
        if len(self.scored_hops) > 1 and "hops" in sampled.features_of(examples):
            names.append("hops")  # "Solved" must hold at the most hops too.
        for name, value, members in sampled.groups(list(dict.fromkeys(names)), examples):
            floor = self.measured_floors.of(split).by_group.get((name, value), self.floor(split))
            yield Subset(name, str(value), members, floor)
        yield from self.definition.subsets(examples, split)

    @cached_property
    def shortcut(self) -> dict[str, Any] | None:
        """The `name` and test `accuracy` of a guess that reads the query, and beats the floor."""
        return self.definition.shortcut()

    @cached_property
    def facts(self) -> dict[str, Any]:
        """What a reader of the results should know of the task."""
        return sampled.returned_by(self.definition, "facts", dict, self.definition.facts())

    # Interventions.

    @property
    def document_corruptions(self) -> list[str]:
        """The corruptions that edit the document. Sig rests on the first."""
        return [name for name in self.corruptions if name not in self.details.query_corruptions]

    def pair_batch(self, keys: PRNGKeyArray, split: str, corruption: str, hops: int) -> PairBatch:
        """One attempt at a pair for each key, as NumPy arrays."""
        if defines(self.definition, "pair_batch"):
            return self.definition.pair_batch(keys, split, corruption, hops)
        return sampled_pairs.pair_batch(self.definition, keys, split, corruption, hops)

    def role_names(self, hops: int) -> tuple[str, ...]:
        """Each is `record/field`. The record `other` has no bearing on either answer."""
        return tuple(self.definition.role_names(hops)) or sampled_pairs.ROLES

    def lookups(self, examples: Example) -> Lookups | None:
        """The records behind a batch, for the certificate's `program`, if keys find them."""
        if not defines(self.definition, "lookups"):
            return None
        found = jax.device_get(sampled.lookups_of(self.definition, examples.hidden))
        return found and found._replace(has_places=bool(np.all(found.has_places)))

    @cached_property
    def variables(self) -> dict[str, Variable | Machine]:
        """Those of its algorithm that the task names."""
        named: Any = self.definition.causal_variables()
        return sampled.returned_by(self.definition, "causal_variables", dict, named)

    @property
    def machine(self) -> Machine | None:
        """The state that a model may track, if the task names one."""
        return next((x for x in self.variables.values() if isinstance(x, Machine)), None)

    def interchanges(self, examples: Example) -> dict[str, Int[np.ndarray, "receivers donors"]]:
        """By `Variable`, each example's answer if that had the value which it has in another."""
        if not any(isinstance(variable, Variable) for variable in self.variables.values()):
            return {}
        found = jax.device_get(sampled.interchanges_of(self.definition, examples.hidden))
        return {name: found[name] for name in self.variables if name in found}

    def needed_records(self, example: Example, position: int) -> Needed | None:
        """Those behind one answer of one example, if the task says."""
        task, features = self.definition, sampled.given_features(example.hidden)
        found = task.needed_records(np.array(example.tokens), position, features)
        if found is None:
            return None
        found = sampled.returned_by(task, "needed_records", Needed, found)
        path = [int(record) for record in found.path]
        return found._replace(records=np.asarray(found.records), path=path) if path else None


@partial(host_jit, static_argnums=0)
def _plain_batch(task: BuiltTask, keys: PRNGKeyArray) -> Example:
    return jax.vmap(task.plain_example)(keys)


@partial(host_jit, static_argnums=0)
def _training_batch(task: BuiltTask, keys: PRNGKeyArray, hint_rate: Any, aids: Aids) -> Example:
    examples = jax.vmap(lambda key: task.training_example(key, hint_rate, aids))(keys)
    return examples._replace(hidden=None)
